//go:build linux

package enforce

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/ptrace"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const (
	// holdWithin is the longest that a process of the owner's is ever made to wait.
	holdWithin = time.Minute
	// arrivesWithin is how long cards stay empty for a process that has opened them. One that only asked whether there is
	// a GPU, and comes much later, opens its card again then. choosesWithin is for the others, once it is on one.
	arrivesWithin, choosesWithin = 10 * time.Second, 2 * time.Second
	attendEvery                  = 20 * time.Millisecond
	// A look goes through every process's descriptors, so a stream of opens gets only a part of a core.
	restPerLook, longestRest = 4, 200 * time.Millisecond
)

// looksAgain follow an open, since the kernel tells of one just before the descriptor shows.
var looksAgain = []time.Duration{50 * time.Millisecond, time.Second}

// arrivals notices a process of the owner's as it opens a card, which is before the driver lists it. It claims the card
// at once, and holds the process until the guests' memory is off it.
type arrivals struct {
	e    *Enforcer
	wake wake.Signal
	// known belongs to the goroutine that looks. Unless it is current, opens may have gone by unseen.
	known   map[int]*opener
	current bool
}

// opener is a process of the owner's that is ready to compute.
type opener struct {
	pid   int
	birth string
	opens map[string]int

	// The rest are under the enforcer's lock. It is expected on its cards until a time.
	cards []*card
	until time.Duration
	// spared is set once it has waited for as long as any process may.
	spared bool
}

func (a *arrivals) run(ctx context.Context) {
	a.e.acting.Go(func() {
		if err := a.e.driver.WatchOpens(ctx, a.wake.Raise); err != nil {
			a.e.Log.Warn("the owner is noticed only once they are on a GPU", "error", err)
		}
	})
	for pauses := looksAgain; ; {
		var again <-chan time.Time
		if len(pauses) > 0 {
			again = time.After(pauses[0])
		}
		select {
		case <-ctx.Done():
			return
		case <-a.wake:
			pauses = looksAgain
		case <-again:
			pauses = pauses[1:]
		}
		began := time.Now()
		a.look(ctx)
		bus.Pause(ctx, min(restPerLook*time.Since(began), longestRest))
	}
}

// look costs the owner nothing unless a guest has a card.
func (a *arrivals) look(ctx context.Context) {
	stirred := a.takeStirred()
	if runs, _ := a.e.Supervisor.Runs(func(run *pb.Run) bool {
		return reconcile.Living(run) && len(run.GetLaunch().GetAllowance().GetGpus()) > 0
	}); len(runs) == 0 {
		a.current = false
		return
	}
	processes, _ := procfs.AllProcs() // Then the driver's list will have to do.
	slices.SortFunc(processes, func(p, q procfs.Proc) int { return q.PID - p.PID })
	known := map[int]*opener{}
	// The newest are the likeliest, and every moment counts.
	for _, process := range processes {
		pid := process.PID
		if proc.TagOf(pid) != 0 {
			continue
		}
		opens := a.e.driver.Opener(pid)
		if opens == nil || proc.OfGuest(pid) {
			continue
		}
		o := a.known[pid]
		if birth := proc.Birth(pid); o == nil || o.birth != birth {
			o = &opener{pid: pid, birth: birth}
		}
		if _, started := proc.Named(pid); !a.current && time.Since(started) > arrivesWithin {
			o.opens = opens
		}
		a.expect(ctx, o, opens, stirred[pid])
		o.opens, known[pid] = opens, o
	}
	a.known, a.current = known, true
}

// takeStirred gives, by process, the cards on which it has begun to compute since the last call. That is the only sign
// of a process in a container, whose nodes are not the ones that are watched, and of a notebook that wakes.
func (a *arrivals) takeStirred() map[int][]*card {
	a.e.mu.Lock()
	defer a.e.mu.Unlock()
	stirred := map[int][]*card{}
	for _, c := range a.e.cards() {
		for pid, s := range c.seen {
			if s.stirred {
				s.stirred = false
				c.seen[pid], stirred[pid] = s, append(stirred[pid], c)
			}
		}
	}
	return stirred
}

// expect claims the cards that a process is about to use. Which a new one will choose cannot be told, so that is all
// that it may.
func (a *arrivals) expect(ctx context.Context, o *opener, opens map[string]int, stirred []*card) {
	a.e.mu.Lock()
	defer a.e.mu.Unlock()
	attended := len(o.cards) > 0
	for _, c := range a.e.cards() {
		count, mayUse := opens[c.UUID]
		opened := mayUse && (o.opens == nil || count > o.opens[c.UUID]) && !c.seen[o.pid].computes
		if !c.lent || !opened && !slices.Contains(stirred, c) {
			continue
		}
		if o.until, c.arrivedAt = proc.Now()+arrivesWithin, proc.Now(); !slices.Contains(o.cards, c) {
			o.cards = append(o.cards, c)
			c.expected++
			c.wake.Raise()
			a.e.wake.Raise()
		}
	}
	if !attended && len(o.cards) > 0 {
		a.e.acting.Go(func() { a.attend(ctx, o) })
	}
}

// attend holds a process whenever guests are in its way, until it has arrived or is no longer expected.
func (a *arrivals) attend(ctx context.Context, o *opener) {
	for left := holdWithin; a.stillExpected(o) && ctx.Err() == nil; bus.Pause(ctx, attendEvery) {
		if cards := a.holdsFor(o); len(cards) > 0 && left > 0 {
			began := proc.Now()
			err := a.hold(ctx, o, cards, left)
			if left -= proc.Now() - began; err != nil {
				left = 0
			}
		}
	}
}

// stillExpected gives up a process's cards, if it is not.
func (a *arrivals) stillExpected(o *opener) bool {
	alive := proc.Birth(o.pid) == o.birth
	a.e.mu.Lock()
	defer a.e.mu.Unlock()
	switch now := proc.Now(); {
	case len(a.occupied(o)) > 0:
		o.until = now + arrivesWithin
	case slices.ContainsFunc(o.cards, func(c *card) bool { return c.lists(o.pid) }):
		o.until = min(o.until, now+choosesWithin)
	}
	if alive && proc.Now() < o.until {
		return true
	}
	for _, c := range o.cards {
		c.expected--
		c.wake.Raise()
	}
	o.cards = nil
	return false
}

// occupied gives the numbers of a process's cards on which this member's guests have memory.
func (a *arrivals) occupied(o *opener) (indexes []uint32) {
	ours := supervisor.Tag(a.e.Supervisor.Dir)
	for _, c := range o.cards {
		if !c.silent() && c.bytes(func(tag proc.Tag) bool { return tag.Guest() && tag.Supervisor() == ours }) > 0 {
			indexes = append(indexes, uint32(c.Index))
		}
	}
	return indexes
}

// holdsFor gives the cards for which a process is to wait.
func (a *arrivals) holdsFor(o *opener) []uint32 {
	a.e.mu.Lock()
	defer a.e.mu.Unlock()
	if o.spared || a.e.Standing().NoHold {
		return nil
	}
	return a.occupied(o)
}

// hold returns once the process goes on, and tells the owner what became of it.
func (a *arrivals) hold(ctx context.Context, o *opener, cards []uint32, most time.Duration) error {
	name, _ := proc.Named(o.pid)
	began := time.Now()
	holding, letGo := context.WithCancel(ctx)
	defer letGo()
	a.e.acting.Go(func() {
		defer letGo()
		for len(a.holdsFor(o)) > 0 {
			if !bus.Pause(holding, attendEvery) {
				return
			}
		}
	})
	held, err := ptrace.Hold(holding, o.pid, o.birth, most)
	record := &pb.HeldProcess{
		Command: strings.ToValidUTF8(name, "?"), Pid: uint32(o.pid), Gpus: cards, Started: timestamppb.New(began),
		Time: durationpb.New(time.Since(began)),
	}
	a.e.mu.Lock()
	o.spared = errors.Is(err, ptrace.ErrTooLong)
	silent := slices.ContainsFunc(o.cards, (*card).silent)
	a.e.mu.Unlock()
	switch {
	case !held && (err == nil || errors.Is(err, ptrace.ErrSignalled)):
		return err
	case !held && errors.Is(err, ptrace.ErrTooLong):
		record.Time, record.Outcome = durationpb.New(0), "not held, as something else was tracing it"
	case !held:
		record.Time, record.Outcome = durationpb.New(0), "not held, as "+reconcile.Brief(err.Error())
	case errors.Is(err, ptrace.ErrTooLong):
		record.Outcome = "let go, though guests had not left within " + units.Duration(holdWithin)
	case err != nil:
		record.Outcome = "let go, as " + reconcile.Brief(err.Error())
	case ctx.Err() != nil:
		record.Outcome = "let go, as the agent stopped"
	case a.e.Standing().NoHold:
		record.Outcome = "let go, as holding was turned off"
	case silent:
		record.Outcome = "let go, as the GPU did not answer"
	default:
		record.Outcome = "went on once guests had left"
	}
	a.e.Held(record)
	return err
}
