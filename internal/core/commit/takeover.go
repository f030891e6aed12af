package commit

import "time"

// A new leader goes through every placement, and again once its member has reported. In a large fleet that takes
// seconds, in which no write would be answered. So at first each step does a part, and then counts as a full commit.
// The limit is lifted before long, since work that is looked at in every sweep could use it up for ever.
const (
	// MaxLooks is the most placements that one such step goes through. It takes in half as many reports.
	MaxLooks     = 4000
	settleWithin = 5 * time.Second
)

// Settling reports whether a large fleet has just been taken over.
func (s *Commit) Settling() bool { return s.Now.Elapsed < s.settlesAt }

// Begin starts a step.
func (s *Commit) Begin(now Clock) { s.Now, s.looks = now, 0 }

// Look counts a placement that has been gone through.
func (s *Commit) Look() {
	if s.Settling() {
		s.looks++
	}
}
