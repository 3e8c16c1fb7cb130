#!/bin/bash
# Usage: sbatch --nodes=4 --exclusive --mem=0 scripts/slurm.sbatch CONFIG [key=value ...]
# A job that is preempted, or nears its time limit, saves, goes back into the queue and resumes.
#SBATCH --job-name=cohort
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append
set -u

# Slurm runs a copy of this file, so it is asked where the original lies.
script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*\)slurm\.sbatch.*/\1/p')
cohort=${COHORT:-$(command -v "${script}cohort" || echo cohort)}  # a checkout's, or else pip's
"$cohort" --version || exit  # builds once, before the machines start

# When Slurm ends the job it signals this shell too, and itself decides about a requeue.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} "$cohort" train "$@"
status=$?
if [[ $status -eq 143 && $ended_by_slurm == false ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
