package sched

import "iter"

// spread gives each member one of a task's subtasks before any gets a second.
type spread struct{ byNeeds }

func (spread) Concurrent() bool { return true }

func (spread) Map(s *Search) iter.Seq[Choice] {
	s.PreferUnloaded()
	return s.Cheapest("it had the fewest of its like", func(h *Host, _ []*Slot) (float64, *Slot) { return float64(s.Likes(h)), nil })
}
