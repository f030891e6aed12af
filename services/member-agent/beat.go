//go:build linux

package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"

	goruntime "runtime"
)

const (
	soonAfter = 20 * time.Millisecond
	// beatsInFlight lets news go out while an earlier beat waits for a commit.
	beatsInFlight = 8
)

// beats is how far the agent has got in telling the leader what is true here.
type beats struct {
	// leased is raised by each answer that renews the lease.
	atOnce, inTurn, leased wake.Signal
	soon                   atomic.Bool
	count                  atomic.Uint64
	// addressedAt is when the machine's addresses were last read, by the one goroutine that composes beats.
	addressedAt time.Duration

	mu       sync.Mutex
	repeater reconcile.Repeater
	retries  reconcile.Retries
}

// Tell asks for a beat.
func (a *agent) Tell(urgency reconcile.Urgency) {
	switch b := &a.beats; {
	case urgency == reconcile.AtOnce:
		b.atOnce.Raise()
	case urgency == reconcile.InTurn:
		b.inTurn.Raise()
	case !b.soon.Swap(true):
		time.AfterFunc(soonAfter, func() { b.soon.Store(false); b.inTurn.Raise() })
	}
}

func (a *agent) keepBeating(ctx context.Context) {
	var inFlight sync.WaitGroup
	defer inFlight.Wait()
	run, facts, slots, answered := rand.Text(), a.findFacts(ctx), make(chan struct{}, beatsInFlight), wake.New()
	for {
		select {
		case slots <- struct{}{}:
		case <-ctx.Done():
			return
		}
		beat := &pb.Beat{Run: run, Number: a.beats.count.Add(1), Facts: a.currentFacts(facts)}
		beat.Layers = a.runtime.Layers.Cache.Held()
		a.member.Describe(beat)
		composedAt := proc.Now()
		inFlight.Go(func() {
			defer answered.Raise()
			defer func() { <-slots }()
			if wait, again := a.send(ctx, beat, composedAt); again && bus.Pause(ctx, wait) {
				a.Tell(reconcile.AtOnce)
			}
		})
		if !a.beats.awaitNews(ctx, answered, func() bool { return len(slots) == 0 }) {
			return
		}
	}
}

// awaitNews lets subtasks' news gather while an earlier beat waits for its commit, since the leader could do nothing
// with it sooner.
func (b *beats) awaitNews(ctx context.Context, answered wake.Signal, idle func() bool) bool {
	for tick := time.After(wake.Next(fleet.BeatEvery)); ; {
		var inTurn wake.Signal
		if idle() {
			inTurn = b.inTurn
		}
		select {
		case <-answered:
			continue
		case <-inTurn:
		case <-tick:
		case <-b.atOnce:
		case <-ctx.Done():
			return false
		}
		select {
		case <-b.inTurn:
		default:
		}
		return true
	}
}

// findFacts returns those that hold for as long as the agent runs.
func (a *agent) findFacts(ctx context.Context) *pb.Facts {
	facts := &pb.Facts{
		Cpus: units.CPUs(a.CPUs), Cores: uint32(len(a.CPUs)), MemoryBytes: a.MemoryBytes, OpenFiles: proc.MostFiles(),
		Labels: map[string]string{"arch": goruntime.GOARCH}, Release: a.Release, Owner: a.Owner, Enrolled: a.Enrolled,
		Confinement: a.runtime.Users.Confinement, Instance: a.instance.id, Machine: a.instance.machine, Address: "127.0.0.1",
	}
	maps.Copy(facts.Labels, a.Labels)
	facts.Architecture, facts.Libc = goruntime.GOARCH, layers.Libc(ctx)
	facts.Cgroups, facts.CpuWeight = proc.Cgroups()
	facts.Processor, facts.CoreSpeed, facts.PortRange = a.speed().GetProcessor(), a.speed().GetCoreSpeed(), a.PortRange
	if name := new(unix.Utsname); unix.Uname(name) == nil {
		facts.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	return facts
}

// currentFacts adds those that change. It notes in known the machine's addresses, and the one from which the bus was
// last reached.
func (a *agent) currentFacts(known *pb.Facts) *pb.Facts {
	if host, _, err := net.SplitHostPort(a.control.LocalAddr()); err == nil {
		known.Address = host
	}
	// Brief subtasks cause hundreds of beats a second.
	if now := proc.Now(); now-a.beats.addressedAt > fleet.BeatEvery/2 {
		known.Addresses, a.beats.addressedAt = network.MachineAddresses(), now
	}
	facts := proto.CloneOf(known)
	a.enforcer.Describe(facts)
	facts.Address = cmp.Or(a.Labels["address"], known.GetAddress())
	facts.Restoring, facts.FixedPaths = a.runtime.CRIU.Facts(), a.runtime.FixedPaths()
	facts.NoLayers, facts.NoImageDriver = a.runtime.CannotShowLayers(), a.noImageDriver(len(facts.GetGpus()))
	facts.Isolation, facts.SparesCores = a.supervisor.Isolation(), a.enforcer.SparesCores()
	_, facts.NoFuse = a.supervisor.Layers()
	if err := a.supervisor.Fault(); err != nil {
		facts.Fault = reconcile.Brief(err.Error())
	}
	return facts
}

// send says how soon to beat again, if no leader has answered.
func (a *agent) send(ctx context.Context, beat *pb.Beat, composedAt time.Duration) (wait time.Duration, again bool) {
	b := &a.beats
	b.mu.Lock()
	sent, crowded := b.repeater.Shorten(beat), b.repeater.Crowded()
	b.mu.Unlock()
	// Without a connection it goes on to fail as any beat does.
	if sent.GetQuiet() && bus.BeatQuietly(a.control, a.name, sent) == nil {
		return 0, false
	}
	asking, cancel := context.WithTimeout(ctx, reconcile.AnswerWithin)
	defer cancel()
	reply, err := bus.AskBeat(asking, a.control, a.name, sent, crowded)
	code := fleet.CodeOf(err)
	b.mu.Lock()
	b.repeater.Hear(reply, err)
	// Two beats can change places on their way, and a leader that has read neither keeps only the one that came last.
	if b.repeater.Answered(sent, err) || code == fleet.Conflict && sent.GetNumber() == b.count.Load() {
		b.atOnce.Raise()
	}
	wait, again = b.retries.After(err == nil || code != 0 || b.repeater.CanWait(sent))
	b.mu.Unlock()
	switch code {
	case fleet.Invalid:
		a.Log.Error("the leader refuses this member", "error", err)
	case fleet.Forbidden:
		a.expel(fmt.Errorf("%w: %w", ErrExpelled, err))
	case fleet.Duplicate:
		a.expel(errCopy)
	case fleet.TryLater:
		a.instance.toldWait.Do(func() { a.Log.Info(err.Error()) })
	}
	if err == nil {
		if a.accept(); a.member.Hear(reply, composedAt) {
			b.leased.Raise()
		}
	}
	return wait, again
}

// prompted takes the answer to a quiet beat. It renews no lease, since it does not say which beat it answers.
func (a *agent) prompted(reply *pb.BeatReply, err error) {
	a.beats.mu.Lock()
	again := a.beats.repeater.Prompted(err)
	a.beats.mu.Unlock()
	if again {
		a.Tell(reconcile.AtOnce)
	} else if reply.GetAssignment() != nil {
		a.member.Push(reply.GetAssignment())
	}
}

func (b *beats) quiet() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.repeater.Quiet()
}
