//go:build linux

package slurm

import (
	"context"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

// user is confined on every member, and has Slurm's commands.
type user struct {
	*harness.Fleet
	t   *testing.T
	env []string
}

// newUser gives them a copy of a project, if there is one. Its gitignore has no dot here, or git would obey it.
func newUser(t *testing.T, admin *harness.Fleet, name, project string, invitation ...string) user {
	u := user{Fleet: harness.New(t), t: t}
	u.Must(os.Chmod(admin.Dir, 0o755))
	u.Run("login", strings.TrimSpace(admin.Run(append([]string{"invite", "user", name}, invitation...)...)))
	if _, err := os.Stat(project); err != nil {
		project = ""
	}
	u.InProject(project)
	u.Run("slurm", "install", u.Path("bin"))
	u.Env = []string{"PATH=" + u.Path("bin") + ":" + harness.Bin + ":" + os.Getenv("PATH")}
	u.env, u.Patience = append(os.Environ(), "SUBLET_HOME="+u.Home, u.Env[0]), 3*time.Minute
	u.shell("[ ! -e gitignore ] || mv gitignore .gitignore")
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(u.shell(`sacct -X; find . -name '*.out' -o -name '*.err' -o -name '*.log' | xargs -r tail -n 30`))
		}
		// The background process ends with its orders.
		u.shell(`scancel --me; rm -f "$SUBLET_HOME"/returns/*.json; [ ! -d "$SUBLET_HOME/returns" ] ||
			flock "$SUBLET_HOME/returns/returns.lock" true`)
	})
	return u
}

// shell runs a script that must succeed in the project, and returns its stdout.
func (u user) shell(script string) string {
	u.t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(context.Background(), "timeout", "180", "bash", "-ec", script)
	cmd.Dir, cmd.Env, cmd.Stderr = u.Path("project"), u.env, &stderr
	stdout, err := cmd.Output()
	if err != nil {
		u.t.Fatalf("%s: %v\n%s%s", script, err, stdout, &stderr)
	}
	return strings.TrimSpace(string(stdout))
}

func (u user) expect(script, want string) {
	u.t.Helper()
	if got := u.shell(script); !regexp.MustCompile(`(?s)^` + want + `$`).MatchString(got) {
		u.t.Errorf("%s printed:\n%s\nand not:\n%s", script, got, want)
	}
}

func (u user) state(id string) string { return u.shell("sleep 0.2; sacct -XnP -o state -j " + id) }

func (u user) awaitEnd(id, want string) {
	u.t.Helper()
	var state string
	u.Await("job "+id+" to end", func() bool { state = u.state(id); return state != "PENDING" && state != "RUNNING" })
	if state != want {
		u.t.Fatalf("job %s is %s, and not %s", id, state, want)
	}
}

func (u user) awaitFile(name, pattern string) {
	u.t.Helper()
	u.Await(name+" to have "+pattern, func() bool {
		text, _ := os.ReadFile(u.Path("project/" + name))
		return regexp.MustCompile(pattern).Match(text)
	})
}
