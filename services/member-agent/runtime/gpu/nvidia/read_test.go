//go:build linux && (amd64 || arm64)

package nvidia

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"runtime/pprof"
	"slices"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/gputest"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

func TestTheUsualSearchFindsTheLibraries(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	cmd := exec.CommandContext(t.Context(), os.Args[0], listCards)
	cmd.Env = m.Env()
	output, err := cmd.Output()
	must(t, err)
	equal(t, string(output), m.UUID(0)+" <nil>")
}

func TestNoDriverAndNoCardAreNoErrors(t *testing.T) {
	for _, m := range []*gputest.Machine{{Dir: t.TempDir()}, gputest.New(t)} {
		if d := mustOpen(t, m); d != nil {
			t.Errorf("found %v", d.Cards())
		}
	}
}

func TestCardsAndTheirProcesses(t *testing.T) {
	for name, machine := range map[string]func(
		testing.TB, ...gputest.Card,
	) *gputest.Machine{"new": gputest.New, "old": gputest.NewOld, "wide": gputest.NewWide} {
		t.Run(name, func(t *testing.T) {
			m := machine(t, gputest.Card{}, gputest.Card{Model: "NVIDIA RTX A5000", MiB: 24 << 10})
			d := mustOpen(t, m)
			equal(t, d.CanPark() == nil, name != "old")
			equal(t, d.Prepare(t.Context()) == nil, name != "old")
			equal(t, d.Cards()[1], gpu.Card{
				UUID: m.UUID(1), Model: "NVIDIA RTX A5000", Index: 1, MemoryBytes: 24 << 30,
				Devices: []string{"/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"},
			})
			trainer, desktop := sleeper(t), sleeper(t)
			m.Put(gputest.Process{PID: trainer.Pid, Card: 1, MiB: 9 << 10, Busy: true})
			m.Put(gputest.Process{PID: desktop.Pid, Card: 1, MiB: 1 << 10, Graphics: true})
			equal(t, mustRead(t, d, m.UUID(0)), gpu.Reading{})
			equal(t, mustRead(t, d, m.UUID(1)), gpu.Reading{
				UsedBytes: 10 << 30, Utilisation: 1, Samples: []gpu.Use{{PID: trainer.Pid, Share: 0.99}},
				Processes: []gpu.Process{
					{PID: trainer.Pid, MemoryBytes: 9 << 30}, {PID: desktop.Pid, MemoryBytes: 1 << 30, Graphics: true},
				},
			})
			await(t, "a reading between samples", func() bool { return len(mustRead(t, d, m.UUID(1)).Samples) == 0 })
			m.Remove(desktop.Pid)
			must(t, trainer.Kill())
			await(t, "an empty card", func() bool { return len(mustRead(t, d, m.UUID(1)).Processes) == 0 })
		})
	}
}

func TestACrowdedCardInEitherLayout(t *testing.T) {
	machines, want := []*gputest.Machine{gputest.New(t, gputest.Card{}), gputest.NewWide(t, gputest.Card{})},
		map[int]uint64{}
	for i := 1; i <= 130; i++ {
		pid := sleeper(t).Pid
		want[pid] = uint64(i) << 20
		for _, m := range machines {
			if m.Put(gputest.Process{PID: pid, MiB: i}); i > 3 && i < 130 {
				continue
			}
			got := map[int]uint64{}
			for _, p := range mustRead(t, mustOpen(t, m), m.UUID(0)).Processes {
				got[p.PID] = p.MemoryBytes
			}
			equal(t, got, want)
		}
	}
}

func TestADesktopWithAComputeContextOnlyDraws(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	d, pid := mustOpen(t, m), sleeper(t).Pid
	for mib, draws := range map[int]bool{85: true, 596: true, 4096: false} {
		m.Put(gputest.Process{PID: pid, MiB: mib, Both: true})
		equal(t, mustRead(t, d, m.UUID(0)).Processes,
			[]gpu.Process{{PID: pid, MemoryBytes: uint64(mib) << 20, Graphics: draws}})
	}
}

func TestCUDAIsInitialisedEvenWhereNothingCanBeParked(t *testing.T) {
	m := gputest.NewOld(t, gputest.Card{})
	defer m.Hang("cuInit")()
	fails(t, mustOpen(t, m).Prepare(briefly(t)), context.DeadlineExceeded)
}

func TestTheOwnersChoiceOfCardsDoesNotHideThem(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	must(t, mustOpen(t, gputest.New(t, gputest.Card{})).Prepare(t.Context()))
}

func TestFaults(t *testing.T) {
	for ailment, fault := range map[gputest.Ailment]string{
		gputest.Lost: faultLost, gputest.NeedsReset: faultReset, gputest.BadMemory: faultECC, gputest.MIGMode: faultMIG,
		gputest.Exclusive: faultMode,
	} {
		m := gputest.New(t, gputest.Card{}, gputest.Card{})
		d := mustOpen(t, m)
		m.Afflict(0, ailment)
		equal(t, mustRead(t, d, m.UUID(0)).Fault, fault)
		equal(t, mustRead(t, d, m.UUID(1)).Fault, "")
	}
}

func TestALostCardHidesNoOther(t *testing.T) {
	m := gputest.New(t, gputest.Card{}, gputest.Card{})
	m.Fault(0)
	equal(t, mustOpen(t, m).Cards()[0].UUID, m.UUID(1))
	m.Fault(1)
	_, err := tryOpen(t.Context(), m)
	fails(t, err, nvmlGPULost)
}

func TestReplay(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	d, guest, owner := mustOpen(t, m), sleeper(t).Pid, sleeper(t).Pid
	m.ReplayFrom(4500*time.Millisecond, 0, guest, owner)
	var shares gpu.Shares
	var r gpu.Reading
	began := time.Now()
	await(t, "the two to share the card", func() bool {
		r = mustRead(t, d, m.UUID(0))
		shares.Add(time.Since(began), r)
		return shares.Of(func(pid int) bool { return pid == guest }) > 0.1 &&
			shares.Of(func(pid int) bool { return pid == owner }) > 0.1
	})
	equal(t, r.UsedBytes, (9412+1222)<<20)
	must(t, d.Lock(t.Context(), guest))
	must(t, d.Checkpoint(t.Context(), guest))
	equal(t, slices.ContainsFunc(mustRead(t, d, m.UUID(0)).Processes,
		func(p gpu.Process) bool { return p.PID == guest }), false)
}

func TestHungCallsReturnAndKeepFewThreads(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	release := m.Hang("nvmlInit_v2")
	_, err := tryOpen(briefly(t), m)
	fails(t, err, context.DeadlineExceeded)
	release()

	d, threads := mustOpen(t, m), pprof.Lookup("threadcreate")
	before := threads.Count()
	release = m.Hang("nvmlDeviceGetComputeRunningProcesses")
	for range 40 {
		_, err := d.Read(briefly(t), m.UUID(0))
		fails(t, err, context.DeadlineExceeded)
	}
	if made := threads.Count() - before; made > 20 {
		t.Errorf("%d threads were made", made)
	}
	release()
	mustRead(t, d, m.UUID(0))
}

func TestACardWithoutMemoryOfItsOwnHasTheHosts(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	m.Afflict(0, gputest.Unified)
	d := mustOpen(t, m)
	total, _, err := hostMemory()
	must(t, err)
	card, r := d.Cards()[0], mustRead(t, d, m.UUID(0))
	if !card.Unified || card.MemoryBytes != total || r.Fault != "" || r.UsedBytes == 0 || r.UsedBytes > total {
		t.Errorf("%+v reads as %+v", card, r)
	}
	if d.CanPark() == nil {
		t.Error("its guests would be parked in the memory that they already have")
	}
}

func TestAnUpgradeWithdrawsTheCards(t *testing.T) {
	m := gputest.New(t, gputest.Card{})
	d := mustOpen(t, m)
	equal(t, mustRead(t, d, m.UUID(0)).Withdrawn, "")
	m.Upgrade()
	equal(t, mustRead(t, d, m.UUID(0)), gpu.Reading{Withdrawn: upgraded})
	_, err := tryOpen(t.Context(), m)
	fails(t, err, nvmlVersionMismatch)
}

func TestCardsThatAppearLaterAreFound(t *testing.T) {
	m := gputest.New(t, gputest.Card{}, gputest.Card{})
	m.Fault(0)
	d := mustOpen(t, m)
	m.Afflict(0, gputest.Healthy)
	m.Add(gputest.Card{})
	var indexes []int
	must(t, errors.Join(d.Discover(t.Context()), d.Discover(t.Context())))
	for _, card := range d.Cards() {
		indexes = append(indexes, card.Index)
	}
	equal(t, indexes, []int{1, 0, 2})
}
