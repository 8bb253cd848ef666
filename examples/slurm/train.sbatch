#!/bin/bash
# A job that outlasts preemptions and time limits, as one run:
#   export HOOKLINE_STORE=/shared/hookline-store    # or s3://bucket/prefix
#   sbatch train.sbatch
#SBATCH --job-name=example
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

# The job's id survives a requeue, so it names the run. The work dir may be on the node's own disk.
srun python train.py "${SCRATCH:-work}/$SLURM_JOB_NAME-$SLURM_JOB_ID" &

# A preemption or scancel signals this shell too. SLURM itself decides then whether the job comes back.
trap 'ended_by_slurm=1' TERM
wait $!
status=$?
if [[ -n $ended_by_slurm ]]; then
    wait
elif ((status == 143)); then # saved and stopped, two minutes before the time limit
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
