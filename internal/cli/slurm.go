package cli

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"strings"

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

// scriptHead is how far into a file its directives are looked for.
const scriptHead = 64 << 10

// warnOfDirectives looks at the program, and at the first word after it that is no flag, as in `bash -e job.sh`.
func (p printer) warnOfDirectives(dir string, command []string) {
	for i, name := range command {
		if strings.HasPrefix(name, "-") {
			continue
		}
		file := name
		if !filepath.IsAbs(file) {
			file = filepath.Join(dir, file)
		}
		if found := directives(file); len(found) > 0 {
			p.remark("sublet: warning: the #SBATCH lines of %s have no effect (%s); "+
				"ask for what it needs with --time, --cpu, --memory, --gpus and --array, or their keys", name,
				some(found))
		}
		if i > 0 {
			return
		}
	}
}

// directives reads as sbatch does, up to the first line that is neither blank nor a comment.
func directives(file string) (found []string) {
	if info, err := os.Stat(file); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	f, err := os.Open(file)
	if err != nil {
		return nil // Shipping says what is wrong with it.
	}
	defer f.Close()
	for lines := bufio.NewScanner(io.LimitReader(f, scriptHead)); lines.Scan(); {
		line := strings.TrimSpace(strings.TrimPrefix(lines.Text(), "\ufeff"))
		if flags, ok := strings.CutPrefix(line, "#SBATCH"); ok {
			flags, _, _ = strings.Cut(flags, "#")
			found = append(found, strings.TrimSpace(flags))
		} else if line != "" && line[0] != '#' {
			break
		}
	}
	return found
}
