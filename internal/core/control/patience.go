package control

import (
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
)

// Silence says little about one member while others show that the way to the leader is slow.
const (
	// The way counts as congested while one member in a hundred, and at least leastLate, have lately missed a beat or are yet to return.
	leastLate, oneLateIn = 10, 100
	// congestedPatience multiplies `replace` then. It is finite, so that a slow network cannot hide a dead member.
	congestedPatience = 4
)

// listened is how long this leader has been able to hear its members.
func (s *State) listened() time.Duration { return s.now.Elapsed - s.unheard }

// regrace forgives the silence that the leader did not witness, and `replace` more for finding the way back. The rest
// stands, or a leader that is always slow would never notice a death. A beat that arrived while it was busy shows that
// it could hear at that time.
func (s *State) regrace(lastStep time.Duration, inputs []Input) {
	heard := func(at time.Duration) {
		s.unheard, lastStep = s.unheard+max(at-lastStep-fleet.BeatEvery, 0), max(lastStep, at)
	}
	for _, in := range inputs {
		if beat, ok := in.(Beat); ok {
			heard(min(beat.At, s.now.Elapsed))
		}
	}
	heard(s.now.Elapsed)
	grace := s.doc.Settings().Replace
	forgiven := func(since, listened time.Duration) time.Duration {
		return max(since, s.now.Elapsed-max(s.listened()-listened-grace, 0))
	}
	s.gracedAt = s.now.Elapsed
	for member, c := range s.contacts {
		c.heardAt, c.awaited = forgiven(c.heardAt, c.listened), s.doc.Up(member)
	}
	for _, watch := range s.watches {
		watch.progressAt = forgiven(watch.progressAt, watch.listened)
	}
}

// noteReturn is called with each beat. A member whose beat is on time was never away, however slow the leader is.
func (s *State) noteReturn(c *contact, arrived time.Duration) {
	silent := max(arrived-c.heardAt, s.listened()-(s.now.Elapsed-arrived)-c.listened)
	if silent >= 2*fleet.BeatEvery {
		c.lateAt = new(s.now.Elapsed)
	}
	if c.awaited && silent > fleet.BeatEvery*5/4 {
		s.returnedAt = new(s.now.Elapsed)
	}
	c.awaited, c.listened = false, s.listened()
}

// returning reports that members are still finding their way back after an outage. Thousands take a while to connect, and
// slow down those that have. Those of a small fleet are all back within a beat, so there it delays nothing.
func (s *State) returning(downAfter time.Duration) bool {
	return s.returnedAt != nil && s.now.Elapsed-*s.returnedAt < downAfter-fleet.BeatEvery
}

// downAfter is the silence that marks a member down.
func (s *State) downAfter() time.Duration {
	replace, late := s.doc.Settings().Replace, 0
	for member, c := range s.contacts {
		if c.awaited && s.doc.Up(member) || c.lateAt != nil && s.now.Elapsed-*c.lateAt < congestedPatience*replace {
			late++
		}
	}
	if late >= max(leastLate, len(s.contacts)/oneLateIn) {
		return congestedPatience * replace
	}
	return replace
}
