//go:build linux

package cards

import (
	"cmp"
	"fmt"
	"regexp"
	"syscall"
	"testing"

	"github.com/sublet/sublet/internal/gputest"
)

func TestAWholeCardBooksWhatItsGuestHolds(t *testing.T) {
	t.Parallel()
	d := newDesk(t, gputest.New(t, gputest.Card{MiB: 100 << 20}))
	guest := d.guest("gpus: 1", "")
	d.AwaitOutput(`m1 +up .* 100MiB/`, "members")

	// No host has room for this.
	d.Put(gputest.Process{PID: guest, MiB: 90 << 20, Busy: true})
	d.AwaitOutput("a cannot be parked and is asked to save and stop: it holds 90TiB", "why", "a")
	d.Put(gputest.Process{PID: d.Start("sleep", "600").PID(), MiB: 100})
	d.AwaitOutput("could not be parked: the host has no room for its 90TiB", "why", "a")
}

func TestADriversUpgradeAndCardsThatComeLater(t *testing.T) {
	t.Parallel()
	d := newDesk(t, gputest.New(t, gputest.Card{}, gputest.Card{}))
	guest := d.guest("gpus: 1", "")
	d.Upgrade()
	d.AwaitOutput(`(?s)withdrawn.*reboot.*withdrawn.*reboot`, "members")
	d.Run("run", "--detach", "--no-ship", "--name", "next", "--gpus", "1", "--", "true")
	d.AwaitOutput("reboot", "why", "next")
	d.contains(d.Run("guests"), "GPU 1 is withdrawn", "reboot")
	if report, _, _ := d.Try("doctor", "m1"); d.State(guest) != gputest.Running {
		t.Error("the guest that was already running was disturbed")
	} else {
		d.contains(report, "reboot it")
	}

	d.agent.End(syscall.SIGTERM)
	d.startAgent()
	d.AwaitOutput("m1 lends no GPU: .*reboot", "members")
	d.Reboot()
	d.Run("wait", "next")
	d.Add(gputest.Card{})
	d.AwaitOutput(`m1 +2 .*free`, "members")
	d.contains(d.Run("reclaim", "--gpu", "2"), "GPU 2 is reclaimed")
}

func TestAnIdleNotebookIsNamedAndLeavesRoom(t *testing.T) {
	t.Parallel()
	d := newDesk(t, gputest.New(t, gputest.Card{MiB: 2000}))
	desktop := d.program("compositor", "libEGL_nvidia.so.0")
	desktop.AwaitOutput("opened")
	d.Put(gputest.Process{PID: desktop.PID(), MiB: 200})
	d.Run("run", "--no-ship", "--gpus", "1", "--", "true")

	notebook := gputest.Process{PID: d.Start("sleep", "600").PID(), MiB: 1000}
	d.Put(notebook)
	row := fmt.Sprintf(`0 +%d +sleep +1000MiB +\S+s +[\d: -]+`, notebook.PID)
	d.AwaitOutput(row+"the GPU is not lent", "guests")
	d.Run("lend", "--gpu-idle", "5s")
	d.AwaitOutput(row+"idle", "guests")

	// A new agent would otherwise count the notebook's hour from now, and would not know that the card rests.
	lastActive := regexp.MustCompile(`"last_active": "[^"]+"`).FindString(d.Run("guests", "--json"))
	d.agent.End(syscall.SIGTERM)
	d.startAgent()
	d.AwaitOutput(`(?s)rests after its owner's use.*`+row+"idle", "guests")
	d.contains(d.Run("guests", "--json"), cmp.Or(lastActive, "a time"))

	d.Run("settings", "set", "gpu_rest=0s")
	d.Run("run", "--detach", "--no-ship", "--name", "whole", "--gpus", "1", "--", "true")
	d.AwaitOutput("given only by --gpu-memory", "why", "whole")
	d.Run("cancel", "whole")
	guest := d.guest("gpu_memory: 200MiB", "")
	notebook.Busy = true
	d.Put(notebook)
	d.awaitState(guest, gputest.Parked)
	d.AwaitOutput(row+"the GPU is not lent", "guests")
	d.Remove(notebook.PID)
	d.awaitState(guest, gputest.Running)
}

func TestACardWithUnifiedMemoryIsLent(t *testing.T) {
	t.Parallel()
	m := gputest.New(t, gputest.Card{Model: "NVIDIA GB10"})
	m.Afflict(0, gputest.Unified)
	d := newDesk(t, m)
	d.guest("gpu_memory: 200MiB", "")
	d.AwaitOutput(`(?s)GB10 .* 200MiB/[1-9].* lent\n.*shares the host's memory`, "members")
	d.Put(gputest.Process{PID: d.Start("sleep", "600").PID(), MiB: 100})
	if d.AwaitSighting("saved", 1); len(d.Calls()) > 0 {
		t.Errorf("it was parked in the memory that it had already: %v", d.Calls())
	}
}

func TestEvictAndBookAhead(t *testing.T) {
	t.Parallel()
	d := newDesk(t, gputest.New(t))
	d.Apply("{kind: program, name: a, command: [$GUEST]}")
	d.Apply("{kind: program, name: b, command: [sleep, '600']}")
	d.AwaitOutput(`admin +admin +b .* running +[\d.]+ cores, \S+B +sleep 600\n`, "guests")
	d.AwaitRunning("a", "m1")
	said, remarked, _ := d.Try("evict", "a")
	d.contains(said, "a is kept away until")
	d.contains(remarked, "still has 1 guest, frozen")
	d.AwaitOutput(`a .* parked`, "guests")
	d.AwaitOutput("the owner of m1 has sent it away", "why", "a")

	d.contains(d.Run("reclaim", "--from", "+3h", "--for", "3d"), "all of it is booked from")
	d.AwaitOutput("m1 is booked by its owner from", "members")
	d.Run("run", "--detach", "--no-ship", "--name", "long", "--migrate", "never", "--time", "4h", "--", "true")
	d.Run("run", "--no-ship", "--migrate", "never", "--time", "1h", "--", "true")
	d.contains(d.Run("why", "long"), "m1 is booked by its owner in")
	d.Run("reclaim", "--cancel")
	d.Run("wait", "long")

	d.Agent("m2")
	if d.AwaitRunning("a", "m2"); d.AwaitRunning("b", "m1").GetAttempt() != 1 {
		t.Error("the other guest was disturbed")
	}
}
