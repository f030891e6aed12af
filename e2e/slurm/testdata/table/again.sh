#!/bin/bash
#SBATCH --output=again.log --open-mode=append
trap 'echo caught; exit 0' USR1
echo ready
while :; do sleep 0.2; done
