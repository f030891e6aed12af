package cli

import (
	"github.com/spf13/pflag"
)

// slurmNames are Slurm's names for flags that mean the same here.
var slurmNames = map[string]string{"mem": "memory", "cpus-per-task": "cpu", "job-name": "name"}

func ownName(set *pflag.FlagSet, name string) pflag.NormalizedName {
	if own, ok := slurmNames[name]; ok && set.Lookup(own) != nil {
		name = own
	}
	return pflag.NormalizedName(name)
}

// slurmAdvice is for the flags whose values are written in another way, or mean something else.
var slurmAdvice = map[string]string{
	"--gres":          "use --gpus, with --gpu-model for a type",
	"--gpus-per-node": "use --gpus",
	"--gpus-per-task": "use --gpus",
	"--mem-per-cpu":   "give --memory for the whole subtask",
	"--mem-per-gpu":   "give --memory for the whole subtask, and --gpu-memory for a share of a card",
	"--nodes":         "use --members for a group, or leave it out for one machine",
	"--ntasks":        "use --cpu for cores, --array for copies, or --members for a group",
	"--nodelist":      "use --on or --prefer",
	"--exclude":       "use --avoid",
	"--partition":     "choose members by their labels with --require",
	"--dependency":    "use --after",
	"--export":        "use --env",
	"--wrap":          "write `sublet run -- sh -c 'COMMAND'`",
	"--error":         "`sublet logs` keeps stderr",
}
