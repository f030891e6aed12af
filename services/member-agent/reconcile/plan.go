// Package reconcile brings a member into line with its assignment. A Member holds the assignment and the lease, and a
// Reconciler for each directory repeats one step: it takes a View, asks Next for an Action, and carries that out.
//
// It does no I/O and reads no clock but through its Host, so the simulation of faults runs it as it is.
package reconcile

import pb "github.com/sublet/sublet/proto/sublet/v1"

// Facts are what is true of a directory, in the light of its order.
type Facts struct {
	// Leftovers are processes of an attempt other than the order's. Alive ones are of any.
	Leftovers, Alive bool
	// SettingUp and Started say that this attempt's setup is running, and that its guest has been launched.
	SettingUp, Started bool
	// Begun means that a guest of any attempt has been started here, or may have been.
	Begun bool
	// Copied is a rough copy from a running source. Filled is complete, and Whole is durable as well.
	Copied, Filled, Whole bool
	// ShipCurrent and SetUp say that the spec's shipped code is in place and its setup has run.
	ShipCurrent, SetUp bool
	// Laying means that a shipment is half laid in. Filled and Whole are false until that is finished.
	Laying bool
	Proved bool
	// Failed means that this order cannot be carried out, and the leader is being told.
	Failed bool
	// Blocked means that something else must happen first: another guest's start or stop, or a lease.
	Blocked bool
	// Held means that nothing may be launched, for the owner's sake or for want of a GPU.
	Held bool
	// SnapshotDue is set only for work with state.
	SnapshotDue bool
	// RewindDue means that a guest which sublet has stopped may have left files unfinished.
	RewindDue bool
	// OutputDue means that the last output of a guest that has stopped may not be in its log yet.
	OutputDue bool
	// CheckpointDue means that a group's rank 0 has yet to store its files for the other ranks.
	CheckpointDue bool
	// Subtask is work that runs to an end. Once Finished, what it has left is to be Collected.
	// Overdue means that it is out of time.
	Subtask, Finished, Collected, Overdue bool
	// Dumpable is a guest that moves as a process. Frozen means that it is to carry on as this attempt,
	// and DumpDue that its dump is to be made ahead of a move, or removed.
	Dumpable, Frozen, DumpDue bool
	// Live is work that moves as a process, whose last dump a target can follow while it is being written.
	Live bool
	// Superfluous is a frozen process that nothing will thaw. It does not count as Alive.
	Superfluous bool
	// Evicted means that a live process has to give way to a shortage.
	Evicted bool
	// Released and Expired apply when there is no order: it may be deleted, or has been kept for its day.
	Released, Expired bool
	// Spared means that it has no order because the fleet was restored from a backup, and is to be left as it is.
	Spared bool
}

// Action is one thing to do. Each ends by changing some fact, or with the order failed;
// Follow lasts until the order changes.
type Action int

// The actions.
const (
	Wait Action = iota
	Stop
	Copy
	Fill
	Persist
	Stage
	Apply
	Setup
	Start
	Prove
	Snapshot
	Collect
	Expire
	Remove
	Freeze
	Thaw
	DumpAhead
	Discard
	Evict
	Follow
	Rewind
	Flush
)

// Next returns what to do about a directory. order is nil for one that the leader no longer mentions.
func Next(order *pb.Order, f Facts) Action {
	if action := next(order, f); !f.Held || action != Start && action != Setup {
		return action
	}
	return Wait
}

// next holds back a guest's end until its output is stored, or that of its successor could come first in the log.
// What needs no bus is done before.
func next(order *pb.Order, f Facts) Action {
	action := towardsGoal(order, f)
	if f.OutputDue && (action == Wait || action == Snapshot) {
		return Flush
	}
	return action
}

func towardsGoal(order *pb.Order, f Facts) Action {
	goal := order.GetGoal()
	switch {
	case order == nil && f.Spared:
		return Wait
	case f.Frozen:
		return Thaw
	case order == nil && f.Alive, order != nil && f.Leftovers && goal != pb.Goal_GOAL_STOP:
		return Stop
	case f.Superfluous:
		return Discard
	case order == nil && (f.Released || f.Expired):
		return Remove
	case order != nil && f.Laying && !f.Failed:
		return Apply
	case f.RewindDue && !f.Alive:
		return Rewind
	case f.Finished && !f.Collected && !f.Alive:
		return Collect
	case goal == pb.Goal_GOAL_STOP:
		return whenStopped(order, f)
	case f.Overdue:
		return Expire
	case f.Failed:
		return Wait
	case order != nil && f.SettingUp, f.Subtask && !f.SetUp && !f.Started:
		return Setup
	case goal == pb.Goal_GOAL_RECEIVE:
		return whenReceiving(order, f)
	case goal == pb.Goal_GOAL_RUN && f.Started:
		return afterStart(order, f)
	case goal == pb.Goal_GOAL_RUN:
		return beforeStart(order, f)
	}
	return Wait
}

func whenStopped(order *pb.Order, f Facts) Action {
	switch {
	case f.Alive && f.Blocked:
		return Wait
	case f.Dumpable:
		return Freeze
	case f.Alive:
		return Stop
	case f.Failed:
		return Wait
	case !f.Filled && order.GetReader() != "":
		// A move can overtake a first start. Its target still needs something to copy.
		return Fill
	case f.Filled && !f.Whole && !order.GetCollect() && !order.GetDiscard():
		return Persist
	case f.Whole && f.CheckpointDue:
		return Snapshot
	case f.Subtask && f.Whole && f.SnapshotDue && order.GetMove() == "":
		// It may rest for days, on a machine that is switched off meanwhile.
		return Snapshot
	}
	return Wait
}

func carried(order *pb.Order) bool { return order.GetDirectory().GetFromHolder() != nil }

func whenReceiving(order *pb.Order, f Facts) Action {
	switch {
	case carried(order) && !f.Copied:
		return Copy
	case !carried(order) && !f.Filled:
		return Fill
	case !carried(order) && !f.Whole:
		return Persist
	case !f.SetUp && f.ShipCurrent:
		return Setup
	case carried(order) && f.Live:
		return Follow
	}
	return Wait
}

func beforeStart(order *pb.Order, f Facts) Action {
	switch {
	case !f.Filled:
		return Fill
	case !f.Whole && (!carried(order) && !f.Subtask || !f.ShipCurrent):
		// A moved guest starts before its copy is durable, since the source keeps its own until the verdict.
		// So does a subtask, since most end too soon to have anything to lose.
		return Persist
	case !f.ShipCurrent:
		return Stage
	case !f.SetUp:
		return Setup
	case f.Blocked:
		return Wait
	}
	return Start
}

func afterStart(order *pb.Order, f Facts) Action {
	switch {
	case f.Evicted:
		return Evict
	case f.DumpDue && order.GetReader() != "":
		return DumpAhead
	case f.Alive && !f.Proved:
		return Prove
	case f.Filled && !f.Whole && (!f.Finished || order.GetMove() != ""):
		return Persist
	case f.DumpDue:
		return DumpAhead
	case f.Alive && f.SnapshotDue && order.GetMove() == "":
		return Snapshot
	}
	return Wait
}

// outwaitsFullDisk reports whether an action that finds the disk full is tried again. A subtask would otherwise fail,
// or lose its directory, for a passing cause. A program is restarted anyway, and a move reverted.
func outwaitsFullDisk(order *pb.Order) bool { return order.GetSubtask() && order.GetMove() == "" }

// Phase is what to tell the leader. It says ENDED only when nothing runs and Next will start nothing.
func Phase(order *pb.Order, f Facts) pb.Phase {
	action := next(order, f)
	idle := action == Wait || action == Snapshot && !f.CheckpointDue || action == Follow
	switch {
	case f.Alive && f.Started:
		return pb.Phase_PHASE_ALIVE
	case f.Alive || !idle:
		return pb.Phase_PHASE_PREPARING
	case f.Failed || f.Started || order.GetGoal() == pb.Goal_GOAL_STOP:
		return pb.Phase_PHASE_ENDED
	case order.GetGoal() == pb.Goal_GOAL_RECEIVE:
		return pb.Phase_PHASE_WARM
	}
	return pb.Phase_PHASE_PREPARING
}
