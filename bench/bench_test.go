//go:build linux

// Package bench measures the real binary against the targets in docs/benchmarks.md.
// Run it with `make bench` on an idle machine.
package bench

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestMain(m *testing.M) { harness.Main(m) }

const noTarget = 0

func millis(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

func report(b *testing.B, times []time.Duration, target time.Duration) {
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(millis(median(times)), "median-ms")
	b.ReportMetric(millis(slices.Max(times)), "worst-ms")
	if target == noTarget {
		return
	}
	if b.ReportMetric(millis(target), "target-ms"); median(times) > target {
		b.Logf("the target is missed: %v", times)
	}
}

// gap moves a guest back and forth, and times each move on the guest's own clock: from its last tick on the source
// to its first on the target. It ticks every millisecond.
func gap(b *testing.B, flags string, files, moves int, target time.Duration) {
	f := harness.New(b)
	for i := range files {
		f.Write(fmt.Sprintf("code/%d/%d", i/100, i), fmt.Sprint(i))
	}
	// Only the moves asked for should happen, and a snapshot would be timed with them.
	f.Up(2, harness.Calm...)
	f.Apply("{kind: program, name: counter, ship: code, snapshot_every: 0, command: [$GUEST, -tick, 1ms" + flags + "]}")
	f.AwaitSighting("started", 1)
	var gaps, wholes []time.Duration
	for i := 1; i <= moves; i++ {
		to := map[string]string{"m1": "m2", "m2": "m1"}[f.AwaitRunning("counter", "").GetMember()]
		f.Run("move", "counter", to)
		last, first, move :=
			f.AwaitSighting("stopping", i), f.AwaitSighting("started", i+1), f.AwaitVerdict(fmt.Sprint("mv", i))
		if first.Count != last.Count || move.GetState() != pb.MoveState_MOVE_STATE_DONE {
			b.Fatalf("it stopped at %+v and resumed at %+v", last, first)
		}
		gaps, wholes = append(gaps, first.At-last.At),
			append(wholes, move.GetEndedAt().AsTime().Sub(move.GetStartedAt().AsTime()))
	}
	report(b, gaps, target)
	b.ReportMetric(millis(median(wholes)), "whole-move-ms")
	if testing.Verbose() {
		b.Log(gaps, "\n", f.Run("trace", fmt.Sprint("mv", moves)))
	}
}

func BenchmarkGapSmallDirectory(b *testing.B) { gap(b, "", 1, 21, 50*time.Millisecond) }

func BenchmarkGapGiBUnchanged(b *testing.B) { gap(b, ", -payload, 1024", 1, 7, 250*time.Millisecond) }

// The guest overwrites the 1 % after its last tick, so the time that takes is part of the gap.
func BenchmarkGapGiBOnePercentChanged(b *testing.B) {
	gap(b, ", -payload, 1024, -dirty, 10.24", 1, 7, 1500*time.Millisecond)
}

func BenchmarkGapManyFiles(b *testing.B) { gap(b, "", 30_000, 5, noTarget) }

// BenchmarkTakeover times from kill -9 of the active leader until a standby has committed a write.
func BenchmarkTakeover(b *testing.B) {
	f := harness.New(b)
	services := f.Apart()
	f.Apply("{kind: program, name: counter, replicas: 2, command: [$GUEST]}")
	f.AwaitRunning("counter", "")
	var times []time.Duration
	for i := range 11 {
		name := f.Status().GetLeader()
		died := time.Now()
		services[name].Kill()
		_, err := f.Client().Set(b.Context(), map[string]string{"per_min": fmt.Sprint(10 + i)})
		times = append(times, time.Since(died))
		f.Must(err)
		services[name] = f.Serve("serve", "leader", "--name", name)
	}
	report(b, times, 1500*time.Millisecond)
}
