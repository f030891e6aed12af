package faults

import (
	"slices"
	"time"

	"github.com/sublet/sublet/services/member-agent/reconcile"
)

// A fault begins every few seconds in a fleet of the least size, and more often in a larger one.
const faultEvery = 3 * time.Second

type healing struct {
	at   time.Duration
	heal func()
}

// during raises a count for as long as a fault lasts.
func during(count *int) (heal func()) {
	*count++
	return func() { *count-- }
}

// Each fault returns what ends it, or nil.
var memberFaults = []struct {
	name   string
	strike func(*member) func()
}{
	{"is cut off", func(m *member) func() { return during(&m.cut) }},
	{"sleeps", func(m *member) func() { return during(&m.asleep) }},
	{"loses power", func(m *member) func() { m.losePower(); return during(&m.off) }},
	{"loses its agent", func(m *member) func() { m.stopAgent(); return during(&m.agentless) }},
	{"has its agent restarted", func(m *member) func() { m.stopAgent(); return nil }},
	{"loses its supervisor", func(m *member) func() { m.loseSupervisor(); return nil }},
	{"fills its disk", func(m *member) func() { return during(&m.full) }},
	{"is reclaimed", func(m *member) func() { return during(&m.reclaimed) }},
	{"is loaded by its owner", func(m *member) func() { return during(&m.loaded) }},
	{"has a guest crash", func(m *member) func() {
		if r := m.drawGuest(); r != nil {
			m.exit(r, 1)
		}
		return nil
	}},
	{"is short of memory", func(m *member) func() {
		r := m.drawGuest()
		if r == nil {
			return nil
		}
		m.evicted.Add(r.dir.name)
		return func() { delete(m.evicted, r.dir.name) }
	}},
}

var fleetFaults = []struct {
	name   string
	strike func(*leader) func()
}{
	{"is killed", (*leader).kill},
	{"is cut off", func(l *leader) func() { return during(&l.cut) }},
	{"is frozen", func(l *leader) func() { l.freeze(); return nil }},
	{"will have trouble at its next commit",
		func(l *leader) func() { l.mishap = 1 + mishap(l.rng.IntN(int(mishaps)-1)); return nil }},
	{"has its clock stepped", func(l *leader) func() { l.wallError = l.upTo(48*time.Hour) - 24*time.Hour; return nil }},
	{"finds the bus away", func(l *leader) func() { return during(&l.bus.away) }},
	{"finds the bus losing, delaying and repeating messages", func(l *leader) func() { return during(&l.bus.rough) }},
}

// spell is mostly short of lost_after, and sometimes well beyond it.
func (w *world) spell() time.Duration {
	lost := w.settings.LostAfter
	return tick + w.upTo(oneOf(w, lost/2, lost/2, lost, 3*lost))
}

func (w *world) lasting(heal func()) {
	if heal != nil {
		w.healing = append(w.healing, healing{w.now + w.spell(), heal})
		w.say("  until %.1f", w.healing[len(w.healing)-1].at.Seconds())
	}
}

func (w *world) inflict() {
	odds := float64(tick) / float64(faultEvery)
	if w.chance(odds / 3) {
		l, f := oneOf(w, w.leaders...), oneOf(w, fleetFaults...)
		if other := oneOf(w, w.leaders...); l.term == nil {
			l = other
		}
		w.say("FAULT: leader %s %s", l.name, f.name)
		w.lasting(f.strike(l))
		w.Faults++
	}
	moving := func(r *reconcile.Reconciler) bool { return r.Order().GetMove() != "" }
	for _, m := range w.members {
		// The ends of a move are where most can go wrong.
		exposure := 1.0
		if m.agent != nil && slices.ContainsFunc(m.agent.real.All(), moving) {
			exposure = 3
		}
		if w.chance(odds * exposure / 2 / LeastMembers) {
			f := oneOf(w, memberFaults...)
			w.say("FAULT: %s %s", m.name, f.name)
			w.lasting(f.strike(m))
			w.Faults++
		}
	}
}

func (w *world) endFaults() {
	w.healing = slices.DeleteFunc(w.healing, func(h healing) bool {
		if h.at > w.now && !w.calm {
			return false
		}
		h.heal()
		return true
	})
}

func (w *world) heal() {
	w.say("the faults end")
	w.calm = true
	for _, l := range w.leaders {
		l.mishap = none
	}
}
