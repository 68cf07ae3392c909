# The account, the partitions and the GPU model are set under `cluster` in config/config.yaml.
executor: slurm
jobs: 100
local-cores: 2
retries: 3
keep-going: true
latency-wait: 60
default-resources:
  require_gpu: 1
  # Snakemake's own defaults read the inputs' sizes, and warn about those not yet made.
  mem_mb: 2000
  disk_mb: 1000
# sacct hangs on a cluster without accounting, and misses cancelled jobs on one with it.
slurm-status-command: squeue
# A new job may not be listed at once, and shorter intervals load the controller.
slurm-init-seconds-before-status-checks: 60
seconds-between-status-checks: 60
