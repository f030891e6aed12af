package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	second = time.Second
	minute = time.Minute
)

func TestReplicasSpreadAndScale(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p, replicas: 3")
	w.want("p@m1:running#1 p@m2:running#1 p@m1:running#1")
	w.start("name: p, replicas: 1, prefer: member=m2")
	w.want("p@m1:running#1")
	w.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"p"}})
	w.pass(second)
	w.wantStory("program.deleting placement.removed program.deleted")
	for key := range w.stored {
		if kind, _, _ := strings.Cut(key, "."); kind != "head" && kind != "member" {
			t.Errorf("%s is left", key)
		}
	}
}

func TestBetterPriorityIsPlacedFirst(t *testing.T) {
	w := newWorld(t, "m1")
	w.start("name: a, needs: {cpu: 40}", "name: b, needs: {cpu: 40}, priority: 1")
	w.want("a@:pending#0 b@m1:running#1")
	w.has(w.why("a"), "m1 is short of cpu: 8 of its cores unbooked, 40 needed", "lower needs.cpu")
	w.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"b"}})
	w.pass(second)
	w.want("a@m1:running#1")
}

func TestEverywhereFollowsTheMembers(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p, replicas: everywhere, avoid: member=m2")
	w.members["m3"] = &member{}
	w.pass(second)
	w.want("p@m1:running#1 p@m3:running#1")
	w.has(w.why("p"), "it is not on m2, which is member=m2")
	w.members["m3"].silent = true
	w.cordon("m1", pb.Cordon_CORDON_DRAIN)
	w.pass(5 * minute)
	w.want("p@m1:stopped#1 p@m3:lost#1")
}

func TestUnitIsPlacedWholeOrWaits(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: filler, pin: m1, needs: {cpu: 30}")
	w.start("name: z, prefer: member=m1, needs: {cpu: 10}", "name: a, colocate_with: z, replicas: 2, needs: {cpu: 10}")
	w.want("a@m2:running#1 a@:pending#0 filler@m1:running#1 z@m2:running#1")
	w.has(w.why("a/1"), "z has no replica 1")
	w.has(fmt.Sprint(w.try(&pb.DeleteRequest{Keyspace: "k", Names: []string{"z"}}).Err), "sublet delete z a")
	w.has(fmt.Sprint(w.try(w.applying("name: z, colocate_with: a")).Err), "leads back to z")
	w.has(fmt.Sprint(w.try(w.applying("name: z, feeds: a", "name: a, feeds: z")).Err), "feeds: leads back")
}

func TestProgramThatGainsAnAnchorJoinsIt(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: a", "name: b")
	w.want("a@m1:running#1 b@m2:running#1")
	w.apply("name: b, colocate_with: a")
	w.pass(2 * second)
	w.want("a@m1:running#1 b@m1:running#2")
}

func TestRestartBacksOff(t *testing.T) {
	w := newWorld(t, "m1")
	w.members["m1"].meddle = crash
	w.apply("name: p")
	w.pass(4 * minute)
	var waits []string
	for _, e := range w.events {
		if e.GetKind() == "placement.ended" {
			waits = append(waits, e.GetText()[strings.LastIndexByte(e.GetText(), ' ')+1:])
		}
	}
	w.same(strings.Join(waits, " "), "1s 2s 4s 8s 16s 32s 1m 1m 1m")
	w.has(w.why("p"), "exited with code 1 (9 failures in a row)")

	// A long run starts the back-off afresh, and an interruption is no failure at all.
	w.members["m1"].meddle = func(o *pb.Order, r *pb.Report) { crash(o, r); r.RanFor = durationpb.New(minute) }
	w.pass(minute)
	w.has(w.lastEvent("placement.ended").GetText(), "restarts in 1s")
	w.members["m1"].meddle = func(o *pb.Order, r *pb.Report) { crash(o, r); r.Interrupted = true }
	w.pass(3 * second)
	w.has(w.events[len(w.events)-1].GetText(), "restarts in 0s")
}

func TestRollOutGoesOneAtATimeAndStopsAtAFailure(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p, replicas: 3")
	w.apply("name: p, replicas: 3, env: {V: 2}")
	w.want("p@m1:starting#2 p@m2:running#1 p@m1:running#1")
	w.pass(pace)
	w.want("p@m1:running#2 p@m2:starting#2 p@m1:running#1")
	w.pass(second)
	w.want("p@m1:running#2 p@m2:running#2 p@m1:running#2")

	w.members["m1"].meddle = func(o *pb.Order, r *pb.Report) {
		if w.state.Doc.Specs.Get(o.GetSpec()).GetEnv()["V"] == "bad" {
			crash(o, r)
		}
	}
	w.apply("name: p, replicas: 3, env: {V: bad}")
	w.pass(10 * second)
	w.takeOver()
	w.pass(second)
	w.want("p@m1:restarting#6 p@m2:running#2 p@m1:running#2")
	w.has(w.why("p"), "the roll-out waits for p/0")
	w.start("name: p, replicas: 3, env: {V: 2}")
	w.want("p@m1:running#7 p@m2:running#2 p@m1:running#2")
}

func TestGrownProgramIsUpdatedByMoving(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p, prefer: member=m1", "name: q, pin: m1, needs: {cpu: 30}")
	w.apply("name: p, prefer: member=m1, needs: {cpu: 30}")
	w.pass(2 * second)
	w.want("p@m2:running#2 q@m1:running#1")
	w.same(fmt.Sprint(w.state.Doc.Ledger.Booked("m2").CPUMillis), "30000")
}

func TestMendedSpecReachesAReplicaThatMustMoveForIt(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	for _, m := range w.members {
		m.meddle = func(o *pb.Order, r *pb.Report) {
			if w.state.Doc.Specs.Get(o.GetSpec()).GetEnv()["V"] == "bad" {
				crash(o, r)
			}
		}
	}
	w.start("name: p, migrate: never, env: {V: bad}")
	w.start("name: p, require: member=m2")
	w.want("p@m2:running#2")
	// The other way round, the move is reverted and the spec that works runs on.
	w.apply("name: p, require: member=m1, env: {V: bad}")
	w.pass(10 * second)
	w.want("p@m2:running#4")
}

func TestRetriedWriteTakesEffectOnce(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	req := &pb.MoveRequest{Key: "once", Keyspace: "k", Name: "p", Member: "m2"}
	first := w.do(req)
	w.pass(2 * second)
	w.move("p", "m1")
	w.pass(2 * second)
	w.takeOver()
	if again := w.do(req); !proto.Equal(first, again) {
		t.Errorf("first %v, then %v", first, again)
	}
	w.want("p@m1:running#3")
}

func TestRefusedApplyChangesNothing(t *testing.T) {
	w := newWorld(t, "m1")
	version := w.state.Views.Status().GetVersion()
	dry := w.applying("name: a")
	dry.DryRun = true
	w.has(w.do(dry).String(), "created")
	w.has(fmt.Sprint(w.try(w.applying("name: a", "name: b, feeds: c")).Err), `no program "c"`)
	w.has(fmt.Sprint(w.try(&pb.SetRequest{Values: map[string]string{"hold": "1s", "tick": "1ms"}}).Err), "setting tick")
	w.same(fmt.Sprint(w.state.Views.Status().GetVersion(), w.state.Doc.Settings().Hold), fmt.Sprint(version, 10*second))
}

func TestPinByHandSurvivesAnApply(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: p")
	w.do(&pb.PinRequest{Keyspace: "k", Name: "p", Member: "m1"})
	w.has(w.do(w.applying("name: p")).String(), "unchanged")
	w.has(w.why("p"), "it stays: it is pinned to m1")
}

func TestLargeChangesAreSplitOverCommits(t *testing.T) {
	w := newWorld(t, "m1", "m2", "m3", "m4")
	w.start("name: p, replicas: 1000")
	w.same(fmt.Sprint(w.state.Views.Status().GetPlacementsRunning()), "1000")
	w.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"p"}})
	w.pass(second)
	w.want("")
}

func TestOlderBeatIsIgnored(t *testing.T) {
	w := newWorld(t, "m1")
	w.start("name: p")
	m := w.members["m1"]
	m.meddle = crash
	late := m.beat("m1", w.now.Elapsed)
	m.meddle = nil
	w.step(m.beat("m1", w.now.Elapsed), late)
	w.want("p@m1:running#1")
}
