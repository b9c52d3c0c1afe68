#!/bin/bash
# Meters a job under Slurm. Give it the command that each task runs:
#
#   sbatch --job-name llama --ntasks 8 examples/slurm.sbatch python train.py
#   sbatch --job-name llama examples/slurm.sbatch torchrun --standalone --nproc-per-node 8 train.py
#   mfu-meter report runs/llama
#
#SBATCH --requeue
#SBATCH --open-mode=append

# The folder is named after the job, not its id, so a job that is submitted again goes on with the same run.
export MFU_METER_RUN_DIR=runs/$SLURM_JOB_NAME${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}

# Nodes are shared, so each rank takes any free port, and writes its address here for Prometheus.
export MFU_METER_PORT=0 MFU_METER_DISCOVERY_DIR=targets
# It serves on loopback. For a Prometheus on another host, push or, on a network that you trust, open the port:
#   export MFU_METER_PUSH_URL=http://gateway:9091
#   export MFU_METER_HOST=0.0.0.0

srun "$@"
