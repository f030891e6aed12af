//go:build linux && gpu

package gpu

import (
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

const (
	// With PyTorch's own memory, these slabs of 64 MiB make an image of about 2.7 GB.
	movedSlabs = "24"
	gapWithin  = 10 * time.Second
)

// Both members lend the same card, so that one is enough.
func TestALoopThatNeverSavesIsMoved(t *testing.T) {
	harness.NeedCRIU(t)
	r := newRig(t)
	r.Up(0, harness.Calm...)
	for _, name := range []string{"m1", "m2"} {
		r.Serve("serve", "agent", "--name", name, "--gpus", "0")
	}
	run := r.Start(harness.Sublet(), "run", "--name", "loop", "--gpu-memory", "4GiB", "--migrate", "process", "--",
		r.python, "guest.py", "--slabs", movedSlabs, "--until", r.Path("enough"))
	run.AwaitOutput("working\n")
	r.Run("move", "loop", map[string]string{"m1": "m2", "m2": "m1"}[r.AwaitRunning("loop", "").GetMember()])
	r.Write("enough", "")
	result, move := r.lastWords(run, "result"), r.Moves()[0]

	steps, _, _ := strings.Cut(result, " ")
	undisturbed := r.lastWords(r.script(r.driver.Cards()[0].UUID, "guest.py", "--slabs", movedSlabs, "--steps", steps), "result")
	t.Logf("the gap was %.0f ms, with %.2f GB sent; the result is %s, and undisturbed %s", move.GetGapMs(), float64(move.GetBytes())/1e9, result, undisturbed)
	if result != undisturbed || strings.Count(run.Output(), "working\n") != 1 {
		t.Errorf("it did not carry on as it was:\n%s", run.Output())
	}
	if move.GetGapMs() > float64(gapWithin.Milliseconds()) {
		t.Errorf("the gap is over %s", gapWithin)
	}
}
