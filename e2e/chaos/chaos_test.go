//go:build linux

package chaos

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/chaos/audit"
	"github.com/sublet/sublet/e2e/chaos/journal"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// wakeWithin is generous, since the keeper shares two cores with a whole fleet.
const wakeWithin = 2 * time.Second

func TestChaos(t *testing.T) {
	harness.NeedCRIU(t)
	l := newLab(t)
	l.warmUp(l.newWorkload("first-", len(members), false))
	l.warmUp(l.newWorkload("first-live-", len(members), true))
	before := l.measure()

	w, faults := l.newWorkload("", programs, false), schedule(*seed, *duration)
	live := l.newWorkload("live-", livePrograms, true)
	stopOthers, stopLive := w.run(l), live.run(l)
	stop := func() { stopOthers(); stopLive() }
	t.Cleanup(stop)
	began := time.Now()
	l.inflict(faults)
	stop()

	healed := time.Now()
	l.settle(w)
	l.settle(live)
	t.Logf("settled %s after the last fault", time.Since(healed).Round(time.Second))
	amidFaults := len(liveMoves(l.events(), began))
	l.moveEachLive(live)
	givenUp := l.checkTasks(w)
	l.checkTasks(live)
	// The admin is shown everyone's work.
	l.deleteAll(live)
	l.deleteAll(w)
	events := l.events()
	v := audit.Audit(audit.Evidence{
		Notes: l.notes(w), Events: events, Outages: l.outages, Exclusive: w.exclusive, Wake: wakeWithin,
	})
	alive := audit.Live(l.notes(live), events)
	for _, violation := range append(v.Violations, alive.Violations...) {
		t.Error(violation)
	}
	if v.Moves == 0 || amidFaults < int(*duration/time.Minute) || len(w.accepted) == 0 {
		t.Error("the fleet did too little for the run to show anything")
	}
	t.Logf("seed %d, %s: %d faults; %d moves done and %d reverted; "+
		"%d tasks accepted, of which %d were not idempotent and were cut short; %d starts",
		*seed, healed.Sub(began).Round(time.Second), len(faults), v.Moves, v.Reverts, len(w.accepted), givenUp, v.Starts)
	t.Logf("%d records saved; %d stayed on lost members, which %d guests left; %d on the targets of reverted moves",
		v.Saved, v.OnLostMembers, v.Losses, v.OnRevertedTargets)
	t.Logf("%d of the moves were live, %d of them amid the faults; work with no mode started %d times, "+
		"and saved %d records", alive.Moves, amidFaults, alive.Starts, alive.Saved)
	l.checkAtRest(before, events)
}

// warmUp has every member run, send and receive a guest, since much is only set up at its first use.
func (l *lab) warmUp(w *workload) {
	l.moveEach(w)
	l.deleteAll(w)
}

func (l *lab) moveEach(w *workload) {
	for _, name := range w.programs {
		l.await(name+" to move", func() bool {
			work, err := w.client.Show(l.t.Context(), name)
			if err == nil && steady(work.GetPlacements()) {
				_, err = w.client.Move(l.t.Context(), name,
					members[(slices.Index(members, work.GetPlacements()[0].GetMember())+1)%len(members)])
				return err == nil
			}
			return false
		})
	}
	l.settle(w)
}

// moveEachLive holds that, whatever they have been through, the programs can still move as processes.
func (l *lab) moveEachLive(w *workload) {
	since := time.Now()
	l.await("each program to move live", func() bool {
		l.moveEach(w)
		moved := liveMoves(l.events(), since)
		return !slices.ContainsFunc(w.programs, func(name string) bool { return !slices.Contains(moved, name) })
	})
}

// liveMoves names the work of each that was done after some time.
func liveMoves(events []*pb.Event, since time.Time) (names []string) {
	for _, e := range events {
		if e.GetKind() == "move.done" && e.GetMove().GetHow() == pb.How_HOW_PROCESS && e.GetAt().AsTime().After(since) {
			names = append(names, e.GetName())
		}
	}
	return names
}

func steady(placements []*pb.PlacementView) bool {
	return len(placements) == 1 && placements[0].GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING &&
		placements[0].GetMove() == ""
}

func (l *lab) notes(w *workload) []journal.Note {
	text, _ := os.ReadFile(w.witness) // No guest has started yet.
	notes, err := journal.ParseNotes(string(text))
	l.must(err)
	return notes
}

// settle waits until every task has ended, and every program is saving again under its current attempt.
func (l *lab) settle(w *workload) {
	since, waiting := time.Now(), "a leader"
	settled := l.reaches(func() bool {
		all, err := w.client.Work(l.t.Context(), client.WorkOptions{})
		if err != nil {
			return false
		}
		notes := slices.DeleteFunc(l.notes(w),
			func(n journal.Note) bool { return n.What != journal.Saved || n.At.Before(since) })
		for _, work := range all {
			saves := func(n journal.Note) bool {
				// A live process keeps the variables that it started with.
				return n.Name == work.GetName() && (w.live || n.Attempt == work.GetPlacements()[0].GetAttempt())
			}
			if waiting = work.String(); work.GetResult() == "" &&
				(work.GetKind() == "task" || !steady(work.GetPlacements()) || !slices.ContainsFunc(notes, saves)) {
				return false
			}
		}
		return len(all) >= len(w.programs)
	})
	if !settled {
		l.t.Fatalf("the fleet did not settle; it waits for %s", waiting)
	}
	l.awaitReplicated()
}

// checkTasks holds that each accepted task has succeeded, with the very journal that its last attempt wrote.
// It counts those that could not, since they are not idempotent.
func (l *lab) checkTasks(w *workload) (givenUp int) {
	notes := l.notes(w)
	for _, name := range w.accepted {
		results, err := w.client.Results(l.t.Context(), name)
		if err != nil || len(results) != 1 {
			l.t.Errorf("%s was accepted, and has the results %v: %v", name, results, err)
			continue
		}
		result, wrote := results[0], journal.Empty
		for _, n := range notes {
			if n.Name == name && n.Attempt > result.GetAttempt() {
				l.t.Errorf("%s ended with attempt %d, and ran again: %s", name, result.GetAttempt(), n)
			} else if n.Name == name && (w.live || n.Member == result.GetMember()) && n.What != journal.Saving &&
				n.Count == taskRecords {
				wrote = n.Head
			}
		}
		if result.GetState() != pb.SubtaskState_SUBTASK_STATE_SUCCEED {
			if givenUp++; !w.exclusive[name] || !strings.Contains(result.GetDetail(), "not idempotent") {
				l.t.Errorf("%s did not succeed: %v", name, result)
			}
			continue
		}
		fetched, err := w.client.Get(l.t.Context(), name, l.path("outputs", name), client.GetOptions{})
		if err != nil || len(fetched) != 1 {
			l.t.Errorf("%s succeeded, and its output is %v: %v", name, fetched, err)
		} else if j, err := journal.Open(fetched[0].Dir); err != nil || j.Count != taskRecords || j.Head != wrote {
			l.t.Errorf("%s wrote %v, and its output has %v: %v", name, wrote, j, err)
		}
	}
	return givenUp
}

func (l *lab) deleteAll(w *workload) {
	l.await("all work to be deleted", func() bool {
		all, err := w.client.Work(l.t.Context(), client.WorkOptions{All: true})
		var names []string
		for _, work := range all {
			names = append(names, work.GetName())
		}
		for some := range slices.Chunk(names, 50) {
			_, _ = w.client.Delete(l.t.Context(), some...) // The next look tells.
		}
		return err == nil && len(all) == 0
	})
}

func (l *lab) events() (events []*pb.Event) {
	l.must(l.client.Events(l.t.Context(), client.EventOptions{}, func(e *pb.Event) error {
		if len(events) > 0 && e.GetNumber() <= events[len(events)-1].GetNumber() {
			l.t.Errorf("event %d follows event %d", e.GetNumber(), events[len(events)-1].GetNumber())
		}
		events = append(events, e)
		return nil
	}))
	return events
}
