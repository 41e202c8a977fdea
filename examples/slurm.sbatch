#!/bin/bash
# Trains on several nodes, and puts itself back in the queue until the run has finished.
# NOT RUN ON A REAL CLUSTER: it is checked against SLURM's manual, and with stand-ins for srun and scontrol.
#
#   sbatch examples/slurm.sbatch config.yaml dir=/shared/runs/a slices=16
#
# It takes what `onward train` takes. Submit it with Onward's environment active, and a dir that all nodes share.

#SBATCH --job-name=onward
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00

# The warning must leave time for one step and a save. No "B:", which would signal this shell alone.
#SBATCH --signal=USR1@300

# A requeued job keeps its number, and would write over its earlier output.
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000)) # so that jobs which share a node do not meet
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 # for the step and the save; torch 2.11 ignores it, and allows 30 s

# One torchrun on each node. Unless it is told to handle SIGUSR1, it dies of the warning and nothing is saved.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:$port" --rdzv-id="$SLURM_JOB_ID" \
    --max-restarts=2 --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m onward train "$@" requeue=true
