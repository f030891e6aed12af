//go:build linux && gpu

package gpu

import (
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const gapWithin = 5 * time.Second

// With one card both members lend it. With more, the trainer changes cards at each move.
func TestATrainerThatNeverSavesIsMovedThreeTimes(t *testing.T) {
	harness.NeedCRIU(t)
	r := newRig(t)
	r.Up(0, harness.Calm...)
	second := "0"
	if cards := r.driver.Cards(); len(cards) > 1 && cards[1].Model == cards[0].Model {
		second = "1"
	}
	r.Serve("serve", "agent", "--name", "m1", "--gpus", "0")
	r.Serve("serve", "agent", "--name", "m2", "--gpus", second)
	run := r.Start(harness.Sublet(), "run", "--name", "train", "--gpu-memory", "4GiB", "--migrate", "process", "--",
		r.python, "trainer.py", "--until", r.Path("enough"))
	run.AwaitOutput("working\n")
	for range 3 {
		r.Run("move", "train", map[string]string{"m1": "m2", "m2": "m1"}[r.AwaitRunning("train", "").GetMember()])
	}
	r.Write("enough", "")
	result := r.lastWords(run, "result")

	epochs, _, _ := strings.Cut(result, " ")
	undisturbed := r.lastWords(r.script(r.driver.Cards()[0].UUID, "trainer.py", "--epochs", epochs), "result")
	if result != undisturbed || strings.Count(run.Output(), "working\n") != 1 {
		t.Errorf("undisturbed, its result is %s, but it printed:\n%s", undisturbed, run.Output())
	}
	for _, move := range r.Moves() {
		t.Logf("the gap was %.0f ms, with %.2f GB sent", move.GetGapMs(), float64(move.GetBytes())/1e9)
		if move.GetHow() != pb.How_HOW_PROCESS || move.GetGapMs() > float64(gapWithin.Milliseconds()) {
			t.Errorf("it did not move live within %s: %v", gapWithin, move)
		}
	}
}
