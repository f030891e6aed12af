//go:build linux && (amd64 || arm64)

package nvidia

import (
	"context"
	"errors"
	"syscall"
	"testing"

	"github.com/sublet/sublet/internal/gputest"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

func TestParkAndResume(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	d, pid := mustOpen(t, m), sleeper(t).Pid
	m.Put(gputest.Process{PID: pid, MiB: 1024, Busy: true})
	var calls []gputest.Call
	for _, step := range []struct {
		name  string
		call  func(context.Context, int) error
		state gpu.State
		used  uint64
	}{
		{"Lock", d.Lock, gpu.Locked, 1 << 30},
		{"Checkpoint", d.Checkpoint, gpu.Parked, 0},
		{"Restore", func(ctx context.Context, pid int) error { return d.Restore(ctx, pid) }, gpu.Locked, 1 << 30},
		{"Unlock", d.Unlock, gpu.Running, 1 << 30},
	} {
		must(t, step.call(t.Context(), pid))
		fails(t, step.call(t.Context(), pid), cudaCode(401))
		calls = append(calls, gputest.Call{Step: step.name, PID: pid}, gputest.Call{Step: step.name, PID: pid, Failed: true})
		state, err := d.State(t.Context(), pid)
		must(t, err)
		equal(t, state, step.state)
		equal(t, string(m.State(pid)), state.String())
		r := mustRead(t, d, m.UUID(0))
		equal(t, r.UsedBytes, step.used)
		equal(t, r.Utilisation > 0, state == gpu.Running)
	}
	equal(t, m.Calls(), calls)
	fails(t, d.Lock(t.Context(), sleeper(t).Pid), cudaCode(3))
}

func TestAProcessOnTwoCardsIsRestoredOnOthers(t *testing.T) {
	m := gputest.New(t, gputest.Card{}, gputest.Card{}, gputest.Card{}, gputest.Card{})
	d, pid := mustOpen(t, m), sleeper(t).Pid
	m.Put(gputest.Process{PID: pid, Card: 0, MiB: 100})
	m.Put(gputest.Process{PID: pid, Card: 1, MiB: 200})
	must(t, errors.Join(d.Lock(t.Context(), pid), d.Checkpoint(t.Context(), pid)))
	cards := func(a, b int) []string { return []string{m.UUID(a), m.UUID(b)} }
	swaps := gpu.Swaps(cards(0, 1), cards(2, 3), cards(1, 3), cards(0, 2))
	fails(t, d.Restore(t.Context(), pid, swaps[:2]...), cudaCode(1))
	must(t, errors.Join(d.Restore(t.Context(), pid, swaps...), d.Unlock(t.Context(), pid)))
	for card, mib := range []uint64{0, 100, 0, 200} {
		equal(t, mustRead(t, d, m.UUID(card)).UsedBytes, mib<<20)
	}
}

func TestARestoreThatDoesNotFitFailsForGood(t *testing.T) {
	m := gputest.New(t, gputest.Card{MiB: 1000})
	d, guest, owner := mustOpen(t, m), sleeper(t).Pid, sleeper(t).Pid
	m.Put(gputest.Process{PID: guest, MiB: 600})
	must(t, errors.Join(d.Lock(t.Context(), guest), d.Checkpoint(t.Context(), guest)))
	m.Put(gputest.Process{PID: owner, MiB: 600})
	fails(t, d.Restore(t.Context(), guest), cudaCode(2))
	m.Remove(owner)
	fails(t, d.Restore(t.Context(), guest), cudaCode(304))
	equal(t, m.State(guest), gputest.Parked)
}

func TestAStoppedProcessHoldsUpNoOther(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	d, stopped, other := mustOpen(t, m), sleeper(t), sleeper(t).Pid
	m.Put(gputest.Process{PID: stopped.Pid, MiB: 1})
	m.Put(gputest.Process{PID: other, MiB: 1})
	must(t, stopped.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(stopped.Pid, nil, syscall.WUNTRACED, nil)
	must(t, errors.Join(err, d.Prepare(t.Context())))
	_, err = d.State(briefly(t), stopped.Pid)
	fails(t, err, context.DeadlineExceeded)
	must(t, d.Lock(t.Context(), other))
	mustRead(t, d, m.UUID(0))
	must(t, stopped.Signal(syscall.SIGCONT))
	must(t, d.Lock(t.Context(), stopped.Pid))
}

func TestOnlyPrepareWaitsForCUDA(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	release := m.Hang("cuInit")
	d := mustOpen(t, m)
	fails(t, d.Prepare(briefly(t)), context.DeadlineExceeded)
	must(t, d.CanPark())
	mustRead(t, d, m.UUID(0))
	release()
	must(t, d.Prepare(t.Context()))
}

func TestLanesAreLimited(t *testing.T) {
	var l lanes[int]
	for key := range mostLanes {
		must(t, l.enter(t.Context(), key))
	}
	fails(t, l.enter(t.Context(), -1), errSwamped)
	l.leave(0)
	must(t, l.enter(t.Context(), -1))
}
