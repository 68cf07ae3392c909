#!/usr/bin/env bash
# A temporary one-node SLURM with two fake GPUs. Needs root and Debian's
# slurmctld, slurmd, slurm-client, munge and iproute2.
#
#   SLURM_SCRATCH=DIRECTORY slurm.sh start | stop | run COMMAND...
#
# Keep the directory's path short: it holds Unix sockets. Every client goes through `run`, because
# the cluster lives in a private network namespace: srun would listen on every interface.
set -euo pipefail

root=${SLURM_SCRATCH:?names the directory for the state of the cluster}
node=$(hostname -s)
export SLURM_CONF=$root/slurm.conf PATH=$root/bin:$PATH:/usr/sbin

get_pid() { cut -d' ' -f1 "$root/$1.id"; }
# Pid plus start time, so that a recycled pid is never taken for ours.
get_process_identity() { awk '$3 != "Z" {print $1, $22}' "/proc/$1/stat" 2>/dev/null; }
is_alive() { [[ -s $root/$1.id && $(get_process_identity "$(get_pid "$1")") == "$(<"$root/$1.id")" ]]; }
has_exited() { ! is_alive "$1"; }
run_in_namespace() { nsenter --net="/proc/$(get_pid netns)/ns/net" "$@"; }
is_namespace_isolated() { [[ $(readlink "/proc/$(get_pid netns)/ns/net") != "$(readlink /proc/self/ns/net)" ]]; }
is_node_up() { run_in_namespace sinfo -h -o %t | grep -E '^(idle|mix|alloc)$'; }
is_queue_empty() { [[ -z $(run_in_namespace squeue -h) ]]; }

wait_until() {
    local deadline=$((SECONDS + 30))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "timed out: $* (see $root/*.log)" >&2; return 1; }
        sleep 0.2
    done
}

spawn_daemon() {
    local name=$1
    shift
    is_alive "$name" && return
    [[ $name == netns ]] || set -- nsenter --net="/proc/$(get_pid netns)/ns/net" "$@"
    setsid "$@" >>"$root/$name.log" 2>&1 </dev/null &
    get_process_identity $! >"$root/$name.id"
}

write_config() {
    mkdir -p "$root"/{bin,state,spool}
    chmod a+x "$root" # munged refuses a socket that not everyone can reach
    [[ -f $root/munge.key ]] || (umask 077 && head -c 128 /dev/urandom >"$root/munge.key")
    for i in 0 1; do [[ -e $root/gpu$i ]] || mknod "$root/gpu$i" c 1 3; done
    echo "Name=gpu Type=fake File=$root/gpu[0-1] Flags=nvidia_gpu_env" >"$root/gres.conf"
    # Snakemake's jobstep plugin drops SLURM_CONF before it calls srun.
    printf '#!/bin/sh\nSLURM_CONF=%s exec /usr/bin/srun "$@"\n' "$SLURM_CONF" >"$root/bin/srun"
    chmod +x "$root/bin/srun"
    cat >"$SLURM_CONF" <<CONF
ClusterName=toy
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$root/munge.sock,cred_expire=10
StateSaveLocation=$root/state
SlurmdSpoolDir=$root/spool
SlurmctldPidFile=$root/slurmctld.pid
SlurmdPidFile=$root/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
MinJobAge=600
GresTypes=gpu
NodeName=$node NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 Gres=gpu:fake:2 Features=fake-80g
PartitionName=main Nodes=ALL Default=YES
PartitionName=cpu Nodes=ALL
PartitionName=gpu Nodes=ALL
PartitionName=ending Nodes=ALL PreemptMode=CANCEL
PartitionName=requeuing Nodes=ALL PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
CONF
}

start() {
    if is_alive slurmctld && is_alive slurmd; then return; fi
    stop
    write_config
    spawn_daemon netns unshare --net sleep infinity
    wait_until is_namespace_isolated
    run_in_namespace ip link set lo up
    # With 127.0.0.1 as the only address, getaddrinfo(AI_ADDRCONFIG) reports no IPv4.
    run_in_namespace ip address add 127.0.0.2/8 dev lo
    spawn_daemon munged munged --foreground --key-file="$root/munge.key" --socket="$root/munge.sock" \
        --pid-file="$root/munged.pid" --seed-file="$root/munge.seed"
    wait_until munge --no-input --socket="$root/munge.sock"
    spawn_daemon slurmctld slurmctld -D -c
    spawn_daemon slurmd slurmd -D -N "$node"
    wait_until is_node_up
}

stop() {
    if is_alive netns && is_alive slurmctld; then
        { run_in_namespace scancel --me && wait_until is_queue_empty; } || true
    fi
    for name in slurmd slurmctld munged netns; do
        if is_alive "$name"; then kill "$(get_pid "$name")" && wait_until has_exited "$name"; fi
        rm -f "$root/$name.id"
    done
}

case ${1:-} in
    start) start ;;
    stop) stop ;;
    run)
        is_alive netns || { echo "not started" >&2; exit 1; }
        exec nsenter --net="/proc/$(get_pid netns)/ns/net" "${@:2}"
        ;;
    *) echo "usage: $0 start | stop | run COMMAND..." >&2; exit 2 ;;
esac
