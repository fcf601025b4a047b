#!/bin/bash
# Trains until done: past the time limit, through preemption, and without a task that dies.
#
#   sbatch examples/slurm/train.sbatch solver.prototxt [ib-train's other arguments]
#
# The solver's snapshot_prefix must be in a folder that all nodes share.
#SBATCH --job-name=ibsync
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=04:00:00
# A node that fails does not end the job.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes for the last snapshot.
#SBATCH --signal=B:USR1@300

set -u
log=ibsync-$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.log

# SIGINT makes ib-train write a snapshot and stop. scancel sends it to the tasks, not to this script.
out_of_time=
trap 'out_of_time=1; scancel --signal=INT "$SLURM_JOB_ID"' USR1

# With fewer than half of its ranks left, the job is better off with new nodes.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none --output="$log" \
  ib-train "$@" --snapshot latest --min-ranks $(((SLURM_NTASKS + 1) / 2)) \
  --metrics "ibsync-$SLURM_JOB_ID.jsonl" &
until wait; do :; done # The trap ends a wait early.

# srun's status is the worst of its tasks', even if the others finished the training.
if grep -q 'Optimization Done' "$log"; then
  exit 0
elif [ -n "$out_of_time" ] || grep -q 'resume with --snapshot latest' "$log"; then
  scontrol requeue "$SLURM_JOB_ID"
else
  echo "The training failed. The end of $log:"
  tail "$log"
  exit 1
fi
