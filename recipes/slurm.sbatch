#!/usr/bin/env bash
#SBATCH --job-name=heldout
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
#
# sbatch --nodes=N --ntasks-per-node=GPUS --gpus-per-node=GPUS train.sbatch RECIPE... [--KEY=VALUE...]
#
# Two minutes before the time limit SLURM sends SIGUSR1. The run saves at its next step, and the
# job goes back in the queue. Requeued, by this script or by preemption, it resumes.
set -u
[ -d .venv/bin ] && PATH="$PWD/.venv/bin:$PATH"
run="runs/slurm-$SLURM_JOB_ID"

# Once one task has exited, the others get 30 seconds to do so with their own status.
if [ -f "$run/recipe.yaml" ]; then
    srun --kill-on-bad-exit=0 --wait=30 heldout resume "$run"
else
    srun --kill-on-bad-exit=0 --wait=30 heldout train slurm "$@" --out "$run"
fi
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
