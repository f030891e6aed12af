package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// reserving has half of m1 taken for ten minutes at most, and a task that waits for all of it.
func reserving(t *testing.T) *lab {
	l := queueLab(t, "m1")
	l.set("plugins", "none")
	l.submit("name: ahead, slots: 2, time: 10m")
	l.submit("name: whole, slots: 4")
	l.has(l.why("whole"), "first in line, and has reserved m1")
	return l
}

func TestBackfillTrustsOnlyATimeLimit(t *testing.T) {
	l := reserving(t)
	l.submit("name: long, slots: 1, time: 11m")
	l.submit("name: once, slots: 1, idempotent: false")
	l.has(l.why("long"), "it fits m1, but could delay a task that is ahead of it")
	l.submit("name: short, slots: 1, time: 9m")
	l.submit("name: open, slots: 1")
	l.wantRunning("ahead open short")

	// Stopping the filler would not be enough yet.
	l.finish("ahead", 0)
	l.wantRunning("open short")
	kept := l.state.Doc.Placements.Get("k.open.0").GetDirectory().GetName()
	l.takeOver()
	l.finish("short", 0)
	l.pass(time.Second)
	l.wantRunning("whole")
	l.has(l.why("open"), "filled in ahead of a task that can now start")
	l.finish("whole", 0)
	l.wantRunning("long once open")
	l.same(l.state.Doc.Placements.Get("k.open.0").GetDirectory().GetName(), kept)
}

func TestWithoutBackfillNothingOvertakes(t *testing.T) {
	l := reserving(t)
	l.set("backfill", "false")
	l.submit("name: short, slots: 1, time: 1m")
	l.wantRunning("ahead")
}

func TestAWideTaskStartsDespiteAStreamOfSmallOnes(t *testing.T) {
	for _, keys := range []string{"", ", time: 1m", ", idempotent: false"} {
		for _, wide := range []string{"slots: 4", "slots: 4, members: 2"} {
			l := queueLab(t, "m1", "m2")
			// Each runs for a time of its own, so that no member is ever empty by chance.
			since := map[*fakeRun]time.Duration{}
			l.fate = func(run *fakeRun) *pb.Outcome {
				if since[run] == 0 {
					since[run] = l.now.Elapsed
				}
				if run.order.GetName() == "stream" &&
					l.now.Elapsed-since[run] >= time.Duration(5+run.order.GetIndex()%7)*time.Second {
					return exit(0)
				}
				return nil
			}
			l.submitAs("ann", "name: stream, array: 1-100000, slots: 1"+keys)
			l.pass(10 * time.Second)
			l.submitAs("ann", "name: t, "+wide)
			if l.pass(25 * time.Second); l.task("t").GetState() != fleet.Running {
				t.Errorf("%s behind a stream%s: %s", wide, keys, l.why("t"))
			}
		}
	}
}

func TestPreemption(t *testing.T) {
	l := queueLab(t, "m1")
	l.set("preempt_after", "30s")
	l.submit("name: old, slots: 1, priority: 600")
	l.pass(10 * time.Second)
	l.submit("name: once, slots: 1, priority: 600, idempotent: false")
	l.submit("name: saves, slots: 1, priority: 600, migrate: state")
	l.submit("name: young, slots: 1, priority: 600")
	l.submit("name: equal, slots: 1, priority: 600")
	l.submit("name: t, slots: 2, priority: 599")
	l.pass(20 * time.Second)
	// Only old has had its minimum run, and it alone would not be enough.
	l.wantRunning("old once saves young")

	l.set("preempt_after", "1s")
	l.pass(2 * time.Second)
	l.wantRunning("old once t")
	l.has(l.why("young"), "for a task of a better priority")
	kept := l.state.Doc.Placements.Get("k.saves.0").GetDirectory().GetName()
	l.submit("name: whole, slots: 4, priority: 1")
	l.pass(5 * time.Second)
	l.wantRunning("old once t")
	l.do(asking("whole", fleet.Cancel))
	l.do(asking("equal", fleet.Cancel))
	l.finish("t", 0)
	l.wantRunning("old once saves young")
	l.same(l.state.Doc.Placements.Get("k.saves.0").GetDirectory().GetName(), kept)
}

func TestPreemptionTakesTheWorstPriorityAndNoOther(t *testing.T) {
	// The two are on one member, and then on a member each.
	for slots, members := range map[string][]string{"2": {"m1"}, "4": {"m1", "m2"}} {
		l := queueLab(t, members...)
		l.set("preempt_after", "1s")
		l.submit("name: old, priority: 700, slots: " + slots)
		l.pass(10 * time.Second)
		l.submit("name: young, priority: 600, slots: " + slots)
		l.pass(2 * time.Second)
		l.submit("name: t, slots: " + slots)
		l.pass(5 * time.Second)
		l.wantRunning("t young")
		l.same(fmt.Sprint(l.state.Doc.Placements.Get("k.young.0").GetAttempt()), "1")
	}
}

// charged adds up ann's core-seconds in the events so far. The lab's members say that every run took a second, so
// one that ends gets back the most that is refunded for overhead, which is a second too.
func (l *lab) charged() string {
	var sum float64
	for _, e := range l.events {
		for _, c := range e.GetCharges() {
			if c.GetUser() == "ann" {
				sum += c.GetCoreSeconds()
			}
		}
	}
	return fmt.Sprintf("%.0f", sum)
}

func TestChargesCountRunningWorkOnce(t *testing.T) {
	l := queueLab(t, "m1")
	l.submitAs("ann", "name: t, slots: 2")
	l.pass(99 * time.Second)
	if sofar := l.charged(); sofar == "0" {
		t.Errorf("nothing is charged while it runs")
	}
	l.finish("t", 0)
	l.pass(3 * time.Second)
	l.same(l.charged(), "198")
	l.takeOver()
	l.pass(2 * time.Minute)
	l.same(l.charged(), "198")
}

func TestWhatALostMemberLosesIsFree(t *testing.T) {
	l := queueLab(t, "m1", "m2")
	l.submitAs("ann", "name: t, slots: 2, prefer: [member=m1]")
	l.pass(100 * time.Second)
	l.cordon("m2", pb.Cordon_CORDON_SET)
	l.members["m1"].silent = true
	l.pass(130 * time.Second)
	l.cordon("m2", pb.Cordon_CORDON_LIFT)
	l.pass(10 * time.Second)
	l.same(l.where("t"), "m2 ")
	l.finish("t", 0)
	l.pass(3 * time.Second)
	l.same(l.charged(), "18")
}

func TestParkedTimeIsFree(t *testing.T) {
	l := queueLab(t, "m1")
	l.set("owner_for", "1h")
	l.submitAs("ann", "name: t, slots: 1")
	l.pass(29 * time.Second)
	m := l.members["m1"]
	running := m.meddle
	m.meddle = func(order *pb.Order, r *pb.Report) { running(order, r); r.Yield = &pb.Yield{Why: "the owner is back"} }
	l.pass(100 * time.Second)
	m.meddle = running
	l.pass(20 * time.Second)
	l.finish("t", 0)
	l.pass(3 * time.Second)
	l.same(l.charged(), "49")
}

func TestNothingIsStoppedForATaskThatCannotGoThere(t *testing.T) {
	for _, c := range []struct{ keys, down string }{
		{", migrate: never", ""}, {"", "m1"}, {", members: 2, migrate: never", ""}, {", members: 2", "m1"},
	} {
		l := queueLab(t, "m1", "m2", "m3")
		l.set("preempt_after", "1s")
		l.submit("name: t, slots: 4, priority: 1" + c.keys)
		l.ask(fleet.Pause)
		l.submit("name: once, slots: 4, pin: m1, idempotent: false")
		l.submit("name: other, slots: 4, array: 1-2")
		l.members["m1"].silent = c.down == "m1"
		l.pass(5 * time.Second)
		l.do(asking("t", fleet.Resume))
		if l.pass(5 * time.Second); strings.Contains(l.story(), "preempted") {
			t.Errorf("%+v: work is stopped in vain", c)
		}
	}
}

func TestATaskThatWasStoppedReservesLikeAnyOther(t *testing.T) {
	l := queueLab(t, "m1", "m2")
	l.set("plugins", "none")
	l.submit("name: t, slots: 4, avoid: [member=m2]")
	l.ask(fleet.Pause)
	l.submit("name: ahead, slots: 2, time: 10m, pin: m1")
	l.ask(fleet.Resume)
	l.submit("name: long, slots: 2, time: 1h, pin: m1")
	l.has(l.why("t"), "has reserved m1")
	l.finish("ahead", 0)
	l.wantRunning("t")
}

func TestAFillerThatResumesInItsTurnIsLeftToRun(t *testing.T) {
	l := queueLab(t, "m1")
	l.submitAs("ann", "name: ahead, slots: 2, time: 10m")
	l.submitAs("ann", "name: sweep, slots: 4, array: 0-9")
	l.submitAs("bob", "name: open, slots: 1")
	l.wantRunning("ahead open")
	l.finish("ahead", 0)
	l.pass(time.Second)
	l.wantRunning("sweep")
	l.favourBob()
	l.story()
	l.end(exit(0), func(r *fakeRun) bool { return first(r) && r.order.GetName() == "sweep" })
	l.pass(5 * time.Second)
	l.wantStory("subtask.succeed placement.resumed")
	l.wantRunning("open")
}
