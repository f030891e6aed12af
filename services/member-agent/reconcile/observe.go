package reconcile

import pb "github.com/sublet/sublet/proto/sublet/v1"

// Directory is what an agent has been told of a directory, and what its disk and its supervisor say.
type Directory struct {
	Name, BootID string
	Order        *pb.Order
	Spec         *pb.Spec
	Record       *pb.DirectoryRecord
	// Runs are those in it, and those of the same placement that live in other directories.
	Runs []*pb.Run
}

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

// Observe adds to the facts that an agent remembers (Copied, Filled, SetUp, Proved, Failed and Collected) those that outlast it.
func Observe(d Directory, f Facts) (Runs, Facts) {
	runs, attempt := d.sortRuns(&f), d.Order.GetAttempt()
	f.Alive, f.Started = len(runs.Alive) > 0, runs.Guest != nil
	if f.Started && d.Order.GetGoal() == pb.Goal_GOAL_RUN {
		f.Alive = !runs.Guest.GetEnded() // A ready check may linger after it.
	}
	f.Begun = runs.LastGuest != nil && !runs.LastGuest.GetUnstarted() || runs.LastGuest == nil && d.Record.GetBegunAttempt() > 0
	f.SettingUp = runs.Setup != nil && !runs.Setup.GetEnded()
	f.Laying = d.Record.GetLaying()
	f.Whole = d.Record.GetWhole() && !f.Laying
	f.Filled = f.Filled && !f.Laying || f.Whole
	f.ShipCurrent = Shipped(d.Order, d.Record) == d.Spec.GetShip()
	f.Proved = f.Proved || f.Started && d.Record.GetProvedAttempt() == attempt
	if d.Order.GetSubtask() {
		d.observeSubtask(&runs, &f)
	} else {
		f.SetUp = d.Record.GetSetUpFor() == d.Spec.GetId()
	}
	f.SetUp = f.SetUp || len(d.Spec.GetSetup()) == 0
	return runs, f
}

func (d Directory) sortRuns(f *Facts) (runs Runs) {
	for _, run := range d.Runs {
		launch := run.GetLaunch()
		current := launch.GetAttempt() == d.Order.GetAttempt()
		switch {
		case launch.GetDirectory() != d.Name:
			runs.Rivalled = true
			continue
		case run.GetEnded():
		case run.GetHold().GetKept():
			runs.Kept = run
		default:
			runs.Alive, f.Leftovers = append(runs.Alive, run), f.Leftovers || !current
		}
		if launch.GetKind() == pb.RunKind_RUN_KIND_SETUP && current {
			runs.Setup = run
		}
		if launch.GetKind() != pb.RunKind_RUN_KIND_GUEST {
			continue
		}
		if launch.GetAttempt() >= runs.LastGuest.GetLaunch().GetAttempt() {
			runs.LastGuest = run
		}
		if current {
			runs.Guest = run
		}
		// A guest is launched only in a filled directory, but what was not durable does not outlast the boot.
		f.Filled = f.Filled || run.GetBootId() == d.BootID
	}
	return runs
}

func (d Directory) observeSubtask(runs *Runs, f *Facts) {
	once, attempt := d.Spec.GetBatch().GetOnce(), d.Order.GetAttempt()
	// A restart of the machine may have cut off the files of a run that had ended, so that run does not count.
	cutShort := func(run *pb.Run) bool {
		void := d.Record.GetVoidAttempt() > 0 && d.Record.GetVoidAttempt() == run.GetLaunch().GetAttempt()
		return run.GetInterrupted() || run.GetBootId() != d.BootID || void
	}
	// The leader may order another attempt before it has heard that one succeeded.
	if last := runs.LastGuest; last.GetEnded() && last.GetSucceeded() && !cutShort(last) {
		runs.Guest, f.Started, f.Proved = last, true, true
	}
	untraced := once && runs.Guest == nil && d.Record.GetBegunAttempt() == attempt && attempt > 0
	runs.Interrupted = untraced || runs.Guest.GetEnded() && cutShort(runs.Guest)
	f.Subtask, f.Started = true, f.Started || untraced
	f.Finished = d.Order.GetCollect() || runs.Guest.GetEnded() && !runs.Interrupted || runs.Interrupted && once && d.Order.GetGoal() == pb.Goal_GOAL_RUN
}

// Shipped is the shipment that a directory holds.
func Shipped(order *pb.Order, record *pb.DirectoryRecord) string {
	if record.GetWhole() {
		return record.GetShipped()
	}
	return order.GetDirectory().GetShipped()
}

// Supersedes reports whether an order asks for something else than the last, so that work in hand is to be broken off.
func Supersedes(order, last *pb.Order) bool {
	return order.GetAttempt() != last.GetAttempt() || order.GetGoal() != last.GetGoal() || order.GetMove() != last.GetMove() || order.GetCollect() != last.GetCollect()
}
