package control

import (
	"fmt"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestEachModeOnALostMember(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.cordon("m2", pb.Cordon_CORDON_SET)
	w.start("name: fresh, migrate: fresh", "name: never, migrate: never", "name: only, migrate: fresh, exclusive: true",
		"name: pinned, pin: m1", "name: state")
	w.cordon("m2", pb.Cordon_CORDON_LIFT)
	w.members["m1"].silent = true
	w.pass(3*second - pace)
	w.want("fresh@m1:running#1 never@m1:running#1 only@m1:running#1 pinned@m1:running#1 state@m1:running#1")
	w.pass(2 * pace)
	w.want("fresh@m2:running#2 never@m1:lost#1 only@m1:lost#1 pinned@m1:lost#1 state@m1:lost#1")
	w.has(w.why("state"), "in 1m57s it is placed anew, and there is no snapshot")
	// The lease is a minute, and the grace 30 s.
	w.pass(88 * second)
	w.want("fresh@m2:running#2 never@m1:lost#1 only@m1:lost#1 pinned@m1:lost#1 state@m1:lost#1")
	w.pass(3 * second)
	w.want("fresh@m2:running#2 never@m1:lost#1 only@m2:running#2 pinned@m1:lost#1 state@m1:lost#1")
	w.pass(27 * second)
	w.want("fresh@m2:running#2 never@m1:lost#1 only@m2:running#2 pinned@m1:lost#1 state@m2:running#2")

	// What was replaced is left out of its assignment but not released, so the member keeps it for a day.
	w.members["m1"].silent = false
	w.pass(second)
	w.same(fmt.Sprint(len(w.members["m1"].assignment.GetOrders()), w.members["m1"].assignment.GetReleased()), "2 []")
}

func TestWithNowhereToGoLostWorkKeepsItsDirectory(t *testing.T) {
	w := newWorld(t, "m1")
	w.start("name: p")
	w.members["m1"].silent = true
	w.pass(10 * minute)
	w.members["m1"].silent = false
	w.pass(second)
	w.want("p@m1:running#1")
}

func TestLoweringLostAfterDoesNotShortenALeaseThatIsOut(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p, exclusive: true, stop: {grace: 1s}")
	w.members["m1"].silent = true
	w.do(&pb.SetRequest{Values: map[string]string{"lost_after": "5s"}})
	w.takeOver()
	w.pass(62 * second)
	w.want("p@m1:lost#1")
	w.pass(3 * second)
	w.want("p@m2:running#2")
}

func TestReplacementWaitsForTheGraceOfTheGuestThatIsRunning(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p, exclusive: true, stop: {grace: 10m}")
	w.members["m1"].silent = true
	w.apply("name: p, stop: {grace: 1s}")
	w.pass(11 * minute)
	w.want("p@m1:lost#2")
	w.pass(10 * second)
	w.want("p@m2:running#3")
}

func TestLongDeadMembersAreNoBlackout(t *testing.T) {
	w := newWorld(t, "m1", "m2", "old1", "old2", "old3")
	w.start("name: p, migrate: fresh")
	for _, name := range []string{"old1", "old2", "old3"} {
		w.members[name].silent = true
	}
	w.pass(10 * second)
	w.takeOver()
	w.pass(second)
	w.members["m1"].silent = true
	w.pass(4 * second)
	w.want("p@m2:running#2")
}

func TestResumesFromTheLatestSnapshotOfTheCurrentAttempt(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	for _, snapshot := range []*pb.Snapshot{
		{Manifest: "a", Attempt: 1}, {Manifest: "b", Attempt: 1}, {Manifest: "c", Attempt: 1}, {Manifest: "stale"},
	} {
		w.members["m1"].meddle = func(_ *pb.Order, r *pb.Report) { r.Snapshot = snapshot }
		w.pass(second)
	}
	granted := func(member string) bool {
		return w.state.Grants.Granted(&pb.GrantRequest{
			Caller: member, Access: pb.Access_ACCESS_FILES, Keyspace: "k", Manifest: "c",
		})
	}
	w.same(fmt.Sprint(w.state.Views.Roots("").GetManifests(), granted("m1"), granted("m2")), "[k.b k.c] true false")

	// The latest turns out to be unreadable, so the one before is used.
	var tried []string
	w.members["m2"].meddle = func(o *pb.Order, r *pb.Report) {
		if from := o.GetDirectory().GetFromManifest(); from != "" && (len(tried) == 0 || tried[len(tried)-1] != from) {
			tried = append(tried, from)
		}
		if o.GetDirectory().GetFromManifest() == "c" {
			crash(o, r)
			r.Lost, r.Whole = true, false
		}
	}
	w.members["m1"].silent = true
	w.pass(2*minute + 3*second)
	w.same(fmt.Sprint(tried), "[c b]")
	w.want("p@m2:running#3")
}

func TestSilenceThatTheLeaderDidNotWitnessCountsForNothing(t *testing.T) {
	for name, interrupt := range map[string]func(*world){
		"takeover": func(w *world) { w.now.Elapsed += time.Hour; w.takeOver() },
		"stall":    func(w *world) { w.now.Elapsed += time.Hour; w.step(Regrace{}) },
		"clock":    func(w *world) { w.now.Wall = w.now.Wall.Add(24 * time.Hour) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "m1", "m2")
			w.start("name: p, migrate: fresh")
			w.members["m1"].silent = true
			interrupt(w)
			w.pass(2 * second)
			w.want("p@m1:running#1")
			w.pass(2 * second)
			w.want("p@m2:running#2")
		})
	}
}

func TestNothingIsReplacedHastilyWhenMostFallSilent(t *testing.T) {
	w := newWorld(t, "m1", "m2", "m3")
	w.start("name: p, migrate: fresh")
	w.members["m1"].silent = true
	w.pass(second)
	w.members["m2"].silent = true
	w.pass(minute)
	w.want("p@m1:lost#1")
	w.pass(minute)
	w.want("p@m3:running#2")
}

func TestDownMemberLosesItsBusyFlag(t *testing.T) {
	w := newWorld(t, "m1")
	w.members["m1"].owner = 1
	w.pass(8 * second)
	w.start("name: p")
	w.has(w.why("p"), "m1 is busy with its owner's work")
	w.members["m1"].silent = true
	w.pass(4 * second)
	w.same(fmt.Sprint(w.state.Views.Members(nil).GetMembers()[0].GetBusy()), "false")
}

func TestAStepOfTheWallClockDeclaresNothingDead(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: a, migrate: fresh, prefer: [member=m1]")
	for _, step := range []time.Duration{24 * time.Hour, -48 * time.Hour} {
		w.now.Wall = w.now.Wall.Add(step)
		w.step()
		w.pass(second)
		w.wantStory("")
	}
	w.members["m1"].silent = true
	w.pass(4 * second)
	w.want("a@m2:running#2")
}

func TestABeatThatRepeatsKeepsAMemberUpOnlyWithTheLeaderThatReadIt(t *testing.T) {
	w := newWorld(t, "m1")
	w.start("name: a")
	m := w.members["m1"]
	full := m.beats
	repeat := func() error {
		m.beats++
		return w.step(Beat{"m1", &pb.Beat{Run: "r", Number: m.beats, Repeats: full}, w.now.Elapsed})[0].Err
	}
	m.silent = true
	for range 10 {
		if w.pass(time.Second); repeat() != nil {
			t.Fatal("a repeat was refused")
		}
	}
	w.wantStory("")
	w.want("a@m1:running#1")
	w.takeOver()
	if err := repeat(); fleet.CodeOf(err) != fleet.Conflict {
		t.Fatalf("a new leader answered a repeat with %v", err)
	}
}
