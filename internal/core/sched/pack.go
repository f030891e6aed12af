package sched

import (
	"iter"
	"math"
)

// pack is best fit: the member that would have the least CPU and GPU left, each as a part of the most that any member has.
type pack struct{ byNeeds }

func (pack) Concurrent() bool { return true }

func (pack) Map(s *Search) iter.Seq[Choice] {
	var cpu, gpu float64 = 1, 1
	for _, h := range s.Hosts {
		cpu, gpu = max(cpu, h.Cores*1000), max(gpu, float64(len(h.Cards)*wholeCard))
	}
	return s.Cheapest("it was the fullest with room", func(h *Host, cards []*Slot) (float64, *Slot) {
		// Costs within a percent count as equal, so that members fill one at a time.
		return math.Ceil(50 * ((h.CPU-s.CPU)/cpu + (h.GPU-s.Takes(cards))/gpu)), nil
	})
}
