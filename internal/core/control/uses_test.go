package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// twoCoreLab has one member, whose guests are starved: they want what is given here, and get nothing.
func twoCoreLab(t *testing.T, wants map[string]float64) *lab {
	l := newLab(t, "m1")
	l.members["m1"].cores, l.members["m1"].wants = 2, wants
	l.pass(time.Second)
	return l
}

func (l *lab) wantBooked(millis uint32) {
	l.t.Helper()
	l.same(fmt.Sprint(l.m1().GetBooked().GetCpuMillis()), fmt.Sprint(millis))
}

func TestABusySweepTakesACoreEach(t *testing.T) {
	l := twoCoreLab(t, map[string]float64{"t": 1})
	l.do(l.submitting("name: t, array: 0-39"))
	l.wantSubtasks("pending:2-39 running:0-1")
	l.has(l.why("t"), "until it is seen to use less")
	l.pass(3 * time.Second)
	l.takeOver()
	l.end(exit(0), first)
	l.wantSubtasks("pending:3-39 running:1-2 succeed:0")
	l.wantBooked(2000)
	l.has(l.why("t"), "its guests want 2 of its 2 cores", "has been seen to want that")

	// It makes room only once it has been light for a while.
	l.members["m1"].wants["t"] = 0
	l.pass(lighterFor / 2)
	l.wantBooked(2000)
	l.pass(lighterFor)
	l.wantSubtasks("pending:16-39 running:1-15 succeed:0")
}

func TestAnItemThatEndsAtOnceDoesNotLetABusySweepLoose(t *testing.T) {
	l := twoCoreLab(t, map[string]float64{"t": 1})
	l.do(l.submitting("name: t, array: 0-39"))
	l.end(exit(0), first)
	l.wantSubtasks("pending:3-39 running:1-2 succeed:0")
}

func TestBusyTasksThatComeOneByOneWaitToo(t *testing.T) {
	l := twoCoreLab(t, map[string]float64{"a": 1, "b": 1, "c": 1, "d": 1, "e": 1})
	for _, name := range strings.Fields("a b c d e") {
		l.do(l.submitting("name: " + name + ", env: {RATE: " + name + "}"))
	}
	l.pass(3 * time.Second)
	l.wantRunning("a b c")
}

func TestSleepersAndBriefWorkStayCheap(t *testing.T) {
	l := twoCoreLab(t, map[string]float64{"t": 0.01})
	l.submit("name: t, array: 0-39")
	l.wantSubtasks("pending:15-39 running:0-14")
	l.wantBooked(1500)

	l = twoCoreLab(t, nil)
	l.do(l.submitting("name: t, array: 0-39"))
	l.end(exit(0), func(r *fakeRun) bool { return r.order.GetIndex() < 5 })
	l.wantSubtasks("pending:20-39 running:5-19 succeed:0-4")
}

func TestNamedCoresAreBookedAsNamed(t *testing.T) {
	l := twoCoreLab(t, map[string]float64{"t": 1})
	l.submit("name: t, array: 0-39, needs: {cpu: 0.1}")
	l.wantSubtasks("pending:15-39 running:0-14")
	l.wantBooked(1500)
}

func TestANewcomerStartsBesideABusySweepAndIsNotStoppedForIt(t *testing.T) {
	l := twoCoreLab(t, map[string]float64{"t": 1, "new": 1})
	l.submit("name: t, array: 0-39")
	l.submit("name: new, priority: 600, env: {A: b}")
	l.wantRunning("new t t")
	l.end(exit(0), func(r *fakeRun) bool { return r.order.GetName() == "t" && first(r) })
	l.wantRunning("new t t")
	l.same(fmt.Sprint(l.state.Doc.Placements.Get("k.new.0").GetAttempt()), "1")
}

func TestMeasuredUseKeepsNoGuestFromFleeing(t *testing.T) {
	l := newLab(t, "m1", "m2")
	for _, m := range l.members {
		m.cores, m.wants = 1, map[string]float64{"t": 1}
	}
	l.pass(time.Second)
	l.submit("name: t, array: 0-1")
	l.cordon("m1", pb.Cordon_CORDON_DRAIN)
	l.pass(3 * time.Second)
	l.same(l.where("t"), "m2 m2 ")
}

func TestWorkThatDoesNotSaveLeavesOnceWaitingHasCostMore(t *testing.T) {
	for name, c := range map[string]struct {
		wants         float64
		sinceFile     time.Duration
		stays, leaves time.Duration
	}{
		"all of its ten minutes are at risk": {wants: 1, stays: 9 * time.Minute, leaves: 2 * time.Minute},
		"it finished a file a minute before": {
			wants: 1, sinceFile: time.Minute, stays: 50 * time.Second, leaves: 40 * time.Second,
		},
		"a sleeper loses nothing by waiting": {stays: 15 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, "m1", "m2")
			m1, running := l.members["m1"], l.members["m1"].meddle
			m1.wants, m1.uses = map[string]float64{"t": c.wants}, map[string]float64{"t": c.wants}
			l.submit("name: t")
			l.pass(10 * time.Minute)
			wroteAt := l.now.Elapsed - c.sinceFile
			m1.meddle = func(o *pb.Order, r *pb.Report) {
				if running(o, r); c.sinceFile > 0 {
					r.AtRisk = durationpb.New(l.now.Elapsed - wroteAt)
				}
			}
			m1.owner, m1.uses["t"] = 1, 0
			l.pass(c.stays)
			l.same(l.where("t"), "m1 ")
			if c.leaves == 0 {
				return
			}
			l.has(l.why("t"), "owner has held it up for", "at this rate it leaves in")
			l.pass(c.leaves)
			l.same(l.where("t"), "m2 ")
		})
	}
}
