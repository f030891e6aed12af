//go:build linux

package trust

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

// comesTrue is Await for what a guard brings about, so that its absence can be reported as a breach.
func comesTrue(done func() bool) bool {
	for deadline := time.Now().Add(patience); !done(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

func fill(mib int) string { return fmt.Sprintf("head -c %dM /dev/zero", mib) }

// standBy starts another user's work, and returns what checks that it was never disturbed.
func standBy(t *testing.T, bob *harness.Fleet, script string) (check func()) {
	bob.Run("run", "--detach", "--no-ship", "--name", "bystander", "--", "sh", "-c", script+"; echo ready; exec sleep 600")
	awaitLogs(t, bob, "bystander", "ready")
	return func() {
		if p := bob.AwaitRunning("bystander", "m1"); p.GetAttempt() != 1 {
			breach(t, "the bystander was stopped: %v", p)
		}
		contains(t, bob.Run("run", "--no-ship", "--", "sh", "-c", "/bin/echo served | cat"), "served")
	}
}

func TestAllOfAUsersDiskCounts(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{
		"home":    {"--", "sh", "-c", fill(50) + ` >"$HOME/data"; exec sleep 600`},
		"tmp":     {"--", "sh", "-c", fill(50) + ` >/tmp/data; exec sleep 600`},
		"deleted": {"--", "sh", "-c", `exec 3>data; rm data; ` + fill(50) + ` >&3; exec sleep 600`},
		"setup":   {"--setup", fill(50) + ` >"$HOME/data"`, "--", "sleep", "600"},
	} {
		t.Run(name, func(t *testing.T) {
			admin := found(t, 1)
			admin.Run("settings", "set", "owner_for=1h")
			admin.Run("lend", "m1", "--disk", "60MiB")
			check, ann := standBy(t, admin.User("bob"), fill(20)+" >data"), admin.User("ann")
			ann.Run(append([]string{"run", "--detach", "--no-ship", "--name", "hog"}, args...)...)
			if !comesTrue(func() bool { return strings.Contains(ann.Run("why", "hog"), "ann has too much of it") }) {
				breach(t, "ann's work runs on past the cap")
			}
			check()
		})
	}
}

func TestCachesGoBeforeWork(t *testing.T) {
	admin := found(t, 1)
	admin.Run("lend", "m1", "--disk", "100MiB")
	ann, bob := admin.User("ann"), admin.User("bob")
	ann.Run("run", "--no-ship", "--setup", fill(40)+` >"$HOME/data"`, "--", "true")
	ann.Run("run", "--no-ship", "--", "sh", "-c", fill(50)+` >"$HOME/data"`)
	kept := func(kind string) bool {
		found, err := filepath.Glob(filepath.Join(admin.Home, "members/m1", kind, "*/home/data"))
		must(t, err)
		return len(found) > 0
	}
	check := standBy(t, bob, fill(30)+" >data")
	admin.Await("the unused setup to go", func() bool { return !kept("setups") })
	if !kept("homes") {
		t.Error("a HOME went although the setup was enough")
	}
	admin.Run("lend", "m1", "--disk", "70MiB")
	admin.Await("the idle HOME to be emptied", func() bool { return !kept("homes") })
	ann.Run("run", "--no-ship", "--", "sh", "-c", `echo again >"$HOME/data"`)
	check()
}

// forks is no real bomb: it tries a fixed number of children, which only sleep, and says how many it got.
const forks = `
import os, time
got = 0
try:
    while got < 600:
        os.posix_spawn("/bin/sleep", ["sleep", "120"], {})
        got += 1
except OSError:
    pass
print("forked", got, flush=True)
time.sleep(60)
`

func TestAForkBombMeetsALimit(t *testing.T) {
	t.Parallel()
	for name, a := range map[string]agent{"root": {root: true}, "rootless": {}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := a.prepare(t)
			f.Up(0, harness.Calm...)
			// A quarter of the agent's limit is 400, and the kernel refuses at 450.
			f.Start("prlimit", "--nproc=1600", harness.Sublet(), "serve", "agent", "--name", "m1")
			f.AwaitOutput("m1 +up", "members")
			check := standBy(t, f.User("bob"), "true")
			stdout, stderr, code := f.User("ann").Try("run", "--no-ship", "--", "python3", "-c", forks)
			if strings.Contains(stdout, "forked 600") {
				breach(t, "the kernel refused no fork")
			}
			if code != 137 || !strings.Contains(stderr, "all of ann's work on m1 may have 400") {
				breach(t, "it exited with %d: %s%s", code, stdout, stderr)
			}
			check()
			contains(t, f.Run("run", "--no-ship", "--", "echo", "the owner's"), "the owner's")
		})
	}
}

// mapped holds 40 MiB of /dev/shm both as a file and as a mapping.
const mapped = `
import mmap, time
with open("/dev/shm/data", "w+b") as f:
    f.truncate(40 << 20)
    data = mmap.mmap(f.fileno(), 0)
for i in range(0, len(data), 4096):
    data[i] = 1
time.sleep(2.5)
`

func TestSharedMemoryCountsOnce(t *testing.T) {
	t.Parallel()
	for name, a := range map[string]agent{"root": {root: true}, "rootless": {}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := a.prepare(t)
			f.Up(1, harness.Calm...)
			ann, run := f.User("ann"), []string{"run", "--no-ship", "--memory", "72MiB", "--"}
			ann.Run(append(run, "python3", "-c", mapped)...)
			_, stderr, code := ann.Try(append(run, "sh", "-c", fill(100)+" >/dev/shm/data; sleep 30")...)
			if code != 137 || !strings.Contains(stderr, "72MiB") {
				breach(t, "with 100 MiB in /dev/shm it exited with %d: %s", code, stderr)
			}
		})
	}
}
