//go:build linux

// Package warden makes guests give way to a member's owner, and holds them to what they booked. It needs no bus.
//
// It remembers nothing that matters: how far a guest is parked is in the keeper's record, so a new agent carries on from there.
package warden

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const (
	measureEvery = time.Second
	againAfter   = time.Second
)

// Config ties a warden to its agent.
type Config struct {
	Member, Owner, Dir string
	// Driver is nil on a machine without GPUs. Cards that are not Lent are watched too, for guests that stray.
	Driver   gpu.Driver
	Lent     func(gpu.Card) bool
	Keeper   *supervisor.Client
	Standing func() owner.Standing
	// Has reports whether a guest's directory is still here. Filled is the disk that all of the member's files take.
	Has    func(directory string) bool
	Filled func() uint64
	// Changed is called when there is news for the leader or for a guest that waits to start. It must not block.
	Changed func()
	Log     *slog.Logger
}

// Warden watches over one member.
type Warden struct {
	Config
	cards  []*card
	wake   wake.Signal
	finder proc.Finder
	acting sync.WaitGroup
	// restoring lets one guest at a time take the room that it has found on a card.
	restoring sync.Mutex
	preparing sync.Once

	mu    sync.Mutex
	rest  time.Duration
	wards map[string]*ward
	// promised is host memory for the checkpoints that are under way.
	promised uint64
	measured measurement
	// evicted holds the directories whose guests have given way to a shortage that lasts.
	evicted map[string]eviction
	// stoppedForDisk holds those that have ever done so for disk, and overDisk the users who may start nothing.
	stoppedForDisk map[string]bool
	overDisk       fleet.Set
	// handbacks wait for the next sample.
	handbacks []*pb.Handback
}

// ward is what is known of one run besides its record. Times are on the boot clock.
type ward struct {
	busy                     bool
	actedAt, againAt, usedAt time.Duration
	// lingersAt is set while it is saving in the owner's way.
	lingersAt time.Duration
	handback  handback
}

// action is something to be done to one run. It may take long.
type action func(context.Context) error

// New makes a warden, which does nothing until Run.
func New(cfg Config) *Warden {
	w := &Warden{Config: cfg, wake: wake.New(), rest: fleet.DefaultSettings().GPURest, wards: map[string]*ward{}, evicted: map[string]eviction{}}
	w.stoppedForDisk = map[string]bool{}
	if cfg.Driver != nil {
		for _, c := range cfg.Driver.Cards() {
			w.cards = append(w.cards, &card{Card: c, lent: cfg.Lent(c), seen: map[int]sighting{}, readAt: proc.Now(), wake: wake.New()})
		}
	}
	return w
}

// Run returns once ctx has ended.
func (w *Warden) Run(ctx context.Context) {
	defer w.acting.Wait()
	for _, c := range w.cards {
		w.acting.Go(func() { w.watch(ctx, c) })
	}
	ticker := time.NewTicker(measureEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			w.measure()
		case <-w.wake:
		}
		w.round(ctx)
	}
}

// Review has every run looked at now.
func (w *Warden) Review() { w.wake.Raise() }

// RunsChanged is Review, if a run that has just started or stopped could need anything.
func (w *Warden) RunsChanged() {
	if s := w.Standing(); len(w.cards) > 0 || s.Withheld != "" || len(s.Users) > 0 {
		w.wake.Raise()
	}
}

// SetRest says how long a card rests after its owner has used it.
func (w *Warden) SetRest(rest time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.rest = rest
}

func living(run *pb.Run) bool { return !run.GetEnded() }

func keyOf(run *pb.Run) string { return run.GetLaunch().GetKey() }

func (w *Warden) round(ctx context.Context) {
	w.mu.Lock()
	defer w.mu.Unlock()
	// They are read under the lock, so that they are no older than the end of the last action.
	runs, current := w.Keeper.Runs(living)
	if !current {
		return
	}
	now, wards := proc.Now(), map[string]*ward{}
	for _, run := range runs {
		state := w.wards[keyOf(run)]
		if state == nil {
			state = &ward{usedAt: now}
			w.expect(ctx, run)
		}
		w.timeHandback(run, &state.handback, now)
		if wards[keyOf(run)] = state; state.busy || now < state.againAt {
			continue
		}
		if act := w.next(run, state, runs); act != nil {
			state.busy = true
			w.acting.Go(func() { w.finish(state, run, act(ctx)) })
		}
	}
	for key, state := range w.wards {
		if wards[key] == nil {
			w.endHandback(&state.handback, now, true)
		}
	}
	w.wards = wards
}

// expect gets ready for a new run: its cards are watched closely from now on, and the first parking does not wait for the driver to load.
func (w *Warden) expect(ctx context.Context, run *pb.Run) {
	for _, c := range w.cardsOf(run.GetLaunch().GetAllowance().GetGpus()) {
		c.wake.Raise()
		w.preparing.Do(func() {
			w.acting.Go(func() { _ = w.Driver.Prepare(ctx) }) // The parking that needs it says what is wrong.
		})
	}
}

func (w *Warden) finish(state *ward, run *pb.Run, err error) {
	w.mu.Lock()
	state.busy, state.actedAt, state.usedAt = false, proc.Now(), proc.Now()
	if err != nil {
		state.againAt = proc.Now() + againAfter
		w.Log.Warn("cannot park, wake or stop a guest", "run", keyOf(run), "error", err)
	}
	w.mu.Unlock()
	w.wake.Raise()
	w.Changed()
}

// next returns nil for a run that is as it should be.
func (w *Warden) next(run *pb.Run, state *ward, all []*pb.Run) action {
	parking, why := run.GetParking(), w.claim(run.GetLaunch().GetAllowance())
	wakeUp := func(ctx context.Context) error { return w.unpark(ctx, run, why != "") }
	if run.GetStopAt() != 0 {
		if why == "" {
			state.lingersAt = 0
		} else if state.lingersAt = cmp.Or(state.lingersAt, proc.Now()); proc.Now()-state.lingersAt > supervisor.SaveWithin && !run.GetKilled() {
			state.againAt = proc.Now() + againAfter
			return func(context.Context) error { return w.Keeper.End(&pb.StopRun{Key: keyOf(run), Kill: true}) }
		}
		if len(parking.GetGpuProcesses()) > 0 && w.fits(run, why != "") {
			return wakeUp
		}
		return nil
	}
	if _, evicted := w.evicted[run.GetLaunch().GetDirectory()]; supervisor.InCRIU(run) || run.GetHold() != nil && !evicted {
		return nil
	}
	if stop := w.offence(run, state, all); stop != nil {
		stop.Key = keyOf(run)
		return func(context.Context) error { return w.Keeper.End(stop) }
	}
	if why == "" && parking != nil {
		if w.fits(run, false) {
			return wakeUp
		}
		why = "its GPU memory no longer fits on its card"
	}
	if why != "" && (why != parking.GetWhy() || !parking.GetStill() || len(w.unparked(run)) > 0) {
		return func(ctx context.Context) error { return w.park(ctx, run, why) }
	}
	return nil
}

// claim says why the owner wants back what a run has, or returns "".
func (w *Warden) claim(has *pb.Allowance) string {
	standing := w.Standing()
	switch user := has.GetUser(); {
	case standing.Withheld != "":
		return w.Member + " " + standing.Withheld
	case len(standing.Users) > 0 && user != w.Owner && !slices.Contains(standing.Users, user):
		return w.Member + " is not lent to " + user
	}
	for _, c := range w.cardsOf(has.GetGpus()) {
		if why := c.claim(standing); why != "" {
			return w.name(c) + " " + why
		}
	}
	return ""
}

func (w *Warden) name(c *card) string { return fmt.Sprintf("GPU %d of %s", c.Index, w.Member) }

func (w *Warden) cardsOf(uuids []string) (cards []*card) {
	for _, c := range w.cards {
		if slices.Contains(uuids, c.UUID) {
			cards = append(cards, c)
		}
	}
	return cards
}

// unparked lists a run's processes that are on a card, and that no parking has taken in hand.
func (w *Warden) unparked(run *pb.Run) []int32 {
	pids := map[int32]bool{}
	for _, c := range w.cards {
		for _, p := range c.processes(proc.Tag(run.GetTag())) {
			if !slices.Contains(run.GetParking().GetGpuProcesses(), int32(p.PID)) && proc.Living(p.PID) {
				pids[int32(p.PID)] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(pids))
}
