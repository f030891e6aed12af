//go:build linux

package e2e

import (
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// hog fills a gigabyte, unless it is killed first.
const hog = `python3 -c 'import time; held = b"x" * 2**30; time.sleep(600)'`

// loseAChild runs scripts that would succeed or hang once their child has been killed.
func loseAChild(t *testing.T, user *harness.Fleet, reason string, flags ...string) {
	need(t, "python3", "install the package of that name")
	for _, then := range []string{"exit 0", "sleep 600"} {
		args := append([]string{"run", "--no-ship", "--time", "2m"}, flags...)
		_, stderr, code := user.Try(append(args, "--", "sh", "-c", "sleep 0.2; "+hog+"; "+then)...)
		if code != 137 || !strings.Contains(stderr, reason) {
			t.Errorf("with %q to follow, it exited with %d: %s", then, code, stderr)
		}
	}
}

func TestAChildThatIsKilledAtItsLimitEndsTheTask(t *testing.T) {
	loseAChild(t, calmFleet(t, 1).User("ann"), "64MiB", "--memory", "64MiB")
}

// A cgroup around the whole agent stands in for a machine that runs out of memory. The agent can make none of its own.
func TestAChildThatTheKernelKillsEndsTheTask(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Rootless()
	f.Up(0, harness.Calm...)
	agent := f.Start("sh", "-c", `until [ -e go ]; do sleep 0.05; done; exec "$0" serve agent --name m1`, harness.Sublet())
	if proc.FindMemoryCgroups().Limit(proc.NewSupervisorTag(), agent.PID(), 400<<20) == "" {
		t.Skip("no memory cgroup can be made here; run it as root")
	}
	f.Write("go", "")
	f.AwaitOutput("m1 +up", "members")
	ann := f.User("ann")
	ann.Run("run", "--detach", "--no-ship", "--name", "bystander", "--", "sh", "-c", "while :; do sleep 0.1; done")
	ann.AwaitRunning("bystander", "m1")
	loseAChild(t, ann, "killed by the kernel")
	if p := ann.AwaitRunning("bystander", "m1"); p.GetAttempt() != 1 {
		t.Errorf("the guest beside it was disturbed: %v", p)
	}
}

// sharers holds 60 MiB that four workers share, and reads a file of twice its limit through a mapping.
const sharers = `
import mmap, os, time
held = b"x" * (60 << 20)
with open("data", "w+b") as f:
    f.truncate(256 << 20)
    data = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)
os.remove("data")
for _ in range(4):
    if os.fork() == 0:
        sum(data[i] for i in range(0, len(data), 4096))
        time.sleep(2.5)
        os._exit(0)
for _ in range(4):
    assert os.wait()[1] == 0
`

func TestSharedPagesCountOnceAndFilesNotAtAll(t *testing.T) {
	need(t, "python3", "install the package of that name")
	for name, rootless := range map[string]bool{"as it is": false, "rootless": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := harness.New(t)
			if rootless {
				f.Rootless()
			}
			f.Up(1, harness.Calm...)
			f.User("ann").Run("run", "--no-ship", "--memory", "128MiB", "--", "python3", "-c", sharers)
		})
	}
}
