package sim

import (
	"math"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// How soon afterwards a move counts as undone, or as needless.
const (
	UndoneWithin   = 5 * time.Minute
	NeedlessWithin = time.Minute
)

// tally keeps the figures of a run.
type tally struct {
	FleetOutcome
	programs []program
	elapsed  time.Duration
	// worked is how many seconds each replica would have needed, undisturbed, to get as far as it has.
	worked      map[replica]float64
	ran, onBusy time.Duration
	// busy has an entry for each busy member: when each move off it began.
	busy map[string][]time.Duration
	// left is when a placement last began to leave a member.
	left  map[departure]time.Duration
	done  int
	gapMs float64
}

type departure struct{ placement, member string }

func newTally(sc *scenario) *tally {
	return &tally{
		programs: sc.programs, worked: map[replica]float64{}, busy: map[string][]time.Duration{},
		left: map[departure]time.Duration{},
	}
}

// spend credits guests with the time that is about to pass.
func (t *tally) spend(members []*member, now, length time.Duration) {
	t.elapsed += length
	for _, m := range members {
		speed := m.speed(now)
		_, busy := t.busy[m.name]
		for _, d := range m.directories {
			if !d.alive || d.doing == stopping {
				continue
			}
			t.worked[d.replica] += speed * length.Seconds()
			if t.ran += length; busy {
				t.onBusy += length
			}
		}
	}
}

func (t *tally) event(e *pb.Event, now time.Duration) {
	switch move := e.GetMove(); e.GetKind() {
	case "member.busy":
		t.busy[e.GetMember()] = nil
	case "member.free":
		for _, began := range t.busy[e.GetMember()] {
			if now-began <= NeedlessWithin {
				t.Needless++
			}
		}
		delete(t.busy, e.GetMember())
	case "member.down":
		delete(t.busy, e.GetMember())
	case "move.started":
		t.began(move, now)
	case "move.reverted":
		t.Reverted++
	case "move.done":
		t.done++
		t.gapMs += move.GetGapMs()
		t.CopiedBytes += move.GetBytes()
	}
}

func (t *tally) began(move *pb.Move, now time.Duration) {
	t.Moves++
	if moves, busy := t.busy[move.GetFrom()]; busy {
		t.busy[move.GetFrom()] = append(moves, now)
	}
	placement := move.GetLegs()[0].GetPlacement()
	if at, ok := t.left[departure{placement, move.GetTo()}]; ok && now-at <= UndoneWithin {
		t.Undone++
	}
	t.left[departure{placement, move.GetFrom()}] = now
}

func (t *tally) outcome(doc *fleet.Document) FleetOutcome {
	o := t.FleetOutcome
	for _, p := range doc.Placements.All() {
		if p.GetMember() == "" {
			o.Waiting++
		} else {
			o.Placements++
		}
	}
	var got, wanted float64
	worst := math.Inf(1)
	for _, p := range t.programs {
		for index := range p.replicas {
			worked, ran := t.worked[replica{p.name, index}]
			if ran {
				worst = min(worst, worked)
			}
			got, wanted = got+worked*float64(p.cores), wanted+t.elapsed.Seconds()*float64(p.cores)
		}
	}
	if len(t.worked) > 0 {
		o.WorstProgress = ratio(worst, t.elapsed.Seconds())
	}
	o.Progress, o.OnBusy = ratio(got, wanted), ratio(t.onBusy.Seconds(), t.ran.Seconds())
	o.MeanGapMs = math.Round(ratio(t.gapMs, float64(t.done)))
	return o
}

// ratio has four decimals, and is 0 where there is nothing to divide by.
func ratio(part, whole float64) float64 {
	if whole == 0 {
		return 0
	}
	return math.Round(part/whole*1e4) / 1e4
}
