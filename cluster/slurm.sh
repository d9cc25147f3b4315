#!/usr/bin/env bash
# sbatch cluster/slurm.sh train CONFIG output=/shared/runs/x [key=value ...]
#
# It starts Ray on the job's nodes, with one worker for each GPU. Five minutes before the time
# limit the run saves and is queued again, and the same command then resumes it.
#SBATCH --job-name=raymt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
# Ray's head asks the cloud metadata address where it runs, unless this file exists.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' >~/ray_bootstrap_config.yaml

# This script runs on the first node, which becomes the head.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address=${nodes[0]}:$port
start() {
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
        ray start --block \
        --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$SLURM_GPUS_ON_NODE" "${@:2}" &
}
start "${nodes[0]}" --head --port="$port" --include-dashboard=false
for _ in $(seq 120); do
    (: <"/dev/tcp/${nodes[0]}/$port") 2>/dev/null && break
    sleep 1
done
for node in "${nodes[@]:1}"; do
    start "$node" --address="$address"
done

raymt "${@:1:2}" cluster.address="$address" cluster.device=cuda cluster.wait=300 \
    cluster.workers=$((${#nodes[@]} * SLURM_GPUS_ON_NODE)) "${@:3}" &
driver=$!
trap 'kill -TERM "$driver"; wait "$driver" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$driver"
