package reconcile

import (
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Runs are a directory's runs, by what they are to its order.
type Runs struct {
	Alive []*pb.Run
	// Guest is this attempt's, and LastGuest the latest of any.
	Guest, LastGuest, Setup *pb.Run
	// Kept is a process that was frozen in place of a stop.
	Kept *pb.Run
	// Rivalled says that an earlier copy of the placement still runs on this member.
	Rivalled bool
	// Interrupted says that a subtask's attempt was cut short.
	Interrupted bool
}

// observe derives the facts from what the agent remembers, and from the record and the runs, which outlast it.
func (v *View) observe(name, bootID string, runs []*pb.Run) {
	v.Facts = Facts{
		Copied: v.attempt.copied, Filled: v.filled, SetUp: v.setUp, Proved: v.attempt.upAt != 0, Failed: v.failed(),
		Collected: v.attempt.ending != nil, Released: v.released, Spared: v.Order == nil && v.spared,
	}
	v.sortRuns(name, bootID, runs)
	f := &v.Facts
	f.Alive, f.Started = len(v.Alive) > 0, v.Guest != nil
	if f.Started && v.Order.GetGoal() == pb.Goal_GOAL_RUN {
		f.Alive = !v.Guest.GetEnded() // A ready check may linger after it.
	}
	f.Begun = v.LastGuest != nil && !v.LastGuest.GetUnstarted() || v.LastGuest == nil && v.Record.GetBegunAttempt() > 0
	f.SettingUp = v.Setup != nil && !v.Setup.GetEnded()
	f.Laying = v.Record.GetLaying()
	f.Whole = v.Record.GetWhole() && !f.Laying
	f.Filled = f.Filled && !f.Laying || f.Whole
	f.ShipCurrent = v.Shipped() == v.Spec.GetShip()
	f.Proved = f.Proved || f.Started && v.Record.GetProvedAttempt() == v.Order.GetAttempt()
	if v.Order.GetSubtask() {
		v.observeSubtask(bootID)
	} else {
		f.SetUp = v.Record.GetSetUpFor() == v.Spec.GetId()
	}
	f.SetUp = f.SetUp || len(v.Spec.GetSetup()) == 0
}

func (v *View) sortRuns(name, bootID string, runs []*pb.Run) {
	for _, run := range runs {
		launch := run.GetLaunch()
		current := launch.GetAttempt() == v.Order.GetAttempt()
		switch {
		case launch.GetDirectory() != name:
			v.Rivalled = true
			continue
		case run.GetEnded():
		case run.GetHold().GetKept():
			v.Kept = run
		default:
			v.Alive, v.Facts.Leftovers = append(v.Alive, run), v.Facts.Leftovers || !current
		}
		if launch.GetKind() == pb.RunKind_RUN_KIND_SETUP && current {
			v.Setup = run
		}
		if !isGuest(run) {
			continue
		}
		if launch.GetAttempt() >= v.LastGuest.GetLaunch().GetAttempt() {
			v.LastGuest = run
		}
		if current {
			v.Guest = run
		}
		// A guest is launched only in a filled directory, but what was not durable does not outlast the boot.
		v.Facts.Filled = v.Facts.Filled || run.GetBootId() == bootID
	}
}

func (v *View) observeSubtask(bootID string) {
	f, once, attempt := &v.Facts, v.can.Once, v.Order.GetAttempt()
	// A restart of the machine may have cut off the files of a run that had ended, so that run does not count.
	cutShort := func(run *pb.Run) bool {
		void := v.Record.GetVoidAttempt() > 0 && v.Record.GetVoidAttempt() == run.GetLaunch().GetAttempt()
		return run.GetInterrupted() || run.GetBootId() != bootID || void
	}
	// The leader may order another attempt before it has heard that one succeeded.
	if last := v.LastGuest; last.GetEnded() && last.GetSucceeded() && !cutShort(last) {
		v.Guest, f.Started, f.Proved = last, true, true
	}
	untraced := once && v.Guest == nil && v.Record.GetBegunAttempt() == attempt && attempt > 0
	v.Interrupted = untraced || v.Guest.GetEnded() && cutShort(v.Guest)
	f.Subtask, f.Started = true, f.Started || untraced
	f.Finished = v.Order.GetCollect() || v.Guest.GetEnded() && !v.Interrupted ||
		v.Interrupted && once && v.Order.GetGoal() == pb.Goal_GOAL_RUN
}

// supersedes reports whether an order asks for something else than the last, so that work in hand is to be broken off.
func supersedes(order, last *pb.Order) bool {
	return order.GetAttempt() != last.GetAttempt() || order.GetGoal() != last.GetGoal() ||
		order.GetMove() != last.GetMove() || order.GetCollect() != last.GetCollect()
}

// unwanted reports whether nothing will run in a directory again.
func unwanted(order *pb.Order) bool { return order == nil || order.GetDiscard() || order.GetCollect() }

// PlacementOf returns the id of the placement that an order is for.
func PlacementOf(order *pb.Order) string {
	return fleet.ReplicaID(fleet.Qualify(order.GetKeyspace(), order.GetName()), order.GetIndex())
}

// KeyOf returns what the supervisor knows a run by.
func KeyOf(run *pb.Run) string { return run.GetLaunch().GetKey() }

// Living reports whether a run has any process left.
func Living(run *pb.Run) bool { return !run.GetEnded() }

func isGuest(run *pb.Run) bool { return run.GetLaunch().GetKind() == pb.RunKind_RUN_KIND_GUEST }

// Ran is how long a run has been going, without the time that it was parked.
func Ran(run *pb.Run, now time.Duration) time.Duration {
	if run.GetParkedAt() != 0 {
		now = time.Duration(run.GetParkedAt())
	} else if run.GetEnded() {
		now = time.Duration(run.GetEndedAt())
	}
	return now - time.Duration(run.GetStartedAt()+run.GetParkedFor())
}
