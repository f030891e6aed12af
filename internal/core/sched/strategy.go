package sched

import (
	"fmt"
	"iter"
	"math"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Strategy decides where subtasks go. Whatever it chooses must pass Fits, which Search.Cheapest sees to.
type Strategy interface {
	// Group is equal for work that one search can answer for. Hints are no part of it.
	Group(d Demand) string
	// Map gives a choice for each subtask of a group, for as long as it is asked. The last has no member.
	// Whoever takes a choice books it in the document before asking for the next.
	Map(s *Search) iter.Seq[Choice]
	// Concurrent reports whether several members may be costed at once.
	Concurrent() bool
}

// Learner is a strategy that wants to hear of work as it arrives.
type Learner interface {
	Observe(needs *pb.Needs, count int)
}

// strategies are named as in fleet.Strategies.
func strategies() map[string]Strategy {
	return map[string]Strategy{"fit": newFit(), "pack": pack{}, "spread": spread{}}
}

// byNeeds is the grouping that suits any strategy which looks only at needs.
type byNeeds struct{}

func (byNeeds) Group(d Demand) string {
	work, needs := d.Programs[0], d.needs()
	return fmt.Sprintf("%v %d %d %t %t %t %q", d.Wants, needs.GetGpuMemoryBytes(), needs.GetOpenFiles(),
		work.GetLockstep(), d.Task.GetRunner() != nil, fleet.MobilityOf(d.specs[0]).Resumable, [][]string{
			{work.GetKeyspace(), work.GetUser(), work.GetPin(), work.GetConstraint(), d.Task.GetScope(), needs.GetGpuModel(),
				processKey(d)}, work.GetRequire(), work.GetAvoid(),
			{pathsKey(d), layersKey(d), work.GetColocateWith()},
		})
}

// pack is best fit: the member that would have the least CPU and GPU left,
// each as a part of the most that any member has.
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

// spread gives each member one of a task's subtasks before any gets a second.
type spread struct{ byNeeds }

func (spread) Concurrent() bool { return true }

func (spread) Map(s *Search) iter.Seq[Choice] {
	s.PreferUnloaded()
	return s.Cheapest("it had the fewest of its like",
		func(h *Host, _ []*Slot) (float64, *Slot) { return float64(s.Likes(h)), nil })
}
