//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/gputest"
)

func TestReclaimParksAndThenMoves(t *testing.T) {
	f := calmFleet(t, 2)
	f.Run("settings", "set", "owner_for=1h", "weight.prefer=10")
	f.Apply("{kind: program, name: a, prefer: [member=m1], command: [setsid, -w, $GUEST]}")
	f.AwaitRunning("a", "m1")
	pid := f.AwaitSighting("started", 1).PID

	owner := f.Start(harness.Sublet(), "reclaim", "m1", "--", "sleep", "600")
	f.Await("the guest to stand still", func() bool { return harness.Stopped(pid) })
	f.AwaitState("a", parked)
	contains(t, f.Run("guests", "m1"), "admin", "parked")
	f.AwaitOutput("m1 is reclaimed", "members")
	if stdout := f.Run("run", "--no-ship", "--", "printenv", "SUBLET_MEMBER"); stdout != "m2\n" {
		t.Errorf("new work ran on %q", stdout)
	}
	owner.Kill()
	f.Await("the guest to carry on", func() bool { return !harness.Stopped(pid) })
	f.AwaitRunning("a", "m1")

	f.Run("settings", "set", "owner_for=1s")
	f.Run("reclaim", "m1")
	f.AwaitRunning("a", "m2")

	// With nowhere to go, it stops with its state, and resumes wherever room appears first.
	f.Run("reclaim", "m2")
	f.AwaitState("a", stopped)
	f.Run("lend", "m1")
	f.AwaitRunning("a", "m1")
	if saved, resumed := f.AwaitSighting("saved", 2), f.AwaitSighting("started", 3); saved.Count == 0 ||
		resumed.Count != saved.Count {
		t.Errorf("it saved %+v and resumed %+v", saved, resumed)
	}
	f.AwaitOutput(`admin .* stopped`, "guests", "m2")
}

func TestParkedTimeDoesNotCount(t *testing.T) {
	f := calmFleet(t, 1)
	const limit = 8 * time.Second
	f.Run("settings", "set", "owner_for=1s")
	f.Run("run", "--detach", "--no-ship", "--name", "job", "--time", limit.String(), "--", "sh", "-c",
		"until test -e "+f.Path("done")+"; do sleep 0.1; done")
	f.Run("reclaim")
	// A task that may not save stays parked while it has nowhere to go.
	f.AwaitOutput(`parked for (9|[1-9][0-9])[.s].*nowhere to go`, "why", "job")
	f.Write("done", "")
	f.Run("lend")
	if task := f.AwaitTask("job"); task.GetResult() != "ok" || task.GetPlacements()[0].GetAttempt() != 1 {
		t.Errorf("it ended as %v", task)
	}
}

func TestTheOwnersTermsAreEnforced(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, append([]string{"owner_for=1s", "weight.prefer=10"}, harness.Calm...)...)
	f.Serve("serve", "agent", "--name", "m1", "--owner", "host")
	f.Agent("m2")
	f.Apply("{kind: program, name: a, prefer: [member=m1], command: [sleep, '600']}")
	f.AwaitRunning("a", "m1")
	f.User("ann")
	f.Run("lend", "m1", "--users", "ann")
	f.AwaitRunning("a", "m2")
	contains(t, f.AwaitVerdict("mv1").GetWhy(), "m1 is not lent to admin")

	f.Run("lend", "m1", "--users", "")
	f.AwaitOutput(`^[^\n]*\n[^\n]*\n[^\n]*\n$`, "members")
	f.Run("lend", "m2", "--disk", "10MiB")
	f.Apply("{kind: program, name: big, prefer: [member=m2], command: [sh, -c, " +
		"'test -e data || head -c 20000000 /dev/urandom >data; exec sleep 600']}")
	f.AwaitRunning("big", "m1")
	contains(t, f.AwaitVerdict("mv2").GetWhy(), "m2 is short of the disk that it lends")
	if p := f.AwaitRunning("a", "m2"); p.GetAttempt() != 2 {
		t.Errorf("the small guest was disturbed: %v", p)
	}
}

func TestMemoryLimits(t *testing.T) {
	for name, prepare := range map[string]func(*harness.Fleet){
		"as it is": func(*harness.Fleet) {}, "rootless": (*harness.Fleet).Rootless,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := harness.New(t)
			prepare(f)
			f.Up(1, harness.Calm...)
			run := func(mib string) (string, int) {
				_, stderr, code := f.Try("run", "--no-ship", "--memory", "64MiB", "--time", "3s", "--", "sh", "-c",
					harness.Guest()+" -hold "+mib+"; exit $?")
				return stderr, code
			}
			if stderr, code := run("20"); code != 124 {
				t.Errorf("within its limit, it exited with %d: %s", code, stderr)
			}
			_, stderr, code := f.Try("run", "--no-ship", "--memory", "64MiB", "--", "sh", "-c",
				"sleep 0.2; "+harness.Guest()+" -hold 200; exit $?")
			if code != 137 || !strings.Contains(stderr, "64MiB") {
				t.Errorf("past its limit, it exited with %d: %s", code, stderr)
			}
			f.Run("run", "--detach", "--no-ship", "--name", "cut", "--memory", "1GiB", "--", harness.Guest(), "-hold", "200",
				"-witness", f.Path("witness"))
			f.AwaitSighting("started", 1)
			f.Run("modify", "cut", "--memory", "100MiB")
			if stdout, _, code := f.Try("wait", "cut"); code != 137 || !strings.Contains(stdout, "100MiB") {
				t.Errorf("past its new limit, it exited with %d: %s", code, stdout)
			}
		})
	}
}

// TestGuestsGiveWayWhenMemoryIsShort shows one agent a /proc/meminfo of the test's making,
// since really filling the machine would harm its neighbours.
func TestGuestsGiveWayWhenMemoryIsShort(t *testing.T) {
	t.Parallel()
	m := gputest.New(t, gputest.Card{})
	f := &gpuFleet{Fleet: harness.New(t), Machine: m, t: t}
	f.Up(0, append([]string{"owner_for=1h"}, harness.Calm...)...)
	file, err := os.Create(f.Path("meminfo"))
	f.Must(err)
	defer file.Close()
	available := func(mib int) {
		_, err := file.WriteAt(fmt.Appendf(nil, "MemTotal: %9d kB\nMemAvailable: %9d kB\n", 20_000<<10, mib<<10), 0)
		f.Must(err)
	}
	available(10_000)
	flags := "-m"
	if os.Geteuid() != 0 {
		flags = "-Urm"
	}
	f.Fleet.Env = m.Env()
	f.Start("unshare", flags, "sh", "-c", `mount --bind meminfo /proc/meminfo && exec "$0" serve agent --name m1`,
		harness.Sublet())
	f.AwaitOutput("m1 +up", "members")
	f.guest("small", "")
	f.Apply("{kind: program, name: large, command: [$GUEST, -hold, 60]}")
	f.AwaitRunning("large", "m1")
	f.AwaitSighting("started", 2)

	available(990)
	if first := f.AwaitSighting("saved", 1); first.Name != "large" {
		t.Errorf("%s went first", first.Name)
	}
	f.AwaitOutput("may not start, as m1 is short of memory", "why", "large")
	available(10_000)
	f.AwaitSighting("started", 3)
	f.AwaitRunning("small", "m1")

	// Parking needs as much room in the host's memory as the guest has on the card.
	f.Run("delete", "large")
	before := len(f.Witnessed("saved"))
	available(1050)
	f.ownerAppears(gputest.Process{MiB: 1000})
	if saved := f.AwaitSighting("saved", before+1); strings.Contains(fmt.Sprint(f.calls(saved.PID)), "Checkpoint") {
		t.Errorf("it was parked with no room: %v", f.calls(saved.PID))
	}
}
