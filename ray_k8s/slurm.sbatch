#!/bin/bash
# Trains on Slurm with one task a GPU and no Ray:  sbatch ray_k8s/slurm.sbatch run.yaml
# Make the shards first, on a CPU node:            mallam run -c run.yaml --until pack
#SBATCH --job-name=mallam
#SBATCH --nodes=5
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
# All of each node's memory: a save copies the model and the optimizer there.
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit the ranks get SIGTERM, save, and exit with 75.
#SBATCH --signal=TERM@300

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
MASTER_ADDR=$(head -n 1 <<< "$nodes")
# gloo would use the hostname's address, often 127.0.1.1. Take the interface that leads to the job's last node.
last=$(getent ahostsv4 "$(tail -n 1 <<< "$nodes")" | awk '{ print $1; exit }')
interface=$(ip -o route get "$last" | sed 's/.* dev \([^ ]*\).*/\1/')
export MASTER_ADDR MASTER_PORT=29500 GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$interface}
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# --wait ends the other ranks five minutes after the first has exited, in case they hang.
srun --cpus-per-task="$OMP_NUM_THREADS" --wait=300 mallam train -c "${1:?Name the run file.}"
status=$?
# mallam counts crashes across requeues, and exits with 1 on every rank when one repeats.
# NCCL aborts a failed rank's peers (134) or leaves them to --wait (137), which hides that status: those get 20 tries.
case $status in
    75) scontrol requeue "$SLURM_JOB_ID" ;;
    134 | 137) [ "${SLURM_RESTART_COUNT:-0}" -ge 20 ] || scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit "$status"
