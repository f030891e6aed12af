package reconcile

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// follow carries out the plan, with every action succeeding, until it waits.
func follow(order *pb.Order, f Facts) (actions []Action, end Facts) {
	effects := map[Action]func(){
		Stop: func() { f.Alive, f.Leftovers, f.SettingUp = false, false, false }, Copy: func() { f.Copied = true },
		Fill: func() { f.Filled = true }, Persist: func() { f.Whole = true }, Prove: func() { f.Proved = true },
		Stage: func() { f.ShipCurrent, f.SetUp, f.Laying, f.Filled, f.Whole = true, false, true, false, false },
		Apply: func() { f.Laying, f.Filled, f.Whole = false, true, true },
		Setup: func() { f.SetUp, f.SettingUp, f.Copied = true, false, false },
		Start: func() { f.Started, f.Alive = true, true }, Snapshot: func() { f.SnapshotDue, f.CheckpointDue = false, false },
		Flush:   func() { f.OutputDue = false },
		Rewind:  func() { f.RewindDue = false },
		Collect: func() { f.Collected = true }, Expire: func() { f.Overdue = false },
		Remove: func() { f.Released, f.Expired = false, false },
		Freeze: func() { f.Alive, f.Dumpable = false, false },
		Evict:  func() { f.Alive, f.Dumpable, f.Evicted = false, false, false },
		Thaw:   func() { f.Frozen = false }, DumpAhead: func() { f.DumpDue = false },
		Discard: func() { f.Superfluous = false },
		Follow:  func() { f.Live = false },
	}
	for action := Next(order, f); action != Wait && len(actions) < 20; action = Next(order, f) {
		actions = append(actions, action)
		effects[action]()
	}
	return actions, f
}

func TestCourses(t *testing.T) {
	moved := &pb.Directory{FromHolder: &pb.Holder{}}
	plain, running :=
		Facts{ShipCurrent: true, SetUp: true}, Facts{Alive: true, Started: true, Filled: true, Whole: true, Proved: true}
	for name, c := range map[string]struct {
		order *pb.Order
		facts Facts
		want  []Action
		phase pb.Phase
	}{
		"a first start": {&pb.Order{Goal: pb.Goal_GOAL_RUN}, Facts{ShipCurrent: true},
			[]Action{Fill, Persist, Setup, Start, Prove}, pb.Phase_PHASE_ALIVE},
		"warming": {&pb.Order{Goal: pb.Goal_GOAL_RECEIVE, Directory: moved}, Facts{ShipCurrent: true},
			[]Action{Copy, Setup, Copy}, pb.Phase_PHASE_WARM},
		"a switch": {&pb.Order{Goal: pb.Goal_GOAL_RUN, Directory: moved}, plain,
			[]Action{Fill, Start, Prove, Persist}, pb.Phase_PHASE_ALIVE},
		"a stop": {&pb.Order{Goal: pb.Goal_GOAL_STOP}, running, []Action{Stop}, pb.Phase_PHASE_ENDED},
		"last words": {&pb.Order{Goal: pb.Goal_GOAL_STOP},
			Facts{Subtask: true, Filled: true, OutputDue: true, SnapshotDue: true}, []Action{Persist, Flush, Snapshot},
			pb.Phase_PHASE_ENDED},
		"overtaken by move": {&pb.Order{Goal: pb.Goal_GOAL_STOP, Reader: "m2"}, Facts{}, []Action{Fill, Persist},
			pb.Phase_PHASE_ENDED},
		"stopped half laid": {&pb.Order{Goal: pb.Goal_GOAL_STOP}, Facts{Laying: true}, []Action{Apply}, pb.Phase_PHASE_ENDED},
		"new code": {
			&pb.Order{Goal: pb.Goal_GOAL_RUN}, Facts{Alive: true, Leftovers: true, Filled: true, Whole: true},
			[]Action{Stop, Stage, Apply, Setup, Start, Prove}, pb.Phase_PHASE_ALIVE,
		},
		"a subtask's start": {&pb.Order{Goal: pb.Goal_GOAL_RUN}, Facts{Subtask: true, ShipCurrent: true},
			[]Action{Setup, Fill, Start, Prove, Persist}, pb.Phase_PHASE_ALIVE},
		"a brief subtask's end": {&pb.Order{Goal: pb.Goal_GOAL_RUN},
			Facts{Subtask: true, Started: true, Filled: true, Finished: true}, []Action{Collect}, pb.Phase_PHASE_ENDED},
		"a cancel": {&pb.Order{Goal: pb.Goal_GOAL_STOP, Collect: true},
			Facts{Subtask: true, Alive: true, Filled: true, Finished: true}, []Action{Stop, Collect}, pb.Phase_PHASE_ENDED},
		"a pause": {&pb.Order{Goal: pb.Goal_GOAL_STOP},
			Facts{Subtask: true, Alive: true, Filled: true, SnapshotDue: true}, []Action{Stop, Persist, Snapshot},
			pb.Phase_PHASE_ENDED},
		"an unsaved stop": {&pb.Order{Goal: pb.Goal_GOAL_STOP, Collect: true},
			Facts{Subtask: true, Alive: true, Filled: true, Finished: true, RewindDue: true}, []Action{Stop, Rewind, Collect},
			pb.Phase_PHASE_ENDED},
		"a process's stop": {&pb.Order{Goal: pb.Goal_GOAL_STOP},
			Facts{Alive: true, Dumpable: true, Filled: true, Whole: true}, []Action{Freeze}, pb.Phase_PHASE_ENDED},
		"unknown to a backup": {nil, Facts{Alive: true, Started: true, Spared: true}, nil, pb.Phase_PHASE_ALIVE},
		"replaced while away": {nil, running, []Action{Stop}, pb.Phase_PHASE_ENDED},
		"released":            {nil, Facts{Alive: true, Released: true}, []Action{Stop, Remove}, pb.Phase_PHASE_PREPARING},
	} {
		if got, end := follow(c.order, c.facts); !slices.Equal(got, c.want) || Phase(c.order, end) != c.phase {
			t.Errorf("%s: got %v and %v, want %v and %v", name, got, Phase(c.order, end), c.want, c.phase)
		}
	}
}

func TestWhateverTheFacts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		order := &pb.Order{Goal: pb.Goal(rapid.IntRange(1, 3).Draw(t, "goal"))}
		f := rapid.Make[Facts]().Draw(t, "facts")
		f.Alive, f.Spared = f.Alive || f.Leftovers || f.SettingUp || f.Dumpable, false
		if Next(order, f) == Start &&
			(order.GetGoal() != pb.Goal_GOAL_RUN || !f.Filled || f.Laying || f.Leftovers || f.Started || f.Blocked) {
			t.Fatal("it starts a guest that it must not")
		}
		actions, _ := follow(order, f)
		if len(actions) == 20 {
			t.Fatalf("it never comes to rest: %v", actions)
		}
		// A snapshot starts no process.
		if actions = slices.DeleteFunc(actions, func(a Action) bool { return a == Snapshot }); Phase(order,
			f) == pb.Phase_PHASE_ENDED && (f.Alive || len(actions) > 0) {
			t.Fatalf("it reports an end, and goes on with %v", actions)
		}
	})
}
