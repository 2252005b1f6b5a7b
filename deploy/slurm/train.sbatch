#!/bin/bash
#SBATCH --job-name=rollcall
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@60
#
# sbatch --gpus-per-node=8 train.sbatch [COMMAND...]
# A minute before the time limit the ranks stop and save. The job is then queued again, and resumes.

(($# > 0)) || set -- rollcall-train --checkpoint-dir checkpoints

# On preemption this script is signalled too, and must outlast the save.
trap : TERM
srun rollcall run --state-dir "rollcall-$SLURM_JOB_ID" -- "$@"
status=$?
if ((status == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
