//go:build linux

package cards

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/gputest"
)

func TestTheOwnersProgramWaitsUntilTheCardIsEmpty(t *testing.T) {
	t.Parallel()
	d := newDesk(t, gputest.New(t, gputest.Card{}))
	guest := d.guest("gpus: 1", "")

	// The driver does not list the owner at any point, so it is the open that is noticed.
	release := d.Hang("cuCheckpointProcessCheckpoint")
	owner := d.program("python")
	d.awaitHeld(owner)
	d.Write("go-on", "")
	release()
	owner.Wait()
	d.AwaitOutput(fmt.Sprintf(`0 +%d +python .* went on once guests had left`, owner.PID()), "guests")
	d.awaitState(guest, gputest.Running)
	if calls := fmt.Sprint(d.Calls()); !strings.Contains(calls, "Checkpoint") ||
		d.AwaitRunning("a", "m1").GetAttempt() != 1 {
		t.Errorf("the guest was not parked and resumed: %s", calls)
	}
}

// The guest here cannot be parked, and takes for ever to save.
func TestWhoIsHeldAndWhatLetsThemGo(t *testing.T) {
	t.Parallel()
	d := newDesk(t, gputest.NewOld(t, gputest.Card{}))
	gate := d.Write("gate-a", "")
	guest := d.guest("gpus: 1", ", -gate, "+gate)

	lookers := []*harness.Process{d.program("nvidia-smi"), d.program("compositor", "libEGL_nvidia.so.0")}
	for _, p := range lookers {
		p.AwaitOutput("opened")
	}
	// By the time that a later one is held, these have been looked at.
	first := d.program("python")
	d.awaitHeld(first)
	d.Run("lend", "--hold=false")
	d.AwaitOutput("let go, as holding was turned off", "guests")
	if held(first) || d.State(guest) != gputest.Running {
		t.Fatal("the program was still held, or the guest had left")
	}
	first.Kill()

	d.Run("lend", "--hold=true")
	second := d.program("python")
	d.awaitHeld(second)
	if guests := d.Run("guests"); held(lookers[0]) || held(lookers[1]) ||
		strings.Contains(guests, "nvidia-smi") || strings.Contains(guests, "compositor") {
		t.Errorf("a monitor or a desktop was held:\n%s", guests)
	}
	d.agent.Kill()
	d.Write("go-on", "")
	if code := second.Wait(); code != 0 {
		t.Errorf("without the agent, the program ended with %d", code)
	}

	d.startAgent()
	d.Must(os.Remove(gate))
	d.AwaitOutput("could not be parked", "events")
}
