package control

import (
	"time"

	"github.com/sublet/sublet/internal/fleet"
)

// Silence says little about one member while others show that the way to the leader is slow.
const (
	// The way counts as congested while one member in a hundred, and at least leastLate, have lately missed a beat or are yet to return.
	leastLate, oneLateIn = 10, 100
	// congestedPatience multiplies `replace` then. It is finite, so that a slow network cannot hide a dead member.
	congestedPatience = 4
)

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
