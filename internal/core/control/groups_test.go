package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const pair = "name: g, replicas: 2, lockstep: true"

func (w *world) notes() (text string) {
	for _, note := range w.state.Views.Sched(fleet.Rights{Admin: true}).GetNotes() {
		text += note.GetText() + "\n"
	}
	return text
}

func (w *world) reforming(name string) *pb.ReformRequest {
	return &pb.ReformRequest{Keyspace: "k", Name: name}
}

// together checks that all ranks were last started by one commit, and were told of the same master.
func (w *world) together(id string) {
	w.t.Helper()
	var first *pb.Placement
	for _, p := range w.state.Doc.Replicas(id) {
		if first == nil {
			first = p
		}
		if !p.GetStartedAt().AsTime().Equal(first.GetStartedAt().AsTime()) ||
			w.order(p).GetRendezvous().GetMasterAddr() != first.GetMember()+".lab" {
			w.t.Fatalf("%v did not start with %v", p, first)
		}
	}
}

func ownerStays(order *pb.Order, r *pb.Report) {
	if order.GetGoal() == pb.Goal_GOAL_RUN {
		r.Yield = &pb.Yield{Why: "it is drained", Since: durationpb.New(time.Minute)}
	}
}

func TestAGroupStartsWholeOrNotAtAll(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.cordon("m2", pb.Cordon_CORDON_SET)
	w.start(pair)
	w.want("g@:pending#0 g@:pending#0")
	w.has(w.why("g"), "all 2 ranks need a member each", "m2 is cordoned")
	w.cordon("m2", pb.Cordon_CORDON_LIFT)
	w.pass(time.Second)
	w.want("g@m1:running#1 g@m2:running#1")
	w.together("k.g")

	port := w.state.Doc.Groups.Get("k.g").GetMasterPort()
	w.members["m2"].meddle = func(order *pb.Order, r *pb.Report) {
		if order.GetAttempt() == 1 {
			crash(order, r)
		}
	}
	w.pass(3 * time.Second)
	w.want("g@m1:running#2 g@m2:running#2")
	if w.together("k.g"); w.state.Doc.Groups.Get("k.g").GetMasterPort() == port {
		t.Error("it kept its port")
	}

	w.apply(pair + ", env: {A: b}")
	w.pass(2 * time.Second)
	w.want("g@m1:running#3 g@m2:running#3")
	w.apply("name: g, replicas: 1, lockstep: true, env: {A: b}")
	w.pass(2 * time.Second)
	w.want("g@m1:running#4")
	w.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"g"}})
	if w.pass(time.Second); w.state.Doc.Groups.Len() > 0 || w.state.Doc.Programs.Len() > 0 {
		t.Error("something of it is left")
	}
}

func TestALostMemberBringsAProposal(t *testing.T) {
	w := newWorld(t, "m1", "m2", "m3")
	w.start(pair)
	w.members["m1"].silent = true
	w.pass(5 * time.Second)
	w.has(w.notes(), "holding")
	w.pass(5 * time.Minute)
	w.has(w.notes(), "would re-form on m2, m3, since it has lost m1: proposed")
	w.want("g@m1:lost#1 g@m2:running#1")
	w.has(w.why("g"), "`sublet reform g`")
	w.do(w.reforming("g"))
	w.takeOver()
	w.pass(5 * time.Second)
	w.want("g@m3:running#2 g@m2:running#2")
	w.together("k.g")
	w.same(w.do(w.reforming("g")).GetEffects()[0].GetResult(), "unchanged")
}

func TestTheRebalancerOnlyProposes(t *testing.T) {
	for keys, want := range map[string]string{
		"": "g@m1:running#1 g@m2:running#1", ", reform: auto": "g@m1:running#2 g@m3:running#2",
	} {
		w := newWorld(t, "m1", "m2", "m3")
		w.start(pair + keys)
		w.members["m2"].owner = 0.95
		w.pass(30 * time.Second)
		if w.want(want); keys == "" {
			w.has(w.notes(), "would re-form on m1, m3, which score +")
		} else {
			w.same(w.lastMove().GetState().String()+w.lastMove().GetFrom(), "MOVE_STATE_DONEm2")
		}
		w.together("k.g")
	}
}

func TestAnOwnerStopsTheWholeGroup(t *testing.T) {
	w := newWorld(t, "m1", "m2", "m3")
	w.start(pair)
	w.cordon("m3", pb.Cordon_CORDON_SET)
	w.members["m1"].meddle, w.members["m1"].withheld = ownerStays, "is reclaimed"
	w.pass(3 * time.Second)
	w.want("g@m1:stopped#1 g@m2:stopped#1")
	if booked := w.state.Doc.Ledger.Booked("m2"); booked.CPUMillis > 0 {
		t.Errorf("while it waits, it books %+v", booked)
	}

	// A rank that cannot get to its new member holds the other back, and takes nothing with it.
	w.members["m3"].meddle = stall(pb.Goal_GOAL_RECEIVE)
	w.cordon("m3", pb.Cordon_CORDON_LIFT)
	w.pass(30 * time.Second)
	w.takeOver()
	w.pass(70 * time.Second)
	w.want("g@m1:stopped#1 g@m2:stopped#1")
	w.members["m3"].meddle = nil
	w.pass(2 * time.Minute)
	w.want("g@m3:running#2 g@m2:running#2")
	w.together("k.g")
}

func TestTheRanksOfATask(t *testing.T) {
	second := func(r *fakeRun) bool { return r.order.GetIndex() == 1 && r.order.GetAttempt() == 1 }
	for name, c := range map[string]struct {
		keys   string
		happen func(*lab)
		placed string
	}{
		"a failure spends a retry": {", retries: 1",
			func(l *lab) { l.end(exit(3), second) }, "t@m1:running#2 t@m2:running#2"},
		"a drain moves a rank": {"",
			func(l *lab) { l.cordon("m1", pb.Cordon_CORDON_DRAIN) }, "t@m3:running#2 t@m2:running#2"},
		"a pause keeps them both": {"",
			func(l *lab) { l.ask(fleet.Pause); l.ask(fleet.Resume) }, "t@m1:running#2 t@m2:running#2"},
		"a crash for a lost peer is no failure": {"", func(l *lab) {
			l.members["m1"].silent = true
			l.end(exit(1), second)
			l.pass(2 * time.Minute)
		}, "t@m3:running#2 t@m2:running#2"},
		"a reform does not wait for a lost member": {"", func(l *lab) {
			l.members["m1"].silent = true
			l.pass(4 * time.Second)
			l.do(l.reforming("t"))
		}, "t@m3:running#2 t@m2:running#2"},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, "m1", "m2", "m3")
			l.submit("name: t, members: 2" + c.keys)
			l.want("t@m1:running#1 t@m2:running#1")
			c.happen(l)
			l.pass(10 * time.Second)
			l.want(c.placed)
			l.together("k.t")
			l.end(exit(0), all)
			l.wantSubtasks("succeed:0-1")
		})
	}

	l := newLab(t, "m1", "m2")
	l.refused(l.submitting("name: t, members: 3"), "its 3 ranks need a member each, and only 2 would do")
	l.submit("name: t, members: 2")
	l.end(exit(3), second)
	l.pass(time.Second)
	if l.wantSubtasks("failed:1 canceled:0"); !strings.Contains(l.task("t").GetError().GetText(), "code 3") {
		t.Error(l.task("t").GetError())
	}
	l.ask(fleet.Retry)
	l.wantSubtasks("running:0-1")
}

func TestARankThatHasSucceededStartsAgainWithItsGroup(t *testing.T) {
	checkpoint := strings.Repeat("cd", 32)
	second := func(r *fakeRun) bool { return r.order.GetIndex() == 1 && r.order.GetAttempt() == 1 }
	for name, c := range map[string]struct {
		keys   string
		happen func(*lab)
	}{
		"its owner is back": {"", func(l *lab) { l.cordon("m2", pb.Cordon_CORDON_DRAIN) }},
		"it is lost":        {"", func(l *lab) { l.members["m2"].silent = true; l.pass(3 * time.Minute) }},
		"it is paused":      {"", func(l *lab) { l.ask(fleet.Pause); l.ask(fleet.Resume) }},
		"it has a retry":    {", retries: 1", func(l *lab) { l.end(exit(3), second) }},
		"it is retried":     {"", func(l *lab) { l.end(exit(3), second); l.pass(time.Second); l.ask(fleet.Retry) }},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, "m1", "m2", "m3")
			l.submit("name: t, members: 2" + c.keys)
			success := &pb.Outcome{Succeeded: true, Exited: true, Output: someManifest, Resume: checkpoint}
			l.end(success, func(r *fakeRun) bool { return first(r) && r.order.GetAttempt() == 1 })
			l.want("t@m2:running#1")
			c.happen(l)
			l.takeOver()
			l.pass(10 * time.Second)
			l.wantSubtasks("running:0-1")
			l.together("k.t")
			ranks := l.state.Doc.Replicas("k.t")
			l.same(fmt.Sprint(ranks[0].GetAttempt(), ranks[1].GetAttempt()), "2 2")
			l.same(l.order(ranks[1]).GetRendezvous().GetCheckpoint(), checkpoint)
			l.end(success, all)
			l.wantSubtasks("succeed:0-1")
			result := l.state.Doc.Results.Of(l.task("t"), 0)
			l.same(fmt.Sprint(fleet.Word(l.task("t").GetState()), fleet.ManifestsOf(result)), "succeed["+someManifest+"]")
		})
	}
}

func TestRanksThatTakeTurnsToFailUseUpTheirRetries(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.submit("name: t, members: 2, retries: 2")
	l.fate = func(r *fakeRun) *pb.Outcome { return exit((r.order.GetIndex() + r.order.GetAttempt()) % 2) }
	l.pass(5 * time.Minute)
	if !fleet.Ended(l.task("t")) {
		t.Errorf("it still runs: %v", l.state.Doc.Replicas("k.t"))
	}
}

func TestGroupsOnOneMachineAreToldApart(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	for name, owner := range map[string]string{"m1": "host", "m2": fleet.Admin} {
		w.members[name].describe = func(facts *pb.Facts) {
			facts.Machine, facts.Owner, facts.Confinement.Network = name, owner, true
			facts.Addresses = []string{name + "-a", name + "-b"}
		}
	}
	w.pass(time.Second)
	sets := map[uint32]bool{}
	for _, name := range []string{"g", "h"} {
		w.start(strings.Replace(pair, "name: g", "name: "+name, 1))
		w.pass(time.Second)
		for _, p := range w.state.Doc.Replicas("k." + name) {
			peers := w.order(p).GetRendezvous().GetPeers()
			w.same(fmt.Sprint(peers.GetAddresses(), peers.GetOpenAddresses()), "[m1-a m1-b] [m2-a m2-b]")
			sets[peers.GetPortSet()] = true
		}
	}
	w.same(fmt.Sprint(sets), "map[0:true 1:true]")
}
