package sched

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const gib = 1 << 30

// world is members with four cores and 16 GiB each.
type world struct {
	View
	t *testing.T
}

func newWorld(t *testing.T, members ...string) world {
	w := world{View{Doc: fleet.New(&pb.Head{}), Loads: map[string]*Load{}}, t}
	for _, name := range members {
		w.Doc.Members.Put(&pb.Member{Name: name, State: pb.MemberState_MEMBER_STATE_UP, Facts: &pb.Facts{
			Cores: 4, MemoryBytes: 16 * gib, Labels: map[string]string{"arch": "amd64"},
		}})
		w.load(name, &pb.Sample{})
	}
	return w
}

func (w world) load(member string, sample *pb.Sample) {
	sample.MemoryTotalBytes = 16 * gib
	w.Loads[member] = (*Load)(nil).Next(sample, 0)
}

func (w world) edit(member string, change func(*pb.Member)) {
	w.Doc.Members.Edit(w.Doc.Members.Get(member), change)
}

func (w world) busy(member string, busy bool) { w.edit(member, func(m *pb.Member) { m.Busy = busy }) }

func (w world) set(values map[string]string) {
	if err := w.Doc.Set(values); err != nil {
		w.t.Fatal(err)
	}
}

// put adds a program with a running replica on each of these members, and returns the first one's unit.
func (w world) put(program *pb.Program, spec *pb.Spec, members ...string) fleet.Unit {
	program.Keyspace, spec.Command = "k", []string{"x"}
	def, err := definition.Complete(&pb.Definition{Program: program, Spec: spec})
	if err != nil {
		w.t.Fatal(err)
	}
	w.Doc.Specs.Put(def.GetSpec())
	w.Doc.Programs.Put(def.GetProgram())
	for i, member := range members {
		w.Doc.Placements.Put(&pb.Placement{
			Keyspace: "k", Program: program.GetName(), Index: uint32(i), Member: member, Spec: def.GetSpec().GetId(),
			State: pb.PlacementState_PLACEMENT_STATE_RUNNING,
		})
	}
	return w.Doc.UnitOf(w.Doc.Replicas("k." + program.GetName())[0])
}

func (w world) run(name string, members ...string) fleet.Unit {
	return w.put(&pb.Program{Name: name}, &pb.Spec{}, members...)
}

// firstMove ticks once a second from one time to another, and describes the first move proposed.
func (w world) firstMove(r *Rebalancer, from, to int) string {
	for second := from; second <= to; second++ {
		if option, ok := r.Tick(w.View, time.Duration(second)*time.Second); ok {
			return fmt.Sprintf("%s %s>%s at %d", option.Unit.Head().GetProgram(), option.From.Member, option.To.Member, second)
		}
	}
	return "none"
}

func (w world) want(got, want string) {
	w.t.Helper()
	if !strings.Contains(got, want) {
		w.t.Errorf("got %q, want %q", got, want)
	}
}

func notes(r *Rebalancer) string { return fmt.Sprint(r.Notes) }

func TestScoreOfTheWorkedExample(t *testing.T) {
	weights := fleet.DefaultSettings().Weights
	// The other terms add to 0.65 on both members.
	there := Conditions{Share: 0.45, CPUUse: 0.5, MemoryFree: 0.5}
	here := there
	here.Share, here.Here = 0.28, true
	busy := here
	busy.Busy = true
	for want, c := range map[float64]Conditions{
		1.10: there, 1.03: here, 0.43: busy, minScore: {CPUUse: 2, Fill: 1, Busy: true, Share: math.NaN()},
	} {
		if got := c.Terms(weights).Score(); got != want {
			t.Errorf("%+v scores %v, want %v", c, got, want)
		}
	}
}

func TestEachTerm(t *testing.T) {
	got := Conditions{
		Share: 0.9, CPUUse: 0.5, CPUPressure: 0.125, MemoryFree: 0.8, MemoryPressure: 0.05, Fill: 0.25, Pack: true,
		RTT: 500 * time.Microsecond, Prefers: 2,
	}.Terms(fleet.DefaultSettings().Weights).Map()
	if want := "map[layers:0 load:0.15 mem:0.12 owner:0 perf:0.9 prefer:0.5 rtt:0.225 " +
		"spread:0.05 sticky:0]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestFilterGivesTheFirstReason(t *testing.T) {
	w := newWorld(t, "m1")
	unit := w.put(&pb.Program{Name: "p", Require: []string{"arch=arm64"}, Avoid: []string{"room=hot"}},
		&pb.Spec{Needs: &pb.Needs{MemoryBytes: 8 * gib, DiskBytes: gib}}, "")
	w.put(&pb.Program{Name: "other"}, &pb.Spec{Needs: &pb.Needs{MemoryBytes: 6 * gib}}, "m1")
	w.Doc.Members.Put(&pb.Member{Name: "m1", Cordoned: true, Busy: true, Facts: &pb.Facts{
		Cores: 4, Fault: "no keeper", Labels: map[string]string{"room": "hot"},
	}})
	w.load("m1", &pb.Sample{MemoryOwnerBytes: 10 * gib})
	for _, step := range []struct {
		want string
		mend func(*pb.Member)
	}{
		{"is down", func(m *pb.Member) { m.State = pb.MemberState_MEMBER_STATE_UP }},
		{"is cordoned", func(m *pb.Member) { m.Cordoned = false }},
		{"cannot run guests: no keeper", func(m *pb.Member) { m.Facts.Fault = "" }},
		{"is not arch=arm64", func(m *pb.Member) { m.Facts.Labels["arch"] = "arm64" }},
		{"is room=hot, which p avoids", func(m *pb.Member) { delete(m.Facts.Labels, "room") }},
		{"has not reported its memory", func(m *pb.Member) { m.Facts.MemoryBytes = 4 * gib }},
		{"has only 4GiB in all", func(m *pb.Member) { m.Facts.MemoryBytes = 16 * gib }},
		{"short of memory: 6GiB unbooked, 8GiB needed", func(*pb.Member) { w.set(map[string]string{"reserve": "0"}) }},
		{"0B free beside its owner's use", func(*pb.Member) { w.load("m1", &pb.Sample{}) }},
		{"short of disk", func(*pb.Member) { w.load("m1", &pb.Sample{DiskRoomBytes: gib}) }},
		{"is busy", func(m *pb.Member) { m.Busy = false }},
	} {
		w.want(fmt.Sprint(w.Fits(w.Demand(unit), w.Doc.Members.Get("m1"))), step.want)
		w.edit("m1", step.mend)
	}
	if refusal := w.Fits(w.Demand(unit), w.Doc.Members.Get("m1")); refusal != nil {
		t.Errorf("it still does not fit: %v", refusal)
	}
}

func TestReserveYieldsToWorkThatIsAlone(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.run("small", "m1")
	ranking := w.Rank(w.Demand(w.put(&pb.Program{Name: "whole"}, &pb.Spec{Needs: &pb.Needs{CpuMillis: 4000}}, "")))
	w.want(ranking.WhyBest(), "the only member that fit (m1 is short of cpu: 2.9 of its cores unbooked, 4 needed)")
}

func TestRanking(t *testing.T) {
	order := func(w world, unit fleet.Unit) (names string) {
		for _, c := range w.Rank(w.Demand(unit)) {
			names += c.Member
		}
		return names
	}
	w := newWorld(t, "c", "a", "b")
	w.want(order(w, w.run("tie", "")), "abc")
	w.want(order(w, w.put(&pb.Program{Name: "picky", Prefer: []string{"member=c"}}, &pb.Spec{}, "")), "cab")
	w.want(order(w, w.put(&pb.Program{Name: "pair", Prefer: []string{"member=a"}}, &pb.Spec{}, "", "a")), "bca")
	w.want(order(w, w.put(&pb.Program{Name: "packer", Pack: true}, &pb.Spec{}, "")), "abc")
	w.load("b", &pb.Sample{CpuGuests: 1})
	w.want(order(w, w.run("spreader", "")), "cab")
}

func TestWithoutPSIOnlyAFullCPUHalvesTheShare(t *testing.T) {
	w := newWorld(t, "m1")
	unit := w.run("p", "m1")
	for owner, want := range map[float64]float64{0.97: 1, 0.98: 0.5} {
		w.load("m1", &pb.Sample{CpuOwner: owner})
		if got := w.Rank(w.Demand(unit))[0].Terms.Perf; got != want {
			t.Errorf("at %v the share is %v", owner, got)
		}
	}
}

func TestGuestsPushNothingOff(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	for _, name := range []string{"a", "b", "c", "d"} {
		w.run(name, "m1")
	}
	w.load("m1", &pb.Sample{CpuGuests: 1, CpuPressure: new(1.0), OwnerPressure: new(0.0), MemoryGuestsBytes: 10 * gib})
	w.want(w.firstMove(NewRebalancer(), 0, 100), "none")
}

func TestHold(t *testing.T) {
	w, r := newWorld(t, "m1", "m2", "m3"), NewRebalancer()
	unit := w.run("p", "m1")
	w.want(w.firstMove(r, 0, 20), "none")
	w.busy("m1", true)
	w.want(w.firstMove(r, 21, 25)+notes(r), "holding, 4s of 10s")
	// A lower gain resets it.
	w.busy("m1", false)
	w.firstMove(r, 26, 26)
	w.busy("m1", true)
	w.want(w.firstMove(r, 27, 30), "none")
	// A changed target does not.
	w.edit("m2", func(m *pb.Member) { m.Cordoned = true })
	w.want(w.firstMove(r, 31, 50), "p m1>m3 at 37")
	// A changed source does.
	w.busy("m2", true)
	w.Doc.Placements.Edit(unit.Head(), func(p *pb.Placement) { p.Member = "m2" })
	w.want(w.firstMove(r, 38, 60), "p m2>m3 at 48")
}

func TestGainMustExceedImprove(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.run("p", "m1")
	w.busy("m1", true)
	w.set(map[string]string{
		"weight.load": "0", "weight.mem": "0", "weight.spread": "0", "weight.sticky": "0", "weight.owner": "0.5",
		"improve": "1",
	})
	w.want(w.firstMove(NewRebalancer(), 0, 30), "none")
	w.set(map[string]string{"improve": "0.99"})
	w.want(w.firstMove(NewRebalancer(), 0, 30), "p m1>m2 at 10")
}

func TestLargestGainWinsThenName(t *testing.T) {
	w, r := newWorld(t, "m1", "m2"), NewRebalancer()
	w.run("b", "m1")
	w.run("a", "m1")
	w.busy("m1", true)
	w.want(w.firstMove(r, 0, 10), "a m1>m2")
	w.put(&pb.Program{Name: "z", Prefer: []string{"member=m2"}}, &pb.Spec{}, "m1")
	w.want(w.firstMove(NewRebalancer(), 0, 10), "z m1>m2")
	w.want(notes(r), "ready, behind a")
}

func TestWorstReplicaGoesToAMemberWithoutOne(t *testing.T) {
	w := newWorld(t, "m1", "m2", "m3")
	w.run("p", "m1", "m2", "m3")
	w.busy("m1", true)
	w.busy("m2", true)
	w.want(w.firstMove(NewRebalancer(), 0, 30), "none")
	w.Doc.Placements.Delete("k.p.2")
	w.want(w.firstMove(NewRebalancer(), 0, 30), "p m2>m3")
}

func TestDwellBudgetAndOneAtATime(t *testing.T) {
	w, r := newWorld(t, "m1", "m2"), NewRebalancer()
	w.run("p", "m1")
	w.busy("m1", true)
	r.Began(&pb.Move{Keyspace: "k", Programs: []string{"p"}}, 0)
	w.want(w.firstMove(r, 0, 30)+notes(r), "dwelling, 30s of 1m")
	for _, second := range []int{31, 32, 33} {
		r.Began(&pb.Move{}, time.Duration(second)*time.Second)
	}
	w.want(w.firstMove(r, 34, 90)+notes(r), "waiting for the budget: 3 moves began in the last minute")
	w.Doc.Moves.Put(&pb.Move{Id: "mv9"})
	w.want(w.firstMove(r, 91, 91)+notes(r), "waiting for move mv9")
	w.Doc.Moves.Delete("mv9")
	w.want(w.firstMove(r, 92, 92), "p m1>m2 at 92")
	w.set(map[string]string{"paused": "true"})
	w.want(w.firstMove(r, 93, 200), "none")
}

func TestWhatTheRebalancerLeavesAlone(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.put(&pb.Program{Name: "pinned", Pin: "m1"}, &pb.Spec{}, "m1")
	w.put(&pb.Program{Name: "companion", ColocateWith: "pinned"}, &pb.Spec{}, "m1")
	w.put(&pb.Program{Name: "all", Everywhere: true}, &pb.Spec{}, "m1")
	w.run("anchor", "m1")
	w.put(&pb.Program{Name: "never", ColocateWith: "anchor"}, &pb.Spec{Migrate: pb.Migrate_MIGRATE_NEVER}, "m1")
	w.busy("m1", true)
	w.want(w.firstMove(NewRebalancer(), 0, 100), "none")
}

func TestInALargeFleetEveryProgramGetsItsTurn(t *testing.T) {
	var members []string
	for i := range weighedAtOnce / 4 {
		members = append(members, fmt.Sprintf("m%04d", i))
	}
	w := newWorld(t, members...)
	for i := range 12 {
		w.run(fmt.Sprintf("p%02d", i), members[i])
	}
	w.busy("m0011", true)
	// It is in the third turn of four programs, and is then held for ten seconds without a break.
	w.want(w.firstMove(&Rebalancer{}, 0, 20), "p11 m0011>m0012 at 12")
}
