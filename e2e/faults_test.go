//go:build linux

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// gated is an exclusive program whose move stands still in any step whose gate file exists.
const gated = `
kind: program
name: counter
command: [$GUEST, -lock, $DIR/lock, -gate, $DIR/gate-stop, -payload, 2, -verify, -save-every, 10]
setup: while test -e $DIR/gate-warm; do sleep 0.05; done
ready: {command: "test ${SUBLET_MEMBER} = m1 -o ! -e $DIR/gate-switch"}
exclusive: true
snapshot_every: 1s
stop: {grace: 4s}
`

// startGated runs the gated program on m1, and returns once its state is in a snapshot.
func startGated(f *harness.Fleet) {
	f.Run("cordon", "m2")
	f.Apply(gated)
	f.AwaitPlacement("counter", "to have a snapshot", func(p *pb.PlacementView) bool { return p.GetSnapshot() != nil })
	f.Run("uncordon", "m2")
}

// holdIn starts a move, and returns once it stands at the gate of a step. The result opens the gate.
func holdIn(f *harness.Fleet, step string) (open func()) {
	gate := f.Write("gate-"+step, "")
	f.Run("move", "counter", "m2", "--detach")
	f.AwaitMove("mv1", "to reach its "+step+" step", func(m *pb.Move) bool { return fleet.Word(m.GetStep()) == step })
	switch step {
	case "stop":
		f.AwaitSighting("stopping", 1)
	case "switch":
		f.Await("the guest to start on m2", func() bool {
			return slices.ContainsFunc(f.Witnessed("started"), func(s harness.Sighting) bool { return s.Member == "m2" })
		})
	}
	return func() { f.Must(os.Remove(gate)) }
}

// checkWhole waits for the program to run, and checks that it never ran twice at once or from damaged state.
// With exact set, its last start must have been from no less than the source had saved by then.
func checkWhole(t *testing.T, f *harness.Fleet, member string, exact bool) {
	t.Helper()
	var seen []harness.Sighting
	var last int
	f.Await("the current attempt to have started", func() bool {
		p := f.AwaitRunning("counter", member)
		seen = f.Witnessed()
		last = slices.IndexFunc(seen, func(s harness.Sighting) bool {
			return s.What != "saved" && s.Attempt == p.GetAttempt()
		})
		return last >= 0
	})
	if bad := f.Witnessed("overlap", "broken"); len(bad) > 0 {
		t.Fatalf("the guest saw %+v", bad)
	}
	if last > 0 && seen[last].Count == 0 {
		t.Errorf("it started again from nothing: %+v", seen)
	}
	for _, s := range seen[:last] {
		if exact && s.What == "saved" && s.Member == "m1" && seen[last].Count < s.Count {
			t.Errorf("it saved %d and resumed from %d: %+v", s.Count, seen[last].Count, seen)
		}
	}
}

func eachStep(t *testing.T, test func(t *testing.T, f *harness.Fleet, step string)) {
	t.Parallel()
	for _, step := range []string{"warm", "stop", "switch"} {
		t.Run(step, func(t *testing.T) {
			t.Parallel()
			test(t, harness.New(t), step)
		})
	}
}

func wantVerdict(t *testing.T, f *harness.Fleet, want pb.MoveState) *pb.Move {
	t.Helper()
	move := f.AwaitVerdict("mv1")
	if move.GetState() != want {
		t.Fatalf("the move ended %s (%s), want %s", move.GetState(), move.GetOutcome(), want)
	}
	return move
}

func TestLeaderKilledInEachStep(t *testing.T) {
	eachStep(t, func(t *testing.T, f *harness.Fleet, step string) {
		services := f.Apart()
		startGated(f)
		open := holdIn(f, step)
		first := f.Status().GetLeader()
		services[first].Kill()
		open()
		move := wantVerdict(t, f, pb.MoveState_MOVE_STATE_DONE)
		checkWhole(t, f, "m2", true)
		if move.GetGapMs() <= 0 {
			t.Errorf("the gap is %v", move.GetGapMs())
		}
		checkOneTrace(t, f, move, first)
		f.CheckEachEventOnce()
	})
}

// checkOneTrace checks that a move which outlived a leader is still one tree of spans.
func checkOneTrace(t *testing.T, f *harness.Fleet, move *pb.Move, firstLeader string) {
	trace, err := f.Client().Trace(t.Context(), move)
	f.Must(err)
	byID, names := map[string]*pb.Span{}, []string{}
	for _, span := range trace.GetSpans() {
		byID[span.GetSpanId()], names =
			span, append(names, span.GetName()+"@"+span.GetInstance()+"/"+span.GetAttributes()["begun_by"])
	}
	for _, span := range trace.GetSpans() {
		if isRoot := span.GetName() == "move"; isRoot != (byID[span.GetParentId()] == nil) {
			t.Errorf("span %s has parent %q", span.GetName(), span.GetParentId())
		} else if isRoot && (span.GetInstance() == firstLeader || span.GetAttributes()["reason"] != move.GetWhy() ||
			span.GetAttributes()["bytes"] != fmt.Sprint(move.GetBytes()) ||
			span.GetAttributes()["gap_ms"] != fmt.Sprint(move.GetGapMs())) {
			t.Errorf("the root span is %v, for %v", span, move)
		}
	}
	contains(t, strings.Join(names, " "), "move@", "/"+firstLeader, "stop@", "switch@", "save and exit@m1",
		"scan@m1", "copy the rest@m2", "start@m2")
}

// shortLoss makes a dead member count as lost in seconds. It gives a lease of 5 s.
const shortLoss = "lost_after=10s"

func TestTargetKilledInEachStep(t *testing.T) {
	eachStep(t, func(t *testing.T, f *harness.Fleet, step string) {
		services := f.Apart(shortLoss)
		startGated(f)
		open := holdIn(f, step)
		services["m2"].Kill()
		open()
		// In the switch, the guest lives on under the target's keeper, and only its lease can end it.
		wantVerdict(t, f, pb.MoveState_MOVE_STATE_REVERTED)
		checkWhole(t, f, "m1", true)
	})
}

func TestSourceKilledInEachStep(t *testing.T) {
	eachStep(t, func(t *testing.T, f *harness.Fleet, step string) {
		services := f.Apart(shortLoss)
		startGated(f)
		open := holdIn(f, step)
		services["m1"].Kill()
		open()
		if step == "switch" {
			wantVerdict(t, f, pb.MoveState_MOVE_STATE_DONE)
			checkWhole(t, f, "m2", true)
			return
		}
		contains(t, wantVerdict(t, f, pb.MoveState_MOVE_STATE_REVERTED).GetOutcome(), "the source was lost")
		checkWhole(t, f, "m2", false)
		contains(t, f.Run("why", "counter"), "resumes from the snapshot")

		// Its directory may hold newer state than the snapshot, so a member that returns keeps it.
		f.Agent("m1")
		f.Await("m1 to set its directory aside", func() bool {
			record, _ := os.ReadFile(f.Home + "/members/m1/directories/" + f.Moves()[0].GetLegs()[0].GetSource().GetName() +
				"/directory.json")
			return strings.Contains(string(record), "orphaned_at")
		})
	})
}

func TestAgentsRestartedInEachStep(t *testing.T) {
	for _, member := range []string{"m1", "m2"} {
		t.Run(member, func(t *testing.T) {
			eachStep(t, func(t *testing.T, f *harness.Fleet, step string) {
				services := f.Apart("replace=1m")
				startGated(f)
				open := holdIn(f, step)
				services[member].Kill()
				open()
				f.Agent(member)
				wantVerdict(t, f, pb.MoveState_MOVE_STATE_DONE)
				checkWhole(t, f, "m2", true)
				if starts := f.Witnessed("started"); len(starts) != 2 {
					t.Errorf("want one start on each member, got %+v", starts)
				}
			})
		})
	}
}

func TestProofOutlastsTheAgentAndTheGuest(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	services := f.Apart("replace=1m")
	startGated(f)
	open := holdIn(f, "switch")
	record := f.Work(f.AwaitPlacement("counter", "to be on m2", func(p *pb.PlacementView) bool {
		return p.GetMember() == "m2"
	})) + "/../directory.json"
	services["a"].Kill()
	services["b"].Kill()
	open()
	f.Await("the guest to prove ok with no leader to hear of it",
		func() bool { return strings.Contains(read(record), "whole") })
	services["m2"].Kill()
	f.Must(syscall.Kill(f.Keepers("m2")[0], syscall.SIGKILL))
	f.Serve("serve", "leader")
	f.Agent("m2")
	wantVerdict(t, f, pb.MoveState_MOVE_STATE_DONE)
	checkWhole(t, f, "m2", true)
}

func TestDeposedLeaderWritesNothing(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	services := f.Apart("replace=1m")
	f.Apply("{kind: program, name: counter, command: [$GUEST], snapshot_every: 0}")
	f.AwaitRunning("counter", "")
	before := f.Status()
	frozen := services[before.GetLeader()]
	frozen.Signal(syscall.SIGSTOP)
	// The frozen leader is sent these too, and finds them waiting when it wakes.
	f.Run("cordon", "m1")
	f.Run("settings", "set", "hold=11s")
	after := f.Status()
	if after.GetLeader() == before.GetLeader() || after.GetEpoch() <= before.GetEpoch() {
		t.Fatalf("there was no takeover: %v, then %v", before, after)
	}

	js, err := jetstream.New(f.Bus())
	f.Must(err)
	written := func(name string) uint64 {
		stream, err := js.Stream(t.Context(), name)
		f.Must(err)
		return stream.CachedInfo().State.LastSeq
	}
	f.Await("every event to be published", func() bool { return written(bus.EventsStream) == after.GetEvents() })
	keys := written(bus.FleetStream)
	frozen.Signal(syscall.SIGCONT)
	f.Await("the old leader to stand by",
		func() bool { return strings.Contains(frozen.Output(), "another leader has taken over") })
	if written(bus.FleetStream) != keys || written(bus.EventsStream) != after.GetEvents() ||
		f.Status().GetEpoch() != after.GetEpoch() {
		t.Errorf("something was written: %v, then %v", after, f.Status())
	}

	services[after.GetLeader()].Kill()
	if now := f.Status(); now.GetLeader() != before.GetLeader() {
		t.Errorf("the woken leader did not take over again: %v", now)
	}
	if starts := f.Witnessed("started"); len(starts) != 1 {
		t.Errorf("the guest was disturbed: %+v", starts)
	}
}

func TestRemovedKeysStayRemovedAfterTheBusCrashes(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Up(0, harness.Calm...)
	js, err := jetstream.New(f.Bus())
	f.Must(err)
	f.Apply("{kind: program, name: kept, command: [x]}\n---\n{kind: program, name: many, replicas: 1000, command: [y]}")
	f.Await("every replica", func() bool { return f.Status().GetPlacements() == 1001 })
	f.Run("delete", "many")
	f.Await("the markers of removed keys to go", func() bool {
		stream, err := js.Stream(t.Context(), bus.FleetStream)
		return err == nil && stream.CachedInfo().State.Msgs < 500
	})
	up.Kill()
	f.Up(0)
	if status := f.Status(); status.GetPrograms() != 1 || status.GetPlacements() != 1 || !status.GetPaused() {
		t.Errorf("the fleet is now %v", status)
	}
}

func TestBusRestartDisturbsNothing(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	services := f.Apart()
	f.Apply(`{kind: program, name: counter, migrate: fresh, command: [sh, -c, "while test ! -e $DIR/speak; do sleep 0.05; done; echo meanwhile; touch $DIR/spoken; exec sleep 600"]}`)
	before := f.AwaitRunning("counter", "")
	services["bus"].Kill()
	f.Await("the agent to notice", func() bool {
		return strings.Contains(services[before.GetMember()].Output(), "lost the bus")
	})
	f.Write("speak", "")
	f.Await("the guest to speak", func() bool { _, err := os.Stat(f.Path("spoken")); return err == nil })
	f.Serve("serve", "bus")
	f.Await("its output to arrive", func() bool {
		stdout, _, _ := f.Try("logs", "counter")
		return stdout == "meanwhile\n"
	})
	if after := f.AwaitRunning("counter", before.GetMember()); after.GetAttempt() != before.GetAttempt() {
		t.Errorf("it was restarted: %v", after)
	}
	if events := f.Run("events"); strings.Contains(events, "member.down") {
		t.Errorf("a member was marked down:\n%s", events)
	}
}
