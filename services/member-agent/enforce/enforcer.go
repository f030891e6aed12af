//go:build linux

// Package enforce makes guests give way to a member's owner, and holds them to what they booked. It needs no bus.
//
// How far a guest is parked is in the supervisor's record, so a new agent carries on from there.
package enforce

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/wake"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const (
	measureEvery = time.Second
	againAfter   = time.Second
)

// Config ties an enforcer to its agent.
type Config struct {
	Member, Owner, Dir string
	// OpenDriver returns nil on a machine without GPUs. Cards that are not Lent are watched too, for guests that stray.
	OpenDriver func(context.Context) (gpu.Driver, error)
	Lent       func(gpu.Card) bool
	Supervisor *supervisor.Client
	Standing   func() owner.Standing
	// Has reports whether a guest's directory is still here. Filled is the disk that all of the member's files take.
	Has    func(directory string) bool
	Filled func() uint64
	// Changed is called when there is news for the leader or for a guest that waits to start. It must not block.
	Changed func()
	// Found is given the lent cards when more have appeared, and Held each wait of a process of the owner's.
	Found func(cards []int)
	Held  func(*pb.HeldProcess)
	Log   *slog.Logger
}

// Enforcer watches over one member.
type Enforcer struct {
	Config
	*inventory
	Shortages *Shortages
	arrivals  arrivals
	wake      wake.Signal
	acting    sync.WaitGroup
	// restoring lets one guest at a time take the room that it has found on a card.
	restoring sync.Mutex
	preparing sync.Once
	throttle  throttle

	mu     sync.Mutex
	rest   time.Duration
	states map[string]*runState
	// promised is host memory for the checkpoints that are under way.
	promised uint64
	// handbacks wait for the next sample.
	handbacks []*pb.Handback
}

// runState is what is known of one run besides its record. Times are on the boot clock.
type runState struct {
	busy                     bool
	actedAt, againAt, usedAt time.Duration
	// lingersAt is set while it is saving in the owner's way.
	lingersAt time.Duration
	handback  handback
}

// action is something to be done to one run. It may take long.
type action func(context.Context) error

// New makes an enforcer, which finds the cards and otherwise does nothing until Run.
func New(ctx context.Context, cfg Config) *Enforcer {
	e := &Enforcer{Config: cfg, wake: wake.New(), rest: fleet.DefaultSettings().GPURest, states: map[string]*runState{}}
	e.Shortages = &Shortages{
		Config: cfg, review: e.Review, evicted: map[string]eviction{}, stoppedForDisk: map[string]bool{},
	}
	e.inventory, e.arrivals = newInventory(cfg), arrivals{e: e, wake: wake.New()}
	e.discover(ctx)
	return e
}

// Run returns once ctx has ended.
func (e *Enforcer) Run(ctx context.Context) {
	defer e.acting.Wait()
	var first sync.Once
	e.acting.Go(func() {
		e.keepFinding(ctx, func(c *card) {
			e.acting.Go(func() { e.watch(ctx, c) })
			first.Do(func() {
				e.acting.Go(func() { e.arrivals.run(ctx) })
				e.acting.Go(func() { e.keepRecord(ctx) })
			})
		})
	})
	for due := time.After(wake.Next(measureEvery)); ; {
		select {
		case <-ctx.Done():
			return
		case <-due:
			due = time.After(wake.Next(measureEvery))
			e.Shortages.measure()
		case <-e.wake:
		}
		e.round(ctx)
	}
}

// Review has every run looked at now.
func (e *Enforcer) Review() { e.wake.Raise() }

// RunsChanged is Review, if a run that has just started or stopped could need anything.
func (e *Enforcer) RunsChanged() {
	if s := e.Standing(); len(e.cards()) > 0 || s.Withheld != "" || len(s.Users) > 0 || len(s.Evicted) > 0 {
		e.wake.Raise()
	}
}

// SetRest says how long a card rests after its owner has used it.
func (e *Enforcer) SetRest(rest time.Duration) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.rest = rest
}

func (e *Enforcer) round(ctx context.Context) {
	e.mu.Lock()
	defer e.mu.Unlock()
	// They are read under the lock, so that they are no older than the end of the last action.
	runs, current := e.Supervisor.Runs(reconcile.Living)
	if !current {
		return
	}
	now, states := proc.Now(), map[string]*runState{}
	for _, run := range runs {
		state := e.states[reconcile.KeyOf(run)]
		if state == nil {
			state = &runState{usedAt: now}
			e.expect(ctx, run)
		}
		e.timeHandback(run, &state.handback, now)
		if states[reconcile.KeyOf(run)] = state; state.busy || now < state.againAt {
			continue
		}
		if act := e.next(run, state, runs); act != nil {
			state.busy = true
			e.acting.Go(func() { e.finish(state, run, act(ctx)) })
		}
	}
	for key, state := range e.states {
		if states[key] == nil {
			e.endHandback(&state.handback, now, true)
		}
	}
	e.states = states
}

// expect gets ready for a new run: its cards are watched closely from now on, and the first parking does not wait for
// the driver to load.
func (e *Enforcer) expect(ctx context.Context, run *pb.Run) {
	for _, c := range e.cardsOf(run.GetLaunch().GetAllowance().GetGpus()) {
		c.wake.Raise()
		e.arrivals.wake.Raise()
		e.preparing.Do(func() {
			e.acting.Go(func() { _ = e.driver.Prepare(ctx) }) // The parking that needs it says what is wrong.
		})
	}
}

func (e *Enforcer) finish(state *runState, run *pb.Run, err error) {
	e.mu.Lock()
	state.busy, state.actedAt, state.usedAt = false, proc.Now(), proc.Now()
	if err != nil {
		state.againAt = proc.Now() + againAfter
		e.Log.Warn("cannot park, wake or stop a guest", "run", reconcile.KeyOf(run), "error", err)
	}
	e.mu.Unlock()
	e.wake.Raise()
	e.Changed()
}

// next returns nil for a run that is as it should be.
func (e *Enforcer) next(run *pb.Run, state *runState, all []*pb.Run) action {
	parking, why := run.GetParking(), e.claimOn(run)
	wakeUp := func(ctx context.Context) error { return e.unpark(ctx, run, why != "") }
	if run.GetStopAt() != 0 {
		if why == "" {
			state.lingersAt = 0
		} else if state.lingersAt = cmp.Or(state.lingersAt, proc.Now()); proc.Now()-state.lingersAt > supervisor.SaveWithin &&
			!run.GetKilled() {
			state.againAt = proc.Now() + againAfter
			return func(context.Context) error {
				return e.Supervisor.End(&pb.StopRun{Key: reconcile.KeyOf(run), Kill: true})
			}
		}
		if len(parking.GetGpuProcesses()) > 0 && e.fits(run, why != "") {
			return wakeUp
		}
		return nil
	}
	evicted := e.Shortages.hold(run.GetLaunch().GetDirectory(), "").Kind == reconcile.Evicted
	if supervisor.InCRIU(run) || run.GetHold() != nil && !evicted {
		return nil
	}
	if stop := e.offence(run, state, all); stop != nil {
		stop.Key = reconcile.KeyOf(run)
		return func(context.Context) error { return e.Supervisor.End(stop) }
	}
	if why == "" && parking != nil {
		if e.fits(run, false) {
			return wakeUp
		}
		why = "its GPU memory no longer fits on its card"
	}
	if why != "" && (why != parking.GetWhy() || !parking.GetStill() || len(e.unparked(run)) > 0) {
		return func(ctx context.Context) error { return e.park(ctx, run, why) }
	}
	return nil
}

// claimOn says why the owner wants back what a run has, or returns "".
func (e *Enforcer) claimOn(run *pb.Run) string {
	return e.claim(run.GetLaunch().GetDirectory(), run.GetLaunch().GetAllowance())
}

func (e *Enforcer) claim(directory string, has *pb.Allowance) string {
	standing := e.Standing()
	switch user := has.GetUser(); {
	case standing.Withheld != "":
		return e.Member + " " + standing.Withheld
	case len(standing.Users) > 0 && user != e.Owner && !slices.Contains(standing.Users, user):
		return e.Member + " is not lent to " + user
	// A directory's name begins with the id of its placement, and so with that of its work.
	case slices.ContainsFunc(standing.Evicted, func(work string) bool { return strings.HasPrefix(directory, work+".") }):
		return "the owner of " + e.Member + " has sent it away"
	}
	for _, c := range e.cardsOf(has.GetGpus()) {
		if why := c.claim(standing); why != "" {
			return e.name(c) + " " + why
		}
	}
	return ""
}

func (e *Enforcer) name(c *card) string { return fmt.Sprintf("GPU %d of %s", c.Index, e.Member) }

// unparked lists a run's processes that are on a card, and that no parking has taken in hand.
func (e *Enforcer) unparked(run *pb.Run) []int32 {
	pids := map[int32]bool{}
	for _, c := range e.cards() {
		for _, p := range c.processes(proc.Tag(run.GetTag())) {
			if !slices.Contains(run.GetParking().GetGpuProcesses(), int32(p.PID)) && proc.Living(p.PID) {
				pids[int32(p.PID)] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(pids))
}
