//go:build linux && gpu

package gpu

import (
	"encoding/json"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

const (
	fullSpeedWithin = 0.5
	offCardWithin   = 5.0
	// A card's clock wanders by a few percent with its heat, while a guest takes half.
	fullSpeed = 0.9
)

// products holds the Unix time at which each of the owner's kernels was done.
type products []float64

func (r *rig) products(owner *harness.Process) (p products) {
	r.t.Helper()
	r.Must(json.Unmarshal([]byte(r.lastWords(owner, "done")), &p))
	return p
}

// rate is kernels a second between two times, which count from the first kernel.
func (p products) rate(from, to float64) float64 {
	i, _ := slices.BinarySearch(p, p[0]+from)
	j, _ := slices.BinarySearch(p, p[0]+to)
	i = min(i, len(p)-2)
	j = min(max(j, i+1), len(p)-1)
	return float64(j-i) / (p[j] - p[i])
}

// reaches is the time from the first kernel to the first tenth of a second at some rate.
func (p products) reaches(rate float64) float64 {
	for _, at := range p {
		if from := at - p[0]; p.rate(from, from+0.1) >= rate {
			return from
		}
	}
	return math.Inf(1)
}

func TestTheOwnerComesBack(t *testing.T) {
	r := newRig(t)
	r.Up(1, "owner_for=1h")
	run := r.Start(harness.Sublet(), "run", "--gpus", "1", "--", r.python, "guest.py", "--until", r.Path("enough"))
	uuid, guest := r.awaitGuest(run)

	owner, off := r.script(uuid, "owner.py"), math.Inf(1)
	r.Await("the guest to leave the card", func() bool {
		if !r.shows(uuid, guest.PID) && r.read(uuid).UsedBytes < guestBytes {
			off = float64(time.Now().UnixMicro()) / 1e6
			return true
		}
		return owner.Exited()
	})
	beside := r.products(owner)
	r.Await("the guest to resume in place", func() bool { return run.Exited() || r.shows(uuid, guest.PID) })
	r.Write("enough", "")
	result := r.lastWords(run, "result")
	if starts := strings.Count(run.Output(), "working\n"); starts != 1 {
		t.Errorf("the guest started %d times:\n%s", starts, run.Output())
	}

	// These come last, since a card that its owner has used rests before it takes a guest.
	alone := r.products(r.script(uuid, "owner.py")).rate(fullSpeedWithin, math.Inf(1))
	steps, _, _ := strings.Cut(result, " ")
	undisturbed := r.lastWords(r.script(uuid, "guest.py", "--steps", steps), "result")

	reached, kept := beside.reaches(fullSpeed*alone), beside.rate(fullSpeedWithin, math.Inf(1))/alone
	t.Logf("the owner was at full speed %.3f s after its first kernel, and kept %.1f %% of %.0f kernels a second",
		reached, 100*kept, alone)
	t.Logf("%.1f GiB of the guest's were off the card %.2f s after that kernel",
		float64(guest.MemoryBytes)/(1<<30), off-beside[0])
	t.Logf("the guest's steps and digest: %s; undisturbed: %s", result, undisturbed)
	if reached > fullSpeedWithin || kept < fullSpeed {
		t.Errorf("the owner was not at full speed from %v s on", fullSpeedWithin)
	}
	if off-beside[0] > offCardWithin {
		t.Errorf("the guest was not off the card within %v s", offCardWithin)
	}
	if result != undisturbed {
		t.Error("parking changed the guest's result")
	}
}
