# One workstation. Jobs are spread over the GPUs in CUDA_VISIBLE_DEVICES, or over all of them.
default-resources:
  require_gpu: 1
  jobs_per_gpu: 3
