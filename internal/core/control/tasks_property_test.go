package control

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// legal is the table of states written out again, so that a slip in the product's own would show.
var legal = map[string]string{
	"pending":             "running reverting cancelling pausing modifying failed succeed",
	"running":             "running succeed reverting awaiting-resolution cancelling pausing modifying failed",
	"cancelling":          "reverting",
	"reverting":           "reverted",
	"pausing":             "paused cancelling",
	"paused":              "resuming modifying cancelling",
	"resuming":            "running",
	"modifying":           "pending running paused",
	"awaiting-resolution": "running cancelling",
	"failed":              "running",
	"reverted":            "running",
}

const plannedItems = 3

// storm is a lab in which anything may happen.
type storm struct {
	*lab
	// expected is each task's subtasks, by step.
	expected map[string][]fleet.Ranges
	// settled holds the subtasks that a commit has shown as succeeded.
	settled fleet.Set
	// cutOff is set once a member has been silent, after which work may be done twice, though never accepted twice.
	cutOff bool
}

func (s *storm) submitAny(t *rapid.T) {
	name := fmt.Sprint("t", len(s.expected))
	var steps []string
	var expected []fleet.Ranges
	for range rapid.IntRange(1, 3).Draw(t, "steps") {
		kind := rapid.IntRange(0, 3).Draw(t, "kind")
		steps = append(steps, "{command: [x]"+[]string{"", ", array: 1-4%2", ", array: '0,5-7'", ", plan: p"}[kind]+"}")
		expected = append(expected, []fleet.Ranges{{0, 1}, {1, 5}, {0, 1, 5, 8}, {0, plannedItems}}[kind])
	}
	task := "name: " + name + ", steps: [" + strings.Join(steps, ", ") + "]"
	for _, choices := range [][]string{
		{"on_error: revert", "on_error: wait", "on_error: continue"}, {"on_revert: r"}, {"retries: 1"},
		{"slots: 20", "slots: 64"}, {"per_member: 1", "max_members: 1"},
		{"migrate: state", "migrate: fresh", "migrate: never", "idempotent: false", "idempotent: false, migrate: state"},
		{"after: t0"},
	} {
		if choice := rapid.SampledFrom(append([]string{"", ""}, choices...)).Draw(t, "key"); choice != "" {
			task += ", " + choice
		}
	}
	if s.try(s.submitting(task)).Err == nil {
		s.expected[name] = expected
	}
}

func (s *storm) fateBy(random *rand.Rand, failures bool) func(*fakeRun) *pb.Outcome {
	return func(run *fakeRun) *pb.Outcome {
		if s.settled.Has(run.subtask()) && s.state.Doc.Placements.Get(fmt.Sprint("k.", run.order.GetName(), ".",
			run.order.GetIndex())).GetDirectory().GetName() == run.order.GetDirectory().GetName() {
			s.t.Fatalf("%s runs again after it has succeeded", run.subtask())
		}
		switch roll := random.IntN(24); {
		case failures && roll == 0:
			return exit(1)
		case failures && roll == 1 && run.order.GetMove() == "":
			return &pb.Outcome{Unstarted: true}
		case failures && roll == 2:
			run.interrupted = true
		case !failures || roll < 7:
			return &pb.Outcome{Succeeded: true, Output: someManifest, Items: plannedItems}
		}
		return nil
	}
}

// check reads only what has been committed.
func (s *storm) check() {
	for name, steps := range s.expected {
		task := s.stored["task.k."+name].(*pb.Task)
		var union fleet.Ranges
		for state := fleet.SubPending; state <= fleet.SubPaused; state++ {
			union = union.With(fleet.In(task.GetSubtasks(), state))
		}
		if want := steps[task.GetStep()-1]; task.GetSubtasks() != nil &&
			(!slices.Equal(union, want) || fleet.Total(task.GetSubtasks()) != want.Len()) {
			s.t.Fatalf("%s should have each of %s once, and has %v", name, want, task.GetSubtasks())
		}
		for step, indexes := range steps {
			for index := range indexes.All() {
				id, number := fmt.Sprintf("%s/%d/work/%d", name, step+1, index), uint32(step+1)
				done := number < task.GetStep() ||
					number == task.GetStep() && fleet.In(task.GetSubtasks(), fleet.SubSucceed).Has(index)
				if done && s.succeeded[id] == 0 || !done && s.settled.Has(id) || s.succeeded[id] > 1 && !s.cutOff {
					s.t.Fatalf("%s has really succeeded %d times; it counts as done: %v, and did before: %v",
						id, s.succeeded[id], done, s.settled.Has(id))
				}
				if done {
					s.settled.Add(id)
				}
			}
		}
		for index := range fleet.In(fleet.Current(task), fleet.SubRunning).All() {
			if p, _ := s.stored[fmt.Sprint("placement.k.", name, ".", index)].(*pb.Placement); p.GetMember() == "" {
				s.t.Fatalf("%s/%d is running nowhere", name, index)
			}
		}
		if fleet.Ended(task) && s.state.Doc.Placed("k."+name) > 0 {
			s.t.Fatalf("%s has ended, and is still placed", name)
		}
		s.why(name)
	}
	for name := range s.members {
		if booked := s.state.Doc.Ledger.Booked(name); booked.CPUMillis > 64_000 {
			s.t.Fatalf("%s is overbooked: %+v", name, booked)
		}
	}
}

func (s *storm) checkEvents() {
	for name := range s.expected {
		states := s.states(name)
		for i, state := range states[1:] {
			if !slices.Contains(strings.Fields(legal[states[i]]), state) || states[i] == "modifying" && state != states[i-1] {
				s.t.Fatalf("%s went from %s to %s: %v", name, states[i], state, states)
			}
		}
	}
	accepted := fleet.Set{}
	for _, e := range s.events {
		// The text is "on MEMBER, SUBTASK (step STEP) exited…".
		if _, subtask, _ := strings.Cut(e.GetText(), ", "); e.GetKind() == "subtask.succeed" &&
			!strings.HasPrefix(subtask, "on_revert") {
			if accepted.Has(e.GetName() + subtask) {
				s.t.Fatalf("%s succeeded twice", subtask)
			}
			accepted.Add(e.GetName() + subtask)
		}
	}
}

// heal ends the faults and sees every task through, which only works if nothing was lost.
func (s *storm) heal(random *rand.Rand) {
	for name, m := range s.members {
		m.silent = false
		s.cordon(name, pb.Cordon_CORDON_LIFT)
	}
	s.fate = s.fateBy(random, false)
	for round, left := 0, true; left; round++ {
		left = false
		for _, name := range slices.Sorted(maps.Keys(s.expected)) {
			task := s.task(name)
			if left = left || task.GetState() != fleet.Succeed; round == 400 && task.GetState() != fleet.Succeed {
				s.t.Fatalf("%s never ends: %s\n%v", name, s.why(name), task)
			}
			// A member that once could not start it is not tried again until then.
			if len(task.GetUnfit()) > 0 {
				s.try(asking(name, fleet.Cancel))
			}
			s.try(asking(name, fleet.Resume))
			s.try(asking(name, fleet.Retry))
		}
		s.pass(time.Second)
		s.check()
	}
}

func TestNoSubtaskIsLostOrSucceedsTwice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := &storm{lab: newLab(t, "m1", "m2", "m3"), expected: map[string][]fleet.Ranges{}, settled: fleet.Set{}}
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		s.fate = s.fateBy(random, true)
		s.do(&pb.SetRequest{Values: map[string]string{"lost_after": "6s"}})
		member, task := rapid.SampledFrom([]string{"m1", "m2", "m3"}), rapid.SampledFrom([]string{"t0", "t1", "t2"})
		s.submitAny(t)
		for range 60 {
			switch rapid.IntRange(0, 11).Draw(t, "action") {
			case 0:
				if len(s.expected) < 3 {
					s.submitAny(t)
				}
			case 1, 2, 3:
				req := asking(task.Draw(t, "task"), rapid.SampledFrom([]fleet.Cause{
					fleet.Cancel, fleet.Pause, fleet.Resume, fleet.Resume, fleet.Modify, fleet.Retry,
				}).Draw(t, "request"))
				req.Modification = &pb.Modification{
					CpuMillis: new(rapid.SampledFrom([]uint32{0, 1000, 20_000, 48_000}).Draw(t, "cpu")),
				}
				req.Name += rapid.SampledFrom([]string{"", "", "/0", "/1", "/2-6"}).Draw(t, "subtasks")
				s.try(req)
			case 4:
				s.takeOver()
			case 5:
				m := s.members[member.Draw(t, "member")]
				m.silent, s.cutOff = !m.silent, true
			case 6:
				s.cordon(member.Draw(t, "member"),
					rapid.SampledFrom([]pb.Cordon{pb.Cordon_CORDON_LIFT, pb.Cordon_CORDON_DRAIN}).Draw(t, "cordon"))
			case 7:
				s.try(&pb.MoveRequest{
					Keyspace: "k", Name: fmt.Sprint(task.Draw(t, "task"), "/", rapid.IntRange(0, 2).Draw(t, "index")),
					Member: member.Draw(t, "member"),
				})
			default:
				for range rapid.SampledFrom([]int{1, 1, 2, 4, 30}).Draw(t, "beats") {
					s.pass(pace)
					s.check()
				}
			}
			s.check()
		}
		s.heal(random)
		s.checkEvents()
	})
}
