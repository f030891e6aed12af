//go:build linux

package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	beatSoonAfter = 20 * time.Millisecond
	// beatsInFlight lets news go out while an earlier beat waits for a commit.
	beatsInFlight = 8
	// metaPerBeat keeps a beat within one message. Further plans wait their turn.
	metaPerBeat = 4 * fleet.MaxMetaBytes
)

func (a *agent) keepBeating(ctx context.Context) {
	var inFlight sync.WaitGroup
	defer inFlight.Wait()
	run, slots, answered := rand.Text(), make(chan struct{}, beatsInFlight), wake.New()
	ticker := time.NewTicker(fleet.BeatEvery)
	defer ticker.Stop()
	var retries reconcile.Retries
	for {
		select {
		case slots <- struct{}{}:
		case <-ctx.Done():
			return
		}
		beat := a.compose(run, a.beats.Add(1))
		// A guest's last words reach the log before the leader can start its successor.
		if a.isAccepted() {
			a.shipper.shipEnded()
		}
		inFlight.Go(func() {
			defer answered.Raise()
			defer func() { <-slots }()
			heard := a.send(ctx, beat)
			a.repeating.Lock()
			wait, again := retries.After(heard)
			a.repeating.Unlock()
			if again && bus.Pause(ctx, wait) {
				a.beatNow.Raise()
			}
		})
		if !a.awaitNews(ctx, ticker.C, answered, func() bool { return len(slots) == 0 }) {
			return
		}
	}
}

// awaitNews lets subtasks' news gather while an earlier beat waits for its commit, since the leader could do nothing with it sooner.
func (a *agent) awaitNews(ctx context.Context, tick <-chan time.Time, answered wake.Signal, idle func() bool) bool {
	for {
		var inTurn wake.Signal
		if idle() {
			inTurn = a.beatInTurn
		}
		select {
		case <-answered:
			continue
		case <-inTurn:
		case <-tick:
		case <-a.beatNow:
		case <-ctx.Done():
			return false
		}
		select {
		case <-a.beatInTurn:
		default:
		}
		return true
	}
}

// beatSoon lets news that nothing waits for share a beat.
func (a *agent) beatSoon() {
	if !a.beatDue.Swap(true) {
		time.AfterFunc(beatSoonAfter, func() {
			a.beatDue.Store(false)
			a.beatInTurn.Raise()
		})
	}
}

type composed struct {
	*pb.Beat
	at time.Duration
}

func (a *agent) findFacts() *pb.Facts {
	facts := &pb.Facts{
		Cpus: units.CPUs(a.CPUs), Cores: uint32(len(a.CPUs)), MemoryBytes: a.MemoryBytes, Labels: map[string]string{"arch": runtime.GOARCH},
		Release: a.Release, Owner: a.Owner, Confinement: a.confinement, Enrolled: a.Enrolled, OpenFiles: proc.MostFiles(),
	}
	facts.Instance, facts.Machine = a.instance.id, a.instance.machine
	maps.Copy(facts.Labels, a.Labels)
	facts.Cgroups, facts.CpuWeight = proc.Cgroups()
	if name := new(unix.Utsname); unix.Uname(name) == nil {
		facts.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	return facts
}

// address is the label of that name, or else the one from which this machine last reached the bus.
func (a *agent) address() string {
	if host, _, err := net.SplitHostPort(a.control.LocalAddr()); err == nil {
		a.reachedFrom = host
	}
	return cmp.Or(a.Labels["address"], a.reachedFrom, "127.0.0.1")
}

func (a *agent) compose(run string, number uint64) composed {
	beat := &pb.Beat{Run: run, Number: number, Facts: proto.CloneOf(a.facts)}
	a.warden.Describe(beat.Facts)
	beat.Facts.Address, beat.Facts.Restoring = a.address(), a.support.Facts()
	beat.Facts.FixedPaths = a.fixedPaths()
	if err := a.keeper.Fault(); err != nil {
		beat.Facts.Fault = brief(err.Error())
	}
	a.mu.Lock()
	beat.Applied, beat.Lease = a.applied, durationpb.New(a.lease.Length)
	a.mu.Unlock()
	a.addHoldings(beat)
	metas := 0
	for _, w := range slices.SortedFunc(slices.Values(a.allWorkers()), func(a, b *worker) int { return cmp.Compare(a.name, b.name) }) {
		report := w.report()
		if metas += len(report.GetOutcome().GetMeta()); metas > metaPerBeat && report.GetOutcome().GetMeta() != "" {
			report.Phase, report.Outcome = pb.Phase_PHASE_PREPARING, nil
		}
		if report != nil {
			beat.Reports = append(beat.Reports, report)
		}
	}
	return composed{beat, proc.Now()}
}

// send reports whether a leader answered.
func (a *agent) send(ctx context.Context, beat composed) bool {
	asking, cancel := context.WithTimeout(ctx, reconcile.AnswerWithin)
	defer cancel()
	reply := &pb.BeatReply{}
	a.repeating.Lock()
	sent := a.repeater.Shorten(beat.Beat)
	a.repeating.Unlock()
	err := bus.Request(asking, a.control, bus.Beat(a.name), sent, reply)
	a.repeating.Lock()
	// Two beats can change places on their way, and a leader that has read neither keeps only the one that came last.
	overtaken := fleet.CodeOf(err) == fleet.Conflict && sent.GetNumber() == a.beats.Load()
	if a.repeater.Answered(sent, err) || overtaken {
		a.beatNow.Raise()
	}
	a.repeating.Unlock()
	switch fleet.CodeOf(err) {
	case fleet.Invalid:
		a.Log.Error("the leader refuses this member", "error", err)
	case fleet.Forbidden:
		a.expel(fmt.Errorf("%w: %w", ErrExpelled, err))
	case fleet.Duplicate:
		a.expel(errCopy)
	case fleet.TryLater:
		a.instance.toldWait.Do(func() { a.Log.Info(err.Error()) })
	}
	if err != nil {
		return fleet.CodeOf(err) != 0
	}
	a.accept()
	if a.lineage.hear(reply.GetMark()) {
		a.beatNow.Raise()
	}
	if reply.GetAssignment() != nil {
		a.offer(reply.GetAssignment())
	}
	a.renew(reply, beat.at)
	return true
}

// renew extends the lease of the guests that the leader still knows to be here.
func (a *agent) renew(reply *pb.BeatReply, sentAt time.Duration) {
	a.mu.Lock()
	lapsed := !a.lease.Good(proc.Now())
	if !a.lease.Renew(reply, a.applied, sentAt) {
		a.mu.Unlock()
		return
	}
	until := a.lease.Until
	runs, _ := a.keeper.Runs(func(run *pb.Run) bool { return living(run) && run.GetLaunch().GetLeaseUntil() != 0 })
	var keys []string
	for _, run := range runs {
		if a.workers[run.GetLaunch().GetDirectory()].goalFor(run.GetLaunch().GetAttempt()) != pb.Goal_GOAL_UNSPECIFIED {
			keys = append(keys, run.GetLaunch().GetKey())
		}
	}
	a.mu.Unlock()
	a.known.Raise()
	if len(keys) > 0 {
		_ = a.keeper.Renew(keys, until) // The next beat renews it, and a keeper that is gone has taken the guest with it.
	}
	if lapsed {
		a.rouse()
	}
}

// leaseFor returns the lease on which an attempt may start, or 0. The order is checked under the same
// lock as the lease is read, so a lease that came with a newer assignment cannot cover an order that it withdrew.
func (a *agent) leaseFor(w *worker, attempt uint32) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.lease.Good(proc.Now()) || w.goalFor(attempt) != pb.Goal_GOAL_RUN {
		return 0
	}
	return a.lease.Until
}
