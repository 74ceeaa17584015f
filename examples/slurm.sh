#!/usr/bin/env bash
# Train on two nodes, and requeue when time runs out:  sbatch examples/slurm.sh data_loader=...
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and so finds its run again. The folder must be on a shared disk.
run="runs/slurm/$SLURM_JOB_ID"
if [ -d "$run/checkpoints" ]; then
    set -- "resume=$run"
else
    set -- "$@" "run_dir=$run"
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun .venv/bin/torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" \
    train.py "$@" &
step=$!

# torchrun hands SIGTERM on to the ranks, which finish their step and save.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait $step; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait $step
