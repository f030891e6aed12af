//go:build linux

package job

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/home"
)

// The scripts need nothing of a member but its variables, so they are run here as they would be there.
func TestScriptsRunAsJobs(t *testing.T) {
	const awaitsSignal = `srun sh -c 'trap "echo due; exit" USR1; while :; do sleep 0.1; done'`
	for script, want := range map[string]string{
		"#SBATCH -n 2\nsrun -l sh -c 'echo $SLURM_STEP_ID' | sort; srun -n1 -c 2 sh -c 'exit 3'": "0: 0\n1: 0\n[3]",
		"#SBATCH -n 2\nsrun -o %j-%t.txt sh -c 'echo $SLURM_PROCID >&2'; cat 7-0.txt 7-1.txt":    "0\n1\n[0]",
		"#SBATCH -o log-%j\nsrun --unbuffered --output ./log-%j echo own; ls":                    "own\n[0]",
		"echo in | srun cat; srun -n 2 true 2>/dev/null || srun --mpi=pmix true 2>/dev/null":     "in\n[1]",
		"scontrol show hostnames $SLURM_JOB_NODELIST; exit 249":                                  "localhost\n[249]",
		"#SBATCH -e log\nsrun sh -c 'scontrol requeue $SLURM_JOB_ID; exec sleep 600'":            "requeue[249]",
		"#SBATCH --no-requeue\nscontrol requeue 7 2>/dev/null || scancel 8 2>/dev/null":          "[1]",
		"#SBATCH -t 1 --signal=USR1@60\n" + awaitsSignal:                                         "due\n[0]",
	} {
		t.Run("", func(t *testing.T) {
			t.Parallel()
			j := &Job{Script: "#!/bin/sh\n" + script + "\n", WorkDir: home.Resolve(t.TempDir()), Logged: true}
			def, err := defineJob(t, j)
			if err != nil {
				t.Fatal(err)
			}
			command := def.GetSpec().GetCommand()
			cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
			cmd.Dir, cmd.Env = j.WorkDir, []string{
				StartVariable + "=" + def.GetSpec().GetEnv()[StartVariable], "PATH=" + os.Getenv("PATH"),
				"SUBLET_NAME=slurm-7", "SUBLET_ATTEMPT=1", "SUBLET_SLOTS=1", "SUBLET_TIME_LEFT=60",
			}
			var stderr strings.Builder
			cmd.Stderr = &stderr
			output, _ := cmd.Output()
			if _, err := os.Stat(filepath.Join(j.WorkDir, definition.RequeueFile)); err == nil {
				output = append(output, "requeue"...)
			}
			if got := fmt.Sprintf("%s[%d]", output, cmd.ProcessState.ExitCode()); got != want {
				t.Errorf("%s\ngave %s\n%s", script, got, &stderr)
			}
		})
	}
}
