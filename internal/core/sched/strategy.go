package sched

import (
	"fmt"
	"iter"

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
	return fmt.Sprintf("%v %d %d %t %t %t %q", d.Wants, needs.GetGpuMemoryBytes(), needs.GetOpenFiles(), work.GetLockstep(), d.Task.GetRunner() != nil, fleet.MobilityOf(d.specs[0]).Resumable, [][]string{
		{work.GetKeyspace(), work.GetUser(), work.GetPin(), work.GetConstraint(), d.Task.GetScope(), needs.GetGpuModel(), processKey(d)}, work.GetRequire(), work.GetAvoid(),
		{pathsKey(d)},
	})
}
