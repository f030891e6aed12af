package control

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const wholeMove = "move.started move.stopping move.switching move.done"

func TestOwnerReturnsAndTheGuestMoves(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p, prefer: member=m1, needs: {cpu: 32}")
	w.pass(minute)
	w.wantStory("")
	w.members["m1"].owner = 1
	w.pass(7 * second)
	w.wantStory("member.busy")
	w.pass(9 * second)
	w.has(w.why("p"), "it is about to move", "holding, 9s of 10s")
	w.pass(2 * second)
	w.wantStory(wholeMove)
	w.want("p@m2:running#2")
	w.has(w.why("p"), "moved from m1 by mv1: the owner of m1 is back")
	w.members["m1"].owner = 0
	w.pass(10 * minute)
	w.wantStory("member.free")
}

func TestMoveBooksBothEndsAndReleasesTheSourceLast(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p, needs: {cpu: 2}")
	w.move("p", "m2")
	for range 3 {
		w.same(fmt.Sprint(w.state.Doc.Ledger.Booked("m1").CPUMillis, w.state.Doc.Ledger.Booked("m2").CPUMillis,
			w.members["m1"].assignment.GetReleased()), "2000 2000 []")
		w.pass(pace)
	}
	w.same(fmt.Sprint(w.state.Doc.Ledger.Booked("m1").CPUMillis, len(w.members["m1"].assignment.GetReleased())), "0 1")
}

func TestDirectoryStaysReleasedUntilItIsDeleted(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	w.move("p", "m2")
	w.pass(3 * pace)
	m := w.members["m1"]
	for _, c := range []struct {
		deleting []string
		want     string
	}{{m.assignment.GetReleased(), "1"}, {nil, "0"}} {
		in := m.beat("m1", w.now.Elapsed)
		in.Beat.Deleting = c.deleting
		w.step(in)
		w.same(fmt.Sprint(len(w.state.Doc.Members.Get("m1").GetReleases())), c.want)
	}
}

func TestGapIsBuiltFromElapsedTimes(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	w.members["m1"].meddle = func(_ *pb.Order, r *pb.Report) {
		if r.SinceStop != nil {
			r.SinceStop = durationpb.New(100 * time.Millisecond)
		}
	}
	w.members["m2"].meddle = func(_ *pb.Order, r *pb.Report) { r.SinceUp = durationpb.New(30 * time.Millisecond) }
	w.move("p", "m2")
	w.pass(2 * pace)
	w.now.Wall = w.now.Wall.Add(-time.Hour)
	w.pass(pace)
	w.same(fmt.Sprint(w.lastMove().GetGapMs()), "320")
}

func TestNewLeaderFinishesAMoveFromEachStep(t *testing.T) {
	for steps := range 3 {
		w := newWorld(t, "m1", "m2")
		w.start("name: p", "name: q, colocate_with: p")
		w.move("q", "m2")
		w.pass(time.Duration(steps) * pace)
		w.takeOver()
		w.pass(second)
		w.want("p@m2:running#2 q@m2:running#2")
		w.same(fmt.Sprint(w.lastMove().GetId(), w.lastMove().GetPrograms(), w.lastMove().GetState()),
			"mv1[p q] MOVE_STATE_DONE")
	}
}

func TestVerdicts(t *testing.T) {
	for name, c := range map[string]struct {
		// after counts the move's steps that pass before the fault.
		after          int
		fault          func(from, to *member)
		within         time.Duration
		outcome, where string
	}{
		"target lost while warming": {0,
			func(_, to *member) { to.silent = true }, 4 * second, "the target was lost", "p@m1:running#1"},
		"target lost after starting": {2,
			func(_, to *member) { to.silent = true }, 2*minute + second, "the target was lost", "p@m1:running#3"},
		"source lost while warming": {0,
			func(from, to *member) { from.silent, to.meddle = true, stall(pb.Goal_GOAL_RECEIVE) }, 4 * second, sourceLost,
			"p@m1:lost#1"},
		"source lost in the switch": {2, func(from, to *member) {
			from.silent, to.meddle = true, func(o *pb.Order, r *pb.Report) { stall(pb.Goal_GOAL_RUN)(o, r); r.Whole = false }
		}, 4 * second, sourceLost, "p@m1:lost#3"},
		"crash on the target": {0,
			func(_, to *member) { to.meddle = crash }, 2 * second, "on m2, p exited with code 1", "p@m1:running#3"},
		"no progress while warming": {0, func(_, to *member) { to.meddle = stall(pb.Goal_GOAL_RECEIVE) }, minute + 2*second,
			"no progress for 1m in its warm step", "p@m1:running#1"},
		"a stop that never ends": {0, func(from, _ *member) { from.meddle = stall(pb.Goal_GOAL_STOP) }, 92 * second,
			"no progress for 1m30s in its stop step", "p@m1:running#2"},
		"never ready": {0, func(_, to *member) { to.meddle = stall(pb.Goal_GOAL_RUN) }, minute + 2*second,
			"no progress for 1m in its switch step", "p@m1:running#3"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "m1", "m2")
			w.start("name: p")
			source := w.state.Doc.Placements.Get("k.p.0").GetDirectory().GetName()
			w.move("p", "m2")
			w.pass(time.Duration(c.after) * pace)
			c.fault(w.members["m1"], w.members["m2"])
			w.pass(max(c.within-3*second, 0))
			w.same(fleet.Word(w.lastMove().GetState()), "running")
			w.pass(min(c.within, 3*second))
			w.same(fleet.Word(w.lastMove().GetState())+": "+w.lastMove().GetOutcome(), "reverted: "+c.outcome)
			w.want(c.where)
			w.same(w.state.Doc.Placements.Get("k.p.0").GetDirectory().GetName(), source)
		})
	}
}

func TestRevertWaitsForTheTargetsConfirmedStop(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p", "name: q, colocate_with: p")
	w.members["m2"].meddle = func(o *pb.Order, r *pb.Report) {
		if o.GetName() == "q" {
			crash(o, r)
		} else if o.GetGoal() == pb.Goal_GOAL_STOP {
			r.Phase = pb.Phase_PHASE_ALIVE
		}
	}
	w.move("p", "m2")
	w.pass(10 * minute)
	w.want("p@m2:stopping#2 q@m2:stopping#2")
	w.members["m2"].meddle = nil
	w.pass(second)
	w.want("p@m1:running#3 q@m1:running#3")
}

func TestFailedSwitchWaitsForASilentSourceAndNeverReleasesIt(t *testing.T) {
	for away, want := range map[time.Duration]string{10 * second: "m1", 3 * minute: "m2"} {
		w := newWorld(t, "m1", "m2")
		w.start("name: p")
		w.members["m2"].meddle = func(_ *pb.Order, r *pb.Report) { r.Proved = false }
		w.move("p", "m2")
		w.pass(2 * pace)
		w.members["m1"].silent = true
		w.pass(4 * second)
		w.members["m2"].meddle = crash
		w.pass(away)
		w.same(fmt.Sprint(w.state.Doc.Members.Get("m1").GetReleases()), "[]")
		w.members["m1"].silent = false
		w.pass(second)
		w.same(w.state.Doc.Placements.Get("k.p.0").GetMember(), want)
	}
}

func TestWhatHasProvedOkBelongsToTheTarget(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	w.members["m2"].meddle = func(o *pb.Order, r *pb.Report) {
		if o.GetAttempt() == 2 {
			r.Phase = pb.Phase_PHASE_ENDED
		}
	}
	w.move("p", "m2")
	w.pass(3 * second)
	w.wantStory(wholeMove + " placement.ended placement.running")
	w.want("p@m2:running#3")
}

func TestTargetThatReturnsInTimeFinishesTheMove(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	w.move("p", "m2")
	w.pass(2 * pace)
	w.members["m2"].silent = true
	w.pass(90 * second)
	w.members["m2"].silent = false
	w.pass(second)
	w.want("p@m2:running#2")
}

func TestSlowMoveThatMakesProgressIsNotReverted(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	w.members["m2"].meddle = func(o *pb.Order, r *pb.Report) {
		stall(pb.Goal_GOAL_RECEIVE)(o, r)
		r.Progress = uint64(w.now.Elapsed / (50 * second))
	}
	w.move("p", "m2")
	w.pass(20 * minute)
	w.wantStory("move.started")
}

func TestDrainForcesTwoAtATimeEvenWhenPaused(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.do(&pb.SetRequest{Values: map[string]string{"paused": "true", "per_min": "0"}})
	w.cordon("m2", pb.Cordon_CORDON_SET)
	w.start("name: a", "name: b", "name: c, migrate: fresh", "name: d, migrate: never", "name: e, pin: m1")
	w.cordon("m2", pb.Cordon_CORDON_LIFT)
	w.cordon("m1", pb.Cordon_CORDON_DRAIN)
	w.same(fmt.Sprint(w.state.Doc.Moves.IDs()), "[mv1 mv2]")
	w.pass(3 * second)
	w.want("a@m2:running#2 b@m2:running#2 c@m2:running#2 d@m1:stopped#1 e@m1:stopped#1")
	w.has(w.why("d"), "d never moves", "`sublet uncordon m1` resumes it")
	w.cordon("m1", pb.Cordon_CORDON_LIFT)
	w.pass(second)
	w.want("a@m2:running#2 b@m2:running#2 c@m2:running#2 d@m1:running#2 e@m1:running#2")
}

func TestAfterARevertADrainedGuestWaitsAndAPinnedOneCarriesOn(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	w.members["m2"].meddle = crash
	w.do(&pb.PinRequest{Keyspace: "k", Name: "p", Member: "m2"})
	w.pass(30 * second)
	w.want("p@m1:running#3")
	w.has(w.why("p"), "its last move to m2 failed", "the next try")

	w.do(&pb.PinRequest{Keyspace: "k", Name: "p"})
	w.cordon("m1", pb.Cordon_CORDON_DRAIN)
	w.pass(3 * second)
	w.want("p@m1:stopped#4")
	w.members["m3"] = &member{}
	w.pass(2 * second)
	w.want("p@m3:running#5")
}

// TestAnyStoryKeepsThePromises throws requests and faults at the fleet, and checks after each that no
// exclusive program may run twice, nothing is overbooked and no directory in use is released. Then it heals the faults.
func TestAnyStoryKeepsThePromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		names, members := []string{"a", "b", "c"}, []string{"m1", "m2", "m3"}
		w := newWorld(t, members...)
		name := func() string { return rapid.SampledFrom(names).Draw(t, "name") }
		pick := func() string { return rapid.SampledFrom(members).Draw(t, "member") }
		w.do(&pb.SetRequest{Values: map[string]string{"lost_after": "10s", "move_timeout": "5s"}})
		check := func() {
			running := map[string]string{}
			for _, member := range members {
				for _, o := range w.members[member].assignment.GetOrders() {
					// A guest runs until the lease that was last granted is over, and its grace.
					if id := fmt.Sprint(o.GetName(), o.GetIndex()); o.GetGoal() == pb.Goal_GOAL_RUN &&
						w.now.Elapsed-w.members[member].answeredAt <= w.members[member].lease+second {
						if running[id] != "" {
							t.Fatalf("%s runs on %s and %s", id, running[id], member)
						}
						running[id] = member
					}
				}
				if booked := w.state.Doc.Ledger.Booked(member); booked.CPUMillis > 48_000 {
					t.Fatalf("%s is overbooked: %+v", member, booked)
				}
				for _, released := range w.state.assigner.Of(member).GetReleased() {
					if slices.ContainsFunc(w.state.assigner.Of(member).GetOrders(),
						func(o *pb.Order) bool { return o.GetDirectory().GetName() == released }) {
						t.Fatalf("%s is both ordered and released", released)
					}
				}
			}
			for _, program := range w.state.Doc.Programs.All() {
				w.why(program.GetName())
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"": func(*rapid.T) { check() },
			"apply": func(t *rapid.T) {
				w.try(w.applying("exclusive: true, stop: {grace: 1s}, name: " + name() + ", " + rapid.SampledFrom([]string{
					"needs: {cpu: 20}", "needs: {cpu: 9}, replicas: 2", "migrate: fresh", "migrate: never", "replicas: everywhere",
					"colocate_with: a",
					"colocate_with: b, feeds: b, needs: {cpu: 20}", "avoid: member=m1", "replicas: 0",
				}).Draw(t, "keys")))
			},
			"delete":   func(*rapid.T) { w.try(&pb.DeleteRequest{Keyspace: "k", Names: []string{name()}}) },
			"move":     func(*rapid.T) { w.try(&pb.MoveRequest{Keyspace: "k", Name: name() + "/0", Member: pick()}) },
			"pin":      func(*rapid.T) { w.try(&pb.PinRequest{Keyspace: "k", Name: name(), Member: pick()}) },
			"cordon":   func(t *rapid.T) { w.cordon(pick(), pb.Cordon(rapid.IntRange(1, 3).Draw(t, "how"))) },
			"takeover": func(*rapid.T) { w.takeOver() },
			"silence":  func(*rapid.T) { m := w.members[pick()]; m.silent = !m.silent },
			"owner":    func(*rapid.T) { m := w.members[pick()]; m.owner = 1 - m.owner },
			"crash":    func(*rapid.T) { w.members[pick()].meddle = crash },
			"step":     func(*rapid.T) { w.pass(pace) },
			"wait": func(t *rapid.T) {
				for range rapid.IntRange(1, 80).Draw(t, "paces") {
					w.pass(pace)
					check()
				}
			},
		})
		for m := range maps.Values(w.members) {
			m.silent, m.owner, m.meddle = false, 0, nil
		}
		for _, member := range members {
			w.cordon(member, pb.Cordon_CORDON_LIFT)
		}
		w.pass(2 * minute)
		for _, p := range w.state.Doc.Placements.All() {
			if p.GetMove() == "" && p.GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING && p.GetMember() != "" ||
				w.state.Doc.Program(p).GetDeleting() {
				t.Fatalf("it has not settled: %v", p)
			}
		}
	})
}
