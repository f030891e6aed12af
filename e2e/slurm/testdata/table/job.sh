#!/bin/sh
#SBATCH --job-name=table   # a comment
#SBATCH -t 1-2:03
#SBATCH --mem=100 -c 1
#SBATCH -o "%x-%j.log"

echo "$SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE ${SLURM_NTASKS-unset} $# $1"
#SBATCH --job-name=too-late
echo complaint >&2
echo made >made.txt
