//go:build linux

package sample

import (
	"time"

	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// Counting each page once takes a walk through every process's pages. It is done for runs of some size, and as
	// seldom as keeps it under a hundredth of a core.
	worthSharing = 64 * units.MiB
	shareEvery   = 5 * time.Second
	shareDuty    = 100
)

// doubled says how much of each run's memory is counted more than once, as when forked workers share their parent's.
func (s *Sampler) doubled(found map[proc.Tag][]int, r reading) map[proc.Tag]uint64 {
	sums := map[proc.Tag]uint64{}
	for _, t := range r.tasks {
		if t.tag.Guest() && len(found[t.tag]) > 1 {
			sums[t.tag] += t.memory
		}
	}
	if began := proc.Now(); began >= s.shareAt {
		s.sharing = map[proc.Tag]float64{}
		for tag, sum := range sums {
			if sum >= worthSharing {
				s.sharing[tag] = max(1-float64(proc.Memory(found[tag], 1))/float64(sum), 0)
			}
		}
		s.shareAt = began + max(shareEvery, shareDuty*(proc.Now()-began))
	}
	for tag, sum := range sums {
		sums[tag] = uint64(float64(sum) * s.sharing[tag])
	}
	return sums
}
