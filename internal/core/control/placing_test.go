package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (l *lab) set(pairs ...string) {
	l.t.Helper()
	values := map[string]string{}
	for i := 0; i < len(pairs); i += 2 {
		values[pairs[i]] = pairs[i+1]
	}
	l.do(&pb.SetRequest{Values: values})
}

// where lists the member of each of a task's placements.
func (l *lab) where(name string) (members string) {
	for _, p := range l.state.Doc.Replicas("k." + name) {
		members += p.GetMember() + " "
	}
	return members
}

func TestStrategiesOnUpstreamsExample(t *testing.T) {
	// Unlike upstream's, our pack starts with the fullest member, and our spread comes round again.
	for strategy, want := range map[string]string{"pack": "m2 m1 m1 m3 m3 ", "spread": "m1 m2 m3 m1 m3 "} {
		l := newLab(t, "m1", "m2", "m3")
		l.members["m1"].gpus, l.members["m2"].gpus, l.members["m3"].gpus = 4, 3, 8
		l.pass(time.Second)
		l.submit("name: t, array: 0-4, needs: {gpus: 2}, strategy: " + strategy)
		l.same(l.where("t"), want)
	}
}

func TestConstraintsAndHints(t *testing.T) {
	for _, c := range []struct{ keys, want string }{
		{"array: 0-3, constraint: 'work(name=t) < 1'", "m2 m3 m1 "},
		{"array: 0-1, constraint: 'work(job=db) > 0'", "m1 m1 "},
		{"array: 0-2, constraint: 'room=b and work(job=db) < 1 or (work(job=db) = 1 and work(name=t) < 1)'", "m2 m1 m2 "},
		{"constraint: 'member(room=b) < 1 and member(member=m1) = 0'", "m3 "},
		{"require: [exclusive=big]", "m4 "},
		{"constraint: exclusive=big", "m4 "},
		{"prefer: [member=m3]", "m3 "},
		{"rank_hint: first", "m1 "},
		{"rank_hint: load", "m2 "},
		{"array: 0-1, rank_hint: defrag", "m1 m1 "},
	} {
		l := newLab(t, "m1", "m2", "m3", "m4")
		l.members["m2"].labels, l.members["m4"].labels = map[string]string{"room": "b"}, map[string]string{"exclusive": "big"}
		l.start("name: db, pin: m1, labels: {job: db}, needs: {cpu: 1}")
		if l.submit("name: t, " + c.keys); l.where("t") != c.want {
			t.Errorf("%s: it is on %q, want %q", c.keys, l.where("t"), c.want)
		}
	}
}

func TestWorkGoesToItsFilesAndHoldsOutForWhatItPrefers(t *testing.T) {
	l := newLab(t, "m1", "m2")
	for _, task := range []string{"name: first, on: m2", "name: again"} {
		req := l.submitting(task)
		req.Definitions[0].Spec.Ship = someManifest
		l.members["m2"].meddle = func(_ *pb.Order, r *pb.Report) { r.Shipped = someManifest }
		l.do(req)
		l.pass(time.Second)
	}
	l.has(l.why("again"), "placed on m2", "its files are there already")

	l.submit("name: hog, on: m1, slots: 64")
	l.submit("name: t, slots: 1, prefer: [member=m1]")
	if l.has(l.why("t"), "it holds out"); strings.Contains(l.why("t"), "in line for") {
		t.Errorf("it is said to wait for a member that it passes over: %s", l.why("t"))
	}
	l.pass(100 * time.Second)
	l.same(l.where("t"), "m2 ")
}

func TestKindsOfMember(t *testing.T) {
	l := newLab(t, "m1", "m2", "m3")
	l.members["m1"].gpus = 1
	l.pass(time.Second)
	l.set("scarce_gpus", "true")
	l.submit("name: plain, array: 0-2")
	l.same(l.where("plain"), "m2 m3 m2 ")
	l.refused(l.submitting("name: t, needs: {open_files: 5000}"), "file descriptors")

	for name, pool := range map[string]string{"m1": "stateless", "m2": "batch_reserved", "m3": "shared"} {
		l.members[name].labels = map[string]string{"pool": pool}
	}
	l.set("scarce_gpus", "false", "member_pools", "true")
	l.pass(time.Second)
	l.start("name: service")
	l.submit("name: once, idempotent: false")
	l.submit("name: t")
	l.same(l.where("service")+l.where("once")+l.where("t"), "m1 m2 m3 ")
}

func TestRevocableWorkUsesWhatIsBookedAndIdle(t *testing.T) {
	l := newLab(t, "m1")
	l.members["m1"].uses = map[string]float64{"firm": 60}
	l.submit("name: firm, slots: 64")
	l.submit("name: t, slots: 40, revocable: true")
	l.has(l.why("t"), "none has room now", "4 of its cores unused")
	l.members["m1"].uses["firm"] = 1
	l.pass(2 * time.Second)
	l.wantSubtasks("running:0")
	l.members["m1"].uses["firm"] = 30
	l.pass(9 * time.Second)
	l.wantSubtasks("pending:0")
	l.want("firm@m1:running#1 t@m1:stopped#1")
	l.submit("name: large, revocable: true, needs: {memory: 4GiB}")
	l.has(l.why("large"), "3.2GiB left for revocable work")
}

func TestWhyNamesTheClosestMember(t *testing.T) {
	l := newLab(t, "m1", "m2", "m3")
	l.submit("name: a, on: m1, slots: 45")
	l.submit("name: b, on: m2, slots: 30")
	l.cordon("m3", pb.Cordon_CORDON_SET)
	l.submit("name: t, slots: 20")
	l.has(l.why("t"), "none has room now: 0 of 3 members fit (1 cordoned, 2 short of cpu); "+
		"the closest, m2, is short of cpu: 18 of its cores unbooked, 20 needed")
	l.start("name: huge, needs: {cpu: 100}")
	l.has(l.why("huge"), "can never fit")
}

func TestAGuestKeepsItsCardThroughARevert(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.members["m1"].gpus, l.members["m2"].gpus, l.members["m2"].meddle = 1, 1, crash
	l.start("name: a, needs: {gpus: 1}")
	l.move("a", "m2")
	l.pass(3 * time.Second)
	l.want("a@m1:running#3")
	l.same(fmt.Sprint(l.state.Doc.Placements.Get("k.a.0").GetGpus()), "[m1-0]")
}

// drawnFleet draws members and tasks, and returns a function that runs them, joined and listed in some order.
func drawnFleet(t *rapid.T) (run func(order []string) *lab, names []string) {
	shapes := map[string]member{}
	for i := range rapid.IntRange(1, 5).Draw(t, "members") {
		names = append(names, fmt.Sprint("m", i))
		shapes[names[i]] = member{
			cores: rapid.Uint32Range(1, 16).Draw(t, "cores"), gpus: rapid.IntRange(0, 3).Draw(t, "gpus"),
			owner: rapid.SampledFrom([]float64{0, 0.2, 0.6}).Draw(t, "owner"),
		}
	}
	strategy := rapid.SampledFrom(fleet.Strategies).Draw(t, "strategy")
	tasks := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) string {
		return fmt.Sprintf("migrate: state, %s, needs: {cpu: %s, memory: %dGiB%s}",
			rapid.SampledFrom([]string{"array: 0-1", "array: 0-9", "retries: 0", "members: 2"}).Draw(t, "size"),
			rapid.SampledFrom([]string{"0.1", "1", "3"}).Draw(t, "cpu"), rapid.IntRange(1, 5).Draw(t, "memory"),
			rapid.SampledFrom([]string{"", ", gpus: 1", ", gpus: 2", ", gpu_memory: 1GiB", ", gpu_memory: 3GiB"}).Draw(t, "gpu"))
	}), 1, 8).Draw(t, "tasks")
	return func(order []string) *lab {
		l := newLab(t)
		l.set("strategy", strategy, "hold", "0s")
		for _, name := range order {
			m := shapes[name]
			m.meddle, l.members[name] = func(order *pb.Order, r *pb.Report) { l.report(name, order, r) }, &m
			l.step(m.beat(name, l.now.Elapsed))
		}
		l.pass(2 * time.Second)
		for i, task := range tasks {
			l.try(l.submitting(fmt.Sprintf("name: t%d, %s", i, task)))
			l.checkBookings()
		}
		return l
	}, names
}

// checkBookings adds up the orders that members have, and does not ask the ledger.
func (l *lab) checkBookings() {
	l.t.Helper()
	for name, m := range l.members {
		var cpu, memory uint64
		cards, running := map[string]uint64{}, 0
		for _, order := range m.assignment.GetOrders() {
			if needs := l.state.Doc.Specs.Get(order.GetSpec()).GetNeeds(); order.GetGoal() != pb.Goal_GOAL_STOP {
				cpu, memory, running = cpu+uint64(needs.GetCpuMillis()), memory+needs.GetMemoryBytes(), running+1
				for _, uuid := range order.GetGpus() {
					if cards[uuid] += map[bool]uint64{true: testCardBytes}[needs.GetGpuMemoryBytes() == 0] +
						needs.GetGpuMemoryBytes(); cards[uuid] > testCardBytes {
						l.t.Fatalf("%s is overbooked", uuid)
					}
				}
				if len(order.GetGpus()) != int(needs.GetGpus()) {
					l.t.Fatalf("%v lacks cards", order)
				}
			}
		}
		if share := map[bool]uint64{true: 750, false: 1000}[running > 1]; cpu > share*uint64(m.cores) ||
			memory > share*(16<<30)/1000 {
			l.t.Fatalf("%s has %d thousandths of a core and %d bytes booked", name, cpu, memory)
		}
	}
}

func TestSubtasksAreNeverOverbookedNorWorthMoving(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		run, names := drawnFleet(t)
		l := run(names)
		if l.pass(3 * time.Second); l.lastMove() != nil {
			t.Fatalf("it was worth moving: %v", l.lastMove().GetWhy())
		}
		for range 3 {
			l.end(exit(0), func(*fakeRun) bool { return rapid.Bool().Draw(t, "ends") })
			l.checkBookings()
		}
	})
}

func TestThePlanDoesNotDependOnOrder(t *testing.T) {
	plan := func(l *lab) (text string) {
		for _, p := range l.state.Doc.Placements.All() {
			text += fmt.Sprintln(fleet.PlacementID(p), p.GetMember(), p.GetGpus())
		}
		return text
	}
	rapid.Check(t, func(t *rapid.T) {
		run, names := drawnFleet(t)
		one, other := run(names), run(rapid.Permutation(names).Draw(t, "order"))
		one.same(plan(one), plan(other))
		// A new leader loads members and waiting work in the random order of a map.
		for _, l := range []*lab{one, other} {
			l.takeOver()
			l.end(exit(0), first)
		}
		one.same(plan(one), plan(other))
	})
}
