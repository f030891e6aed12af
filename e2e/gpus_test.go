//go:build linux

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/gputest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	parked  = pb.PlacementState_PLACEMENT_STATE_PARKED
	stopped = pb.PlacementState_PLACEMENT_STATE_STOPPED
)

// gpuFleet is a fleet whose member m1 has stand-in cards.
// Until a test says otherwise, no owner stays long enough to force a guest off.
type gpuFleet struct {
	*harness.Fleet
	*gputest.Machine
	t         *testing.T
	up, agent *harness.Process
}

func newGPUFleet(t *testing.T, m *gputest.Machine, flags ...string) *gpuFleet {
	f := &gpuFleet{Fleet: harness.New(t), Machine: m, t: t}
	f.up = f.Up(0, append([]string{"owner_for=1h"}, harness.Calm...)...)
	f.agent = f.lend("m1", m, flags...)
	return f
}

func (f *gpuFleet) lend(name string, m *gputest.Machine, flags ...string) *harness.Process {
	f.Fleet.Env = m.Env()
	defer func() { f.Fleet.Env = nil }()
	return f.Serve(append([]string{"serve", "agent", "--name", name}, flags...)...)
}

// guest starts a program that holds 100 MiB on the card that it is given.
func (f *gpuFleet) guest(name, keys string) (pid, card int) {
	f.Apply(fmt.Sprintf("{kind: program, name: %s, needs: {gpus: 1}, command: [$GUEST, -gpu-dir, %s, -gpu, 100]%s}",
		name, f.Root, keys))
	card = int(f.AwaitRunning(name, "m1").GetGpus()[0])
	seen := f.Witnessed("started")
	return seen[len(seen)-1].PID, card
}

func (f *gpuFleet) ownerAppears(p gputest.Process) (leave func()) {
	owner := f.Start("sleep", "600")
	p.PID = owner.PID()
	f.Put(p)
	return owner.Kill
}

func (f *gpuFleet) awaitParked(pid int) {
	f.t.Helper()
	f.Await("the guest to be off its card and still",
		func() bool { return f.State(pid) == gputest.Parked && harness.Stopped(pid) })
}

func (f *gpuFleet) awaitResumed(pid int) {
	f.t.Helper()
	f.Await("the guest to be back on its card",
		func() bool { return f.State(pid) == gputest.Running && !harness.Stopped(pid) })
}

func (f *gpuFleet) calls(pid int) (steps []string) {
	for _, call := range f.Calls() {
		if call.PID == pid {
			steps = append(steps, call.Step)
		}
	}
	return steps
}

func TestOnlyTheGuestOnTheOwnersCardGivesWay(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.New(t, gputest.Card{}, gputest.Card{}))
	a, card := f.guest("a", "")
	b, other := f.guest("b", "")
	if card == other {
		t.Fatal("both were given GPU", card)
	}
	f.lend("m2", gputest.New(t, gputest.Card{}))

	leave := f.ownerAppears(gputest.Process{Card: card, MiB: 1000, Busy: true})
	f.awaitParked(a)
	f.AwaitState("a", parked)
	f.AwaitOutput(fmt.Sprintf("parked for .*, as GPU %d of m1 is in use by its owner", card), "why", "a")
	f.AwaitOutput(fmt.Sprintf(`m1 +%d .* admin .* in use by its owner`, card), "members")
	f.AwaitOutput(`a +program +parked`, "ps")
	leave()
	f.awaitResumed(a)
	if p := f.AwaitRunning("a", "m1"); p.GetAttempt() != 1 || len(f.Moves()) > 0 {
		t.Fatalf("it did not resume in place: %v", p)
	}

	f.Run("settings", "set", "owner_for=6s")
	f.ownerAppears(gputest.Process{Card: card, MiB: 1000, Busy: true})
	f.AwaitRunning("a", "m2")
	saved, resumed := f.AwaitSighting("saved", 1), f.AwaitSighting("started", 3)
	if move := f.AwaitVerdict("mv1"); saved.Count == 0 || resumed.Count != saved.Count ||
		move.GetCause() != pb.MoveCause_MOVE_CAUSE_OWNER {
		t.Errorf("it saved %+v and resumed %+v in %v", saved, resumed, move)
	}
	round := []string{"Lock", "Checkpoint", "Restore", "Unlock"}
	if got := f.calls(a); !slices.Equal(got, slices.Concat(round, round)) {
		t.Errorf("the calls for the guest were %v", got)
	}
	// Other tests' load may have it hushed for most of a second, so one look at its state would say nothing.
	f.awaitResumed(b)
	wasParked := slices.ContainsFunc(f.Events(),
		func(e *pb.Event) bool { return e.GetKind() == "placement.parked" && e.GetName() == "b" })
	if len(f.calls(b)) > 0 || wasParked || f.AwaitRunning("b", "m1").GetAttempt() != 1 {
		t.Errorf("the other card's guest was disturbed: %v", f.calls(b))
	}
}

func TestParkingNeedsNoBusAndOutlastsItsAgent(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.New(t, gputest.Card{}, gputest.Card{}))
	a, card := f.guest("a", "")
	b, _ := f.guest("b", "")
	f.up.Kill()
	leave := f.ownerAppears(gputest.Process{Card: card, MiB: 1000, Busy: true})
	f.awaitParked(a)

	f.agent.Kill()
	leave()
	f.Fleet.Env = f.Machine.Env()
	f.Start(harness.Sublet(), "serve", "agent", "--name", "m1")
	f.awaitResumed(a)
	if len(f.calls(b)) > 0 {
		t.Errorf("the other card's guest was disturbed: %v", f.calls(b))
	}

	f.Run("reclaim", "--gpu", fmt.Sprint(card))
	if f.State(a) != gputest.Parked || f.State(b) != gputest.Running {
		t.Errorf("when the reclaim returned, the guests were %s and %s", f.State(a), f.State(b))
	}
	f.Run("lend")
	f.awaitResumed(a)
}

func TestTheRecordedOwnerIsNoticed(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.New(t, gputest.Card{}))
	desktop := f.Start("sleep", "600").PID()
	f.Put(gputest.Process{PID: desktop, MiB: 300, Graphics: true})
	// It is still parked when the test ends, and cannot save.
	a, _ := f.guest("a", ", stop: {grace: 1s}")
	if len(f.calls(a)) > 0 {
		t.Fatal("it gave way to an idle desktop")
	}
	f.Put(gputest.Process{PID: desktop, MiB: 300, Graphics: true, Busy: true})
	f.awaitParked(a)
	f.Remove(desktop)
	f.awaitResumed(a)

	before := len(f.calls(a))
	f.ReplayFrom(4*time.Second, 0, a, f.Start("sleep", "600").PID())
	f.Await("a lock", func() bool { return len(f.calls(a)) > before })
	f.AwaitOutput(`m1 +0 .* [1-9][0-9]%, \S+ +\d+%.* in use by its owner`, "members")
}

func TestAGuestThatCannotWakeIsGivenUpAfterParkFor(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.New(t, gputest.Card{MiB: 1000}))
	a, _ := f.guest("a", "")
	f.lend("m2", gputest.New(t, gputest.Card{}))
	f.Run("settings", "set", "owner_for=1s")
	f.ownerAppears(gputest.Process{MiB: 950, Busy: true})
	f.AwaitOutput("cannot wake to save", "why", "a")
	if len(f.Moves()) > 0 {
		t.Fatal("it was moved before park_for")
	}
	f.Run("settings", "set", "park_for=2s")
	f.AwaitRunning("a", "m2")
	if steps := f.calls(a); slices.Contains(steps, "Restore") || len(f.Witnessed("saved")) > 0 {
		t.Errorf("it was woken on a full card: %v", steps)
	}
	f.AwaitOutput("could not wake to save, and lost the ", "why", "a")
}

func TestAGuestWithNCCLIsAskedToSaveAndNeverLocked(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.New(t, gputest.Card{}))
	f.Apply("{kind: program, name: a, needs: {gpus: 1}, " +
		"command: [$GUEST, -gpu-dir, " + f.Root + ", -gpu, 100, -gpu-nccl]}")
	f.AwaitSighting("started", 1)
	f.ownerAppears(gputest.Process{MiB: 1000, Busy: true})
	f.AwaitSighting("saved", 1)
	if calls := f.Calls(); len(calls) > 0 {
		t.Errorf("the driver was called: %v", calls)
	}
}

func TestAnOlderDriverMeansSaveAndStop(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.NewOld(t, gputest.Card{}, gputest.Card{}))
	_, card := f.guest("a", "")
	contains(t, f.Run("members"), "m1 stops GPU guests instead of parking them")
	f.Run("settings", "set", "owner_for=1s")
	leave := f.ownerAppears(gputest.Process{Card: card, MiB: 1000, Busy: true})
	if saved, resumed := f.AwaitSighting("saved", 1), f.AwaitSighting("started", 2); resumed.Count != saved.Count {
		t.Errorf("it saved %+v and resumed %+v", saved, resumed)
	}
	if now := f.AwaitRunning("a", "m1").GetGpus(); int(now[0]) == card {
		t.Error("it started again on the owner's card")
	}

	leave()
	f.AwaitOutput("rests after", "members")
	f.Run("run", "--detach", "--no-ship", "--name", "next", "--gpus", "1", "--", "true")
	contains(t, f.Run("why", "next"), fmt.Sprintf("GPU %d rests after its owner's use", card), "is held by admin")
	f.Run("settings", "set", "gpu_rest=0s")
	f.Run("wait", "next")
}

func TestCardsAreHandedOutAndHeldTo(t *testing.T) {
	t.Parallel()
	m := gputest.New(t, gputest.Card{Model: "NVIDIA A10", MiB: 2000}, gputest.Card{}, gputest.Card{})
	f := newGPUFleet(t, m, "--gpus", "0-1")
	run := func(flags string, command ...string) (string, string, int) {
		return f.Try(slices.Concat([]string{"run", "--no-ship"}, strings.Fields(flags), []string{"--"}, command)...)
	}
	for flags, want := range map[string][]string{"": {""}, "--gpu-model h100": {m.UUID(1)},
		"--gpu-memory 1GiB --gpu-model t4|a10": {m.UUID(0)}, "--gpus 2": {m.UUID(0), m.UUID(1)}} {
		if stdout, stderr, _ := run(flags, "printenv", "CUDA_VISIBLE_DEVICES"); stdout != strings.Join(want, ",")+"\n" {
			t.Errorf("%s gave %q, want %q: %s", flags, stdout, want, stderr)
		}
	}
	guest := []string{harness.Guest(), "-gpu-dir", m.Root, "-gpu", "100"}
	for _, c := range []struct {
		flags, says string
		more        []string
		code        int
	}{
		{"--gpus 3", "has 2 suitable GPUs", nil, 1},
		{"--gpu-memory 50MiB --gpu-model a10", "used 100MiB of GPU 0 of m1 and was given 50MiB", nil, 137},
		{"--gpus 1", "used GPU 2 of m1, which it was not given", []string{"-gpu-card", m.UUID(2)}, 137},
		{"--gpus 1 --idle-timeout 1s", "left its GPU unused", []string{"-gpu-idle"}, 124},
		{"--gpus 1 --idle-timeout 2s --time 4s", "ran out of its time", nil, 124},
	} {
		if _, stderr, code := run(c.flags, slices.Concat(guest, c.more)...); code != c.code ||
			!strings.Contains(stderr, c.says) {
			t.Errorf("%s exited with %d: %s", c.flags, code, stderr)
		}
	}
	if _, stderr, code := f.Try("serve", "agent", "--name", "m2", "--gpus", "5"); code != 2 ||
		!strings.Contains(stderr, `"5" is not among`) {
		t.Errorf("an unknown card gave %d: %s", code, stderr)
	}
}

func TestOutsideMemoryIsSubtracted(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.New(t, gputest.Card{MiB: 2000}))
	leave := f.ownerAppears(gputest.Process{MiB: 1500, Graphics: true})
	f.AwaitOutput(`0%, 1\.\d+GiB`, "members")
	f.Run("run", "--detach", "--no-ship", "--name", "large", "--gpu-memory", "1GiB", "--", "true")
	f.Run("run", "--no-ship", "--gpu-memory", "200MiB", "--", "true")
	f.AwaitOutput(`GPU 0 has \d+MiB left`, "why", "large")
	leave()
	f.Run("wait", "large")
}

func TestASickCardStopsNoBeat(t *testing.T) {
	t.Parallel()
	f := newGPUFleet(t, gputest.New(t, gputest.Card{}, gputest.Card{}))
	_, card := f.guest("a", "")
	release := f.Hang("nvmlDeviceGetComputeRunningProcesses")
	f.AwaitOutput("does not answer", "members")
	beats, err := f.Bus().SubscribeSync(bus.Beat("m1"))
	f.Must(err)
	for range 2 {
		_, err := beats.NextMsgWithContext(t.Context())
		f.Must(err)
	}
	f.Run("run", "--no-ship", "--", "true")
	release()

	f.Run("settings", "set", "owner_for=1s")
	f.Fault(card)
	f.AwaitSighting("started", 2)
	if now := f.AwaitRunning("a", "m1").GetGpus(); int(now[0]) == card {
		t.Error("it started again on the sick card")
	}
	contains(t, f.Run("members"), "unhealthy")
}

func TestUpWakesAParkedGuestToSave(t *testing.T) {
	t.Parallel()
	m := gputest.New(t, gputest.Card{}, gputest.Card{})
	f := &gpuFleet{Fleet: harness.New(t), Machine: m, t: t}
	f.Fleet.Env = m.Env()
	up := f.Up(2, append([]string{"owner_for=1h"}, harness.Calm...)...)
	a, card := f.guest("a", ", pin: m1")
	f.AwaitOutput(`(?m)^m1 +0 .*\n^m2 +1 .*free`, "members")
	f.ownerAppears(gputest.Process{Card: card, MiB: 1000})
	f.awaitParked(a)
	if up.End(syscall.SIGINT); len(f.Witnessed("saved")) != 1 {
		t.Errorf("it did not save: %v", f.Witnessed())
	}
}
