package sim

import (
	"context"
	"errors"
	"math"
	"reflect"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

type failer interface {
	Helper()
	Fatal(...any)
	Context() context.Context
}

func start(t failer, sc *scenario, settings map[string]string) *world {
	t.Helper()
	w, err := newWorld(sc, settings)
	if err != nil {
		t.Fatal(err)
	}
	return w
}

func run(t failer, w *world, length time.Duration) FleetOutcome {
	t.Helper()
	if err := w.pass(t.Context(), length); err != nil {
		t.Fatal(err)
	}
	return w.outcome()
}

// pair is two members of four cores, and a program that starts on the first.
func pair(first, second owner, stateBytes uint64) *scenario {
	return &scenario{
		machines: []machine{{"m1", 4, 16 << 30, first}, {"m2", 4, 16 << 30, second}},
		programs: []program{{name: "p1", replicas: 1, cores: 2, memoryBytes: 1 << 30, stateBytes: stateBytes}},
	}
}

func away() owner { return owner{{0, 0}} }

func visits(from, until time.Duration) owner { return owner{{0, 0}, {from, 1}, {until, 0}} }

func near(t *testing.T, what string, got, want, within float64) {
	t.Helper()
	if math.Abs(got-want) > within {
		t.Errorf("%s is %g, want %g within %g", what, got, want, within)
	}
}

func TestAGuestLeavesAReturningOwnerUnlessPaused(t *testing.T) {
	sc := pair(visits(20*time.Second, time.Hour), away(), 500<<20)

	// Of 100 s it loses the hold of 10 s, 5 s of copying, and about 2 s to sampling, starts and its stop.
	on := run(t, start(t, sc, nil), 100*time.Second)
	near(t, "progress", on.Progress, 0.83, 0.015)
	near(t, "the gap", on.MeanGapMs, 700, 100)
	if on.Moves != 1 || on.Reverted+on.Undone+on.Needless+on.Violations != 0 || on.CopiedBytes != 505<<20 ||
		on.Placements != 1 {
		t.Errorf("%+v", on)
	}

	// It computes for 20 s, and its member is busy from 6 s later.
	off := run(t, start(t, sc, map[string]string{"paused": "true"}), 100*time.Second)
	near(t, "paused progress", off.Progress, 0.20, 0.01)
	near(t, "paused time on busy members", off.OnBusy, 0.74, 0.01)
	if off.Moves != 0 {
		t.Errorf("%d moves while paused", off.Moves)
	}
}

func TestMovesThatDidNotPayAreCounted(t *testing.T) {
	for _, c := range []struct {
		name             string
		first, second    owner
		undone, needless int
	}{
		{"both soon", visits(10*time.Second, 40*time.Second), visits(2*time.Minute, time.Hour), 1, 1},
		{"both late", visits(10*time.Second, 2*time.Minute), visits(6*time.Minute, time.Hour), 0, 0},
	} {
		o := run(t, start(t, pair(c.first, c.second, 0), nil), 7*time.Minute)
		if o.Moves != 2 || o.Undone != c.undone || o.Needless != c.needless {
			t.Errorf("%s: %+v", c.name, o)
		}
	}
}

func TestACopyThatMakesProgressOutlastsTheTimeout(t *testing.T) {
	w := start(t, pair(visits(time.Second, time.Hour), away(), 2<<30), map[string]string{"move_timeout": "3s"})
	if o := run(t, w, time.Minute); o.Moves != 1 || o.Reverted != 0 || o.CopiedBytes < 2<<30 {
		t.Errorf("%+v", o)
	}
}

func TestAReplicaWithoutRoomCountsAgainstProgress(t *testing.T) {
	sc := pair(away(), away(), 0)
	sc.programs[0].replicas = 4
	o := run(t, start(t, sc, nil), time.Minute)
	near(t, "progress", o.Progress, 0.5, 0.01)
	near(t, "the slowest replica's progress", o.WorstProgress, 1, 0.02)
	if o.Placements != 2 || o.Waiting != 2 {
		t.Errorf("%+v", o)
	}
}

func wantViolations(t *testing.T, o FleetOutcome, count int, first string) {
	t.Helper()
	if o.Violations != count || !strings.Contains(o.FirstViolations[0], first) {
		t.Errorf("%d violations, %q; want %d, the first with %q", o.Violations, o.FirstViolations, count, first)
	}
}

// Each case has the leader or a member really break a rule that the checker holds it to.
func TestTheCheckerFires(t *testing.T) {
	for what, p := range map[string]program{
		"4 of 4 cores and 2GiB":  {name: "p1", replicas: 2, cores: 2, memoryBytes: 1 << 30},
		"2 of 4 cores and 14GiB": {name: "p1", replicas: 2, cores: 1, memoryBytes: 7 << 30},
	} {
		t.Run(what, func(t *testing.T) {
			w := start(t, &scenario{machines: []machine{{"m1", 4, 16 << 30, away()}}, programs: []program{p}}, nil)
			if o := run(t, w, time.Second); o.Violations != 0 {
				t.Fatal(o.FirstViolations)
			}
			if err := w.write(&pb.SetRequest{Values: map[string]string{"reserve": "0"}}); err != nil {
				t.Fatal(err)
			}
			wantViolations(t, run(t, w, 10*time.Second), 1, "m1 is overbooked: "+what)
		})
	}
	t.Run("a replica runs twice", func(t *testing.T) {
		w := start(t, pair(away(), away(), 0), nil)
		stray := &pb.Assignment{
			Mark: proto.CloneOf(w.members[0].applied), Orders: []*pb.Order{w.members[0].directories[0].order},
		}
		w.members[1].accept(stray)
		wantViolations(t, run(t, w, 5*time.Second), 1, "p1/0 runs twice: on m1 and on m2")
	})
	t.Run("too many moves", func(t *testing.T) {
		w := start(t, pair(visits(time.Second, 10*time.Second), visits(15*time.Second, time.Hour), 0), hasty(nil))
		w.checker.perMin = 1
		wantViolations(t, run(t, w, 30*time.Second), 1, "mv2 is over the budget: 2 voluntary moves in a minute")
	})
}

func TestOneSeedGivesOneResult(t *testing.T) {
	result := func(seed uint64) FleetResult {
		r, err := Fleet(t.Context(), FleetConfig{Members: 8, Programs: 8, Seed: seed, For: 10 * time.Minute})
		if err != nil {
			t.Fatal(err)
		}
		return r
	}
	first, again, other := result(1), result(1), result(2)
	if !reflect.DeepEqual(first, again) || first.Moves == 0 {
		t.Errorf("want the same twice, with moves:\n%+v\n%+v", first, again)
	}
	if first.OwnerLoad == other.OwnerLoad {
		t.Errorf("two seeds gave owners the same load, %g", first.OwnerLoad)
	}
}

func TestARunCanBeInterrupted(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Fleet(ctx, FleetConfig{Members: 2, Programs: 2}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestALoadTraceBecomesOwners(t *testing.T) {
	sc, err := drawScenario(FleetConfig{Members: 2, Programs: 1, Load: file(t, []byte("600,NAME,900\n10,vm,50\n"))})
	if err != nil {
		t.Fatal(err)
	}
	if sc.length != 10*time.Minute || sc.ownerLoad() != 0.3 {
		t.Errorf("it lasts %s with a load of %g", sc.length, sc.ownerLoad())
	}
	near(t, "the load at 299 s", sc.machines[1].owner.at(299*time.Second), 0.1, 1e-6)
	near(t, "the load at 300 s", sc.machines[1].owner.at(300*time.Second), 0.5, 1e-6)
}
