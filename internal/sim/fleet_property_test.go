package sim

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// hasty shortens every timer, so that seconds of virtual time show what minutes would.
func hasty(more map[string]string) map[string]string {
	settings := map[string]string{"hold": "1s", "dwell": "3s", "owner_for": "1s", "per_min": "1000"}
	maps.Copy(settings, more)
	return settings
}

func anyMachines(t *rapid.T, anyOwner func() owner) (machines []machine) {
	for i := range rapid.IntRange(2, 4).Draw(t, "members") {
		cores := rapid.SampledFrom([]uint32{4, 8, 16}).Draw(t, "cores")
		machines = append(machines, machine{fmt.Sprint("m", i+1), cores, uint64(cores) * 4 << 30, anyOwner()})
	}
	return machines
}

func anyPrograms(t *rapid.T, maxCores uint32) (programs []program) {
	for i := range rapid.IntRange(2, 5).Draw(t, "programs") {
		programs = append(programs, program{
			name: fmt.Sprint("p", i+1), replicas: rapid.Uint32Range(1, 2).Draw(t, "replicas"),
			cores:       rapid.Uint32Range(1, maxCores).Draw(t, "cpu"),
			memoryBytes: rapid.Uint64Range(1, 14).Draw(t, "GiB") << 30,
			stateBytes:  rapid.SampledFrom([]uint64{0, 64 << 20}).Draw(t, "state"),
		})
	}
	return programs
}

func anyShare(t *rapid.T) float64 { return float64(rapid.IntRange(0, 100).Draw(t, "owner")) / 100 }

// withinReserve is the most cores that leave the smallest member its reserve.
const withinReserve = 3

// settle runs until no move has begun for longer than any of hasty's timers and a move together.
func settle(t *rapid.T, w *world) {
	const quiet, limit = 8 * time.Second, 3 * time.Minute
	for began, moves := w.now, -1; moves != w.tally.Moves; run(t, w, quiet) {
		if moves = w.tally.Moves; w.now-began > limit {
			t.Fatalf("still moving after %s and %d moves", limit, moves)
		}
	}
}

func TestUnderSteadyLoadTheFleetStopsMoving(t *testing.T) {
	var moves int
	rapid.Check(t, func(t *rapid.T) {
		machines := anyMachines(t, func() owner { return owner{{0, anyShare(t)}, {2 * time.Second, anyShare(t)}} })
		w := start(t, &scenario{machines: machines, programs: anyPrograms(t, withinReserve)}, hasty(nil))
		settle(t, w)
		if n := w.leader.Document().Moves.Len(); n > 0 || w.tally.Reverted > 0 {
			t.Fatalf("%d moves never ended, and %d were reverted", n, w.tally.Reverted)
		}
		moves += w.tally.Moves
	})
	if moves == 0 {
		t.Error("no fleet moved at all, so none was seen to stop")
	}
}

func TestNothingIsEverOverbooked(t *testing.T) {
	var moves, waiting int
	rapid.Check(t, func(t *rapid.T) {
		const length, changeEvery = 20 * time.Second, 5 * time.Second
		machines := anyMachines(t, func() (o owner) {
			for at := time.Duration(0); at < length; at += changeEvery {
				o = append(o, level{at, float64(rapid.IntRange(0, 4).Draw(t, "owner")) / 4})
			}
			return o
		})
		w := start(t, &scenario{machines: machines, programs: anyPrograms(t, 8)}, hasty(map[string]string{
			"reserve": rapid.SampledFrom([]string{"0", "0.25", "0.6"}).Draw(t, "reserve"),
			"improve": rapid.SampledFrom([]string{"0", "0.25"}).Draw(t, "improve"),
			"per_min": rapid.SampledFrom([]string{"1000", "2"}).Draw(t, "per_min"),
		}))
		o := run(t, w, length)
		if o.Violations > 0 {
			t.Fatalf("%q", o.FirstViolations)
		}
		moves, waiting = moves+o.Moves, waiting+o.Waiting
	})
	if moves == 0 || waiting == 0 {
		t.Errorf("with %d moves and %d replicas left waiting, the bookings were hardly tried", moves, waiting)
	}
}

func TestLikeProgramsStayPutWhileOwnersDoNotChange(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		programs := anyPrograms(t, withinReserve)
		for i := range programs {
			programs[i].replicas, programs[i].cores, programs[i].memoryBytes = 1, programs[0].cores, programs[0].memoryBytes
		}
		w := start(t, &scenario{
			machines: anyMachines(t, func() owner { return owner{{0, anyShare(t)}} }), programs: programs,
		}, hasty(nil))
		if o := run(t, w, 6*time.Second); o.Moves > 0 {
			t.Fatalf("%d moves: %v", o.Moves, w.leader.Document().Moves.All())
		}
	})
}

// A large newcomer may make a small neighbour worth moving, but never itself.
func TestNothingJustPlacedIsWorthMoving(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		programs := anyPrograms(t, withinReserve)
		earlier, newcomer := programs[:len(programs)-1], programs[len(programs)-1]
		w := start(t, &scenario{
			machines: anyMachines(t, func() owner { return owner{{0, anyShare(t)}} }), programs: earlier,
		}, hasty(nil))
		settle(t, w)
		w.members[0].programs[newcomer.name] = newcomer // The members share the map.
		if err := w.apply([]program{newcomer}); err != nil {
			t.Fatal(err)
		}
		moves := w.leader.Document().Moves
		for end := w.now + 5*time.Second; w.now < end && moves.Len() == 0; {
			run(t, w, tick)
		}
		for _, move := range moves.All() {
			if slices.Contains(move.GetPrograms(), newcomer.name) {
				t.Fatalf("%s moves at once: %s", newcomer.name, move.GetWhy())
			}
		}
	})
}
