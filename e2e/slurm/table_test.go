//go:build linux

package slurm

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

var record = flag.Bool("record", false, "write the table from the Slurm that SLURM_CONF names; see `make slurm-table`")

const tableFile = "testdata/table.txt"

// settle is for the table's commands. Slurm's accounting lags behind its jobs, and may have one's end before its name.
const settle = `settle() { until sacct -XnP -j $1 -o state,jobname | grep -v allocation | grep -q ^$2
	do sleep 0.2; done; }; `

var (
	dates   = regexp.MustCompile(`\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d`)
	elapsed = regexp.MustCompile(` (0|00:00):\d\d `)
)

// answer runs a command of the table. The words of its complaints are sublet's own, so stderr is only logged.
func answer(t *testing.T, dir string, env []string, command string) string {
	args := []string{"timeout", "90", "bash", "-c", settle + command}
	if *record {
		args = append([]string{"setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"}, args...)
	}
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = dir, env, &stdout, &stderr
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	text := elapsed.ReplaceAllString(dates.ReplaceAllString(stdout.String(), "YYYY-MM-DDTHH:MM:SS"), " $1:SS ")
	// The mark keeps the blanks at the ends of lines in sight.
	text = strings.ReplaceAll(text, " \n", " ¶\n")
	if code := cmd.ProcessState.ExitCode(); code != 0 {
		text += fmt.Sprintf("[exit %d]\n", code)
	}
	if stderr.Len() > 0 {
		t.Logf("%s: %s", command, &stderr)
	}
	return text
}

func TestCommandsAnswerAsSlurmsDo(t *testing.T) {
	t.Parallel()
	table, err := os.ReadFile(tableFile)
	if err != nil {
		t.Fatal(err)
	}
	fleet := harness.New(t)
	u := user{Fleet: fleet, env: os.Environ()}
	if *record {
		u.InProject("testdata/table")
		u.Must(errors.Join(os.Chmod(u.Dir, 0o755), os.Chmod(u.Path("project"), 0o777)))
	} else {
		// The fleet is its own, so that its jobs are numbered from 1 as Slurm's were.
		fleet.Up(1, harness.Calm...)
		u = newUser(t, fleet, "nobody", "testdata/table")
	}
	var recorded strings.Builder
	for _, entry := range strings.Split("\n"+strings.TrimSuffix(string(table), "\n"), "\n$ ")[1:] {
		command, want, _ := strings.Cut(entry+"\n", "\n")
		got := answer(t, u.Path("project"), u.env, command)
		if recorded.WriteString("$ " + command + "\n" + got); got != want && !*record {
			t.Errorf("$ %s\nSlurm:\n%ssublet:\n%s", command, want, got)
		}
	}
	if *record {
		u.Must(os.WriteFile(tableFile, []byte(recorded.String()), 0o644))
	}
}
