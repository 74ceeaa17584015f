#!/usr/bin/env bash
# Train on two nodes, and go on after a time limit or a preemption:
#   sbatch examples/slurm.sh data_loader=...
# Options before the script's name override those below. PYTHON names another environment.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and so finds its run again. The folder must be on a shared disk.
# The run names only the code that this job was given, so it can be trusted.
run="runs/slurm/$SLURM_JOB_ID"
if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ] && compgen -G "$run/checkpoints/*.pt" > /dev/null; then
    set -- "resume=$run" trust=true
else
    set -- "$@" "run_dir=$run"
fi

# On SIGTERM the tasks finish their step and save. This script must outlive them.
trap 'is_late=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit \
    "${PYTHON:-.venv/bin/python}" -m trainrig train "$@" &
step=$!
while kill -0 $step 2> /dev/null; do wait $step; done  # A signal ends a wait early.
wait $step
status=$?

# SLURM requeues a job that it ends itself, but not one that stops within a period of grace.
job=$(scontrol show job "$SLURM_JOB_ID")
if [ $status -ne 0 ] && [[ $job == *JobState=RUNNING* ]]; then
    if [ "${is_late:-}" ] || [[ $job =~ PreemptTime=[0-9] ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
