// Package audit holds what guests wrote down during a chaos run against what the fleet says that it did.
//
// Every start must find exactly what was last saved, in its own directory or in the one that was moved there.
// Only two things may cost saved records, and each needs its event: a member that was given up for lost,
// and a move that was reverted.
package audit

import (
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/sublet/sublet/e2e/chaos/journal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Outage is a time in which a member was put out of the fleet's reach. While Asleep, nothing ran on it at all.
type Outage struct {
	Member   string
	From, To time.Time
	Asleep   bool
}

// Evidence is all that is known of a run.
type Evidence struct {
	Notes   []journal.Note
	Events  []*pb.Event
	Outages []Outage
	// Exclusive names the work of which two copies may never run at once.
	Exclusive map[string]bool
	// Wake is how long a guest that slept through its lease may run before its keeper has killed it.
	Wake time.Duration
}

// Verdict counts what happened, and lists what should not have.
type Verdict struct {
	Starts, Saved, Moves, Reverts, Losses int
	// OnLostMembers and OnRevertedTargets count the saved records that no later start had.
	OnLostMembers, OnRevertedTargets int
	Violations                       []string
}

// run is one start of a guest, and what it saved.
type run struct {
	journal.Note
	saved []journal.Note
	// last is what it has left in its directory, unless it was killed just after putting unsure there.
	last, unsure journal.Head
}

func (r *run) String() string {
	return fmt.Sprintf("attempt %d of %s (on %s in %s, at %s)",
		r.Attempt, r.Name, r.Member, r.Directory, r.At.Format(time.TimeOnly))
}

// loss is the fleet's word that it has given up on a guest's member.
type loss struct {
	at time.Time
	// snapshot is zero if there was none.
	snapshot time.Time
}

type auditor struct {
	Evidence
	Verdict
	runs        []*run
	byDirectory map[string][]*run
	// into has the move that made a directory, as it ended.
	into   map[string]*pb.Move
	losses map[string][]loss
	// origins has the directories that were not made by a move.
	origins map[string][]string
	// author has the run that wrote each head.
	author map[journal.Head]*run
}

// Audit checks a run whose moves have all ended. Each piece of work has one replica or subtask.
func Audit(evidence Evidence) Verdict {
	a := &auditor{
		Evidence: evidence, byDirectory: map[string][]*run{}, into: map[string]*pb.Move{},
		losses: map[string][]loss{}, origins: map[string][]string{}, author: map[journal.Head]*run{},
	}
	a.readNotes()
	a.readEvents()
	for _, r := range a.runs {
		a.checkStart(r)
		a.checkAlone(r)
	}
	a.countDropped()
	return a.Verdict
}

func (a *auditor) violation(format string, args ...any) {
	a.Violations = append(a.Violations, fmt.Sprintf(format, args...))
}

func (a *auditor) readNotes() {
	for _, n := range a.Notes {
		here := a.byDirectory[n.Directory]
		i := slices.IndexFunc(here, func(r *run) bool { return r.Attempt == n.Attempt })
		switch {
		case n.What == journal.Began && i < 0:
			r := &run{Note: n, last: n.Head, unsure: n.Head}
			a.runs, a.byDirectory[n.Directory] = append(a.runs, r), append(here, r)
			a.Starts++
		case n.What == journal.Saving && i >= 0:
			here[i].unsure, a.author[n.Head] = n.Head, here[i]
		case n.What == journal.Saved && i >= 0:
			here[i].last, here[i].saved = n.Head, append(here[i].saved, n)
			a.Saved++
		default:
			a.violation("a guest noted what it never should: %s", n)
		}
	}
}

var (
	silentMember = regexp.MustCompile(`(\S+) was silent for`)
	snapshotTime = regexp.MustCompile(`snapshot of (\S+ \S+ \w+)`)
)

func (a *auditor) readEvents() {
	for _, e := range a.Events {
		switch e.GetKind() {
		case "move.done", "move.reverted":
			if a.into[e.GetMove().GetLegs()[0].GetTarget().GetName()] = e.GetMove(); e.GetKind() == "move.done" {
				a.Moves++
			} else {
				a.Reverts++
			}
		case "placement.replaced", "placement.requeued":
			a.readLoss(e)
		}
	}
}

func (a *auditor) readLoss(e *pb.Event) {
	silent := silentMember.FindStringSubmatch(e.GetText())
	if silent == nil {
		return
	}
	l := loss{at: e.GetAt().AsTime()}
	if taken := snapshotTime.FindStringSubmatch(e.GetText()); taken != nil {
		var err error
		if l.snapshot, err = time.Parse("2006-01-02 15:04:05 MST", taken[1]); err != nil {
			a.violation("event %d: %v", e.GetNumber(), err)
		}
	}
	a.losses[e.GetName()] = append(a.losses[e.GetName()], l)
	a.Losses++
	// It may have been silent since an outage that is over, as long as it has not been heard in between.
	var down time.Time
	for _, earlier := range a.Events[:slices.Index(a.Events, e)] {
		if earlier.GetKind() == "member.down" && earlier.GetMember() == silent[1] {
			down = earlier.GetAt().AsTime()
		}
	}
	if !slices.ContainsFunc(a.Outages,
		func(o Outage) bool { return o.Member == silent[1] && o.From.Before(l.at) && o.To.After(down) }) {
		a.violation("%s was given up on, though nothing was wrong with it: event %d at %s, %s",
			silent[1], e.GetNumber(), l.at.Format(time.TimeOnly), e.GetText())
	}
}

// countDropped follows each guest's journal back from its latest start. What is not on that line was left behind.
func (a *auditor) countDropped() {
	latest := map[string]*run{}
	for _, r := range a.runs {
		if other := latest[r.Name]; other == nil || r.Attempt > other.Attempt {
			latest[r.Name] = r
		}
	}
	kept := map[*run]int{}
	for _, r := range latest {
		for count := r.unsure.Count; r != nil; r, count = a.author[r.Head], r.Count {
			kept[r] = count
		}
	}
	for _, r := range a.runs {
		dropped := r.last.Count - max(kept[r], r.Count)
		switch {
		case dropped <= 0:
		case a.into[r.Directory].GetState() == pb.MoveState_MOVE_STATE_REVERTED:
			a.OnRevertedTargets += dropped
		case slices.ContainsFunc(a.losses[r.Name], func(l loss) bool { return l.at.After(r.At) }) || a.startedLate(r):
			a.OnLostMembers += dropped
		default:
			a.violation("%d records that %s saved are in no later journal, and no event accounts for that", dropped, r)
		}
	}
}

// startedLate reports a start on a member that had yet to hear that it was given up on.
func (a *auditor) startedLate(r *run) bool {
	return slices.ContainsFunc(a.losses[r.Name], func(l loss) bool {
		return slices.ContainsFunc(a.Outages,
			func(o Outage) bool { return o.Member == r.Member && o.From.Before(l.at) && o.To.After(l.at) })
	})
}
