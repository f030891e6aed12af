//go:build linux

// Package processes tests `migrate: process` with real CRIU. It needs root.
package processes

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// python is where a confined guest can see it.
const python = "/usr/bin/python3"

func TestMain(m *testing.M) { harness.Main(m) }

// lab is a fleet, with a user whose guests are confined. The admin's are not.
type lab struct {
	admin, alice user
}

type user struct {
	*harness.Fleet
	t *testing.T
}

func newLab(t *testing.T, members int, settings ...string) (lab, *harness.Process) {
	t.Parallel()
	harness.NeedCRIU(t)
	for _, program := range []string{python, "xz"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not installed", program)
		}
	}
	l := lab{user{harness.New(t), t}, user{harness.New(t), t}}
	l.admin.Must(os.Chmod(l.admin.Dir, 0o755))
	up := l.admin.Up(members, append(settings, harness.Calm...)...)
	l.alice.Run("login", strings.TrimSpace(l.admin.Run("invite", "user", "alice")))
	l.admin.InProject("testdata")
	l.alice.InProject("testdata")
	return l, up
}

func (u user) contains(text string, parts ...string) {
	u.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			u.t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

// run starts a task, and returns its member once it has printed a step.
func (u user) run(name string, args ...string) string {
	u.t.Helper()
	u.Run(append([]string{"run", "--detach", "--name", name, "--migrate", "process"}, args...)...)
	u.awaitProgress(name)
	return u.AwaitRunning(name, "").GetMember()
}

func other(member string) string { return map[string]string{"m1": "m2", "m2": "m1"}[member] }

func (u user) steps(name string) int { return strings.Count(u.Run("logs", name), "step ") }

func (u user) awaitProgress(name string) {
	u.t.Helper()
	before := u.steps(name)
	u.Await(name+" to get on", func() bool { return u.steps(name) > before+3 })
}

func (u user) lastMove() *pb.Move {
	moves := u.Moves()
	return moves[len(moves)-1]
}

// pid is the machine's id for the first process of a task, on a member.
func (u user) pid(admin user, name, member string) (found int) {
	u.t.Helper()
	links, _ := filepath.Glob("/proc/[0-9]*/cwd")
	work, _ := filepath.Glob(filepath.Join(admin.Home, "members", member, "directories", "*."+name+".*", "work"))
	for _, link := range links {
		var pid int
		_, _ = fmt.Sscanf(link, "/proc/%d/", &pid)
		stat, _ := os.ReadFile(filepath.Join(filepath.Dir(link), "stat"))
		leads := regexp.MustCompile(fmt.Sprintf(`\) . \d+ \d+ %d `, pid)).Match(stat)
		for _, dir := range work {
			if ours, err := os.Stat(dir); err == nil && leads {
				if theirs, err := os.Stat(link); err == nil && os.SameFile(ours, theirs) {
					found = pid
				}
			}
		}
	}
	return found
}

// finish makes the file that a guest waits for. The command that does so may be cut short by the guest's end.
func (u user) finish(name string) {
	u.t.Helper()
	u.Try("exec", name, "--", "touch", "finish")
	u.AwaitTask(name)
	u.Run("wait", name)
}

// finishComputing lets the task sum, which runs compute.py, end, and compares what it has made with an undisturbed
// run's. Unless it was rolled back, it must have printed each step once.
func (u user) finishComputing(rolledBack bool) {
	const name = "sum"
	u.t.Helper()
	u.awaitProgress(name)
	u.finish(name)
	u.Run("get", name, u.Path(name))
	logs := u.Run("logs", name)
	match := regexp.MustCompile(`ended (\d+) 0\n$`).FindStringSubmatch(logs)
	if match == nil || strings.Count(logs, "started") != 1 {
		u.t.Fatalf("it did not start once and end well:\n%s", logs)
	}
	script, err := filepath.Abs("testdata/compute.py")
	u.Must(err)
	undisturbed := exec.CommandContext(u.t.Context(), python, script, match[1])
	undisturbed.Dir = u.t.TempDir()
	printed, err := undisturbed.Output()
	u.Must(err)
	if !rolledBack && string(printed) != logs {
		u.t.Errorf("its log is not an undisturbed run's:\n%s", logs)
	}
	u.sameBytes(filepath.Join(u.Path(name), "0", "result"), filepath.Join(undisturbed.Dir, "result"))
}

func (u user) sameBytes(got, want string) {
	u.t.Helper()
	if said, err := exec.CommandContext(u.t.Context(), "cmp", got, want).CombinedOutput(); err != nil {
		u.t.Errorf("its result is not an undisturbed run's: %s", said)
	}
}
