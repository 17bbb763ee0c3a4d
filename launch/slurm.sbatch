#!/usr/bin/env bash
# Trains until the run is finished, across as many time limits as that takes.
#
#   sbatch launch/slurm.sbatch --data /shared/books --out /shared/run
#
# Five minutes before the limit Slurm sends the ranks SIGUSR1, on which they save and stop; the job
# then queues itself again. Leave time for two steps, a checkpoint and the export of the model.
# When Slurm pre-empts or cancels the job, the ranks save on its SIGTERM, within its KillWait.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Some versions of srun do not take the cores of a task from the job.
summary=$(srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  --disable-status --kill-on-bad-exit "${LOCKSTEP:-lockstep}" train --resume --json "$@")

if [[ $summary == *'"stopped_by": "SIGUSR1"'* ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
