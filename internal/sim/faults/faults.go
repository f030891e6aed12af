// Package faults runs a fleet through the faults that a seed draws, on virtual time,
// and checks its promises at every step.
//
// The decisions are the product's own: control.Step for the leaders, and package reconcile for the agents. What is
// modelled is the I/O around them: the bus and its store, disks, supervisors, guests, owners and users.
package faults

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime/debug"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
)

const (
	tick = 200 * time.Millisecond
	// DefaultLength is how long faults go on.
	DefaultLength = 90 * time.Second
	// settleWithin allows for a few back-offs, of a minute and doubling.
	settleWithin = 20 * time.Minute
	settledFor   = 2 * time.Second
	// LeastMembers leaves a group of two somewhere to go.
	LeastMembers = 3
)

// hasty shortens the timers, so that seconds show what minutes would.
var hasty = map[string]string{
	"lost_after": "10s", "move_timeout": "8s", "hold": "1s", "dwell": "3s", "owner_for": "2s", "preempt_after": "2s",
}

// Config describes one run.
type Config struct {
	Seed uint64
	// Members is drawn from the seed if it is zero.
	Members int
	For     time.Duration
	// Story is told every fault, request, event and start. It may be nil.
	Story io.Writer
}

// Result counts what happened in one run or many.
type Result struct {
	Faults    int `json:"faults"`
	Takeovers int `json:"takeovers"`
	// Placements counts the starts of guests.
	Placements int `json:"placements"`
	Tasks      int `json:"tasks"`
	// Setups counts the runs of setups, and Restores those of live processes that carried on from a dump.
	Setups   int `json:"-"`
	Restores int `json:"-"`
	// Moves counts those that began, and Voluntary those of them that the rebalancer chose.
	Moves     int `json:"moves"`
	Voluntary int `json:"voluntary"`
	Reverted  int `json:"reverted"`
	// Violations counts the runs that broke a promise. A run ends at its first.
	Violations      int      `json:"violations"`
	FirstViolations []string `json:"first_violations"`
}

type world struct {
	Result
	story    io.Writer
	rng      *rand.Rand
	now      time.Duration
	settings fleet.Settings

	bus     bus
	store   store
	leaders []*leader
	members []*member
	byName  map[string]*member
	users   users
	checks  checks
	// kept is the chunk store.
	kept map[string]kept
	// healing holds the ends of the faults that are under way.
	healing []healing
	calm    bool
	// successes are the runs that ended well, and decidedAt is when the commit in hand was decided on.
	successes []*run
	decidedAt time.Duration
}

// Run is one seed.
func Run(ctx context.Context, cfg Config) (result Result, err error) {
	w := newWorld(cfg)
	// The core panics on a broken invariant of its own, and the seed is as much wanted then.
	defer func() {
		if broken := recover(); broken != nil {
			w.say("%s", debug.Stack())
			w.violate("it panicked: %v", broken)
		}
		for _, m := range w.members {
			m.stopAgent()
		}
		result = w.Result
	}()
	for w.now < cfg.For && w.Violations == 0 && ctx.Err() == nil {
		w.inflict()
		w.tick()
	}
	w.heal()
	for since, end := w.now, w.now+settleWithin; w.now-since < settledFor && w.Violations == 0 &&
		ctx.Err() == nil; w.tick() {
		if why := w.unsettled(); why != "" && w.now >= end {
			w.violate("the fleet has not settled: %s", why)
		} else if why != "" {
			since = w.now
		}
	}
	return w.Result, ctx.Err()
}

func newWorld(cfg Config) *world {
	w := &world{
		story: cfg.Story, rng: rand.New(rand.NewPCG(cfg.Seed, 0)), byName: map[string]*member{}, kept: map[string]kept{},
		checks: newChecks(),
	}
	w.settings, _ = fleet.DefaultSettings().With(hasty) // The leader would refuse them too.
	w.store = newStore()
	w.leaders = []*leader{{world: w, name: "a"}, {world: w, name: "b"}}
	drawn := LeastMembers + w.rng.IntN(2)
	if cfg.Members == 0 {
		cfg.Members = drawn
	}
	for i := range cfg.Members {
		m := newMember(w, fmt.Sprint("m", i+1))
		w.members, w.byName[m.name] = append(w.members, m), m
	}
	w.users = newUsers(w)
	return w
}

func (w *world) tick() {
	w.now += tick
	w.endFaults()
	for _, m := range w.members {
		m.tick()
	}
	w.checkExclusive()
	w.users.tick()
	w.bus.deliver(w.now)
	for _, l := range w.leaders {
		l.tick()
	}
	w.bus.deliver(w.now)
}

func (w *world) say(format string, args ...any) {
	if w.story != nil {
		// The result says whether the run passed.
		_, _ = fmt.Fprintf(w.story, "%7.1f  %s\n", w.now.Seconds(), fmt.Sprintf(format, args...))
	}
}

func (w *world) violate(format string, args ...any) {
	if w.Violations == 0 {
		w.Violations, w.FirstViolations = 1, []string{"at " + units.Seconds(w.now) + ", " + fmt.Sprintf(format, args...)}
	}
}

func (w *world) chance(p float64) bool { return p > 0 && w.rng.Float64() < p }

func (w *world) upTo(most time.Duration) time.Duration {
	return time.Duration(w.rng.Int64N(int64(most)))
}

func oneOf[T any](w *world, choices ...T) T { return choices[w.rng.IntN(len(choices))] }
