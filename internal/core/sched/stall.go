package sched

import (
	"fmt"
	"time"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// leastStall keeps a moment's delay from moving a subtask that has nothing to lose.
const leastStall = 3 * time.Second

// Stall weighs, for a subtask that does not save, what waiting for an owner has cost against what starting again would.
// Nobody knows how long the owner will stay. Leaving when the two are equal costs at most twice what foresight would.
type Stall struct {
	// Waited is the run time that it has lost to the owner, and Done the work that it would have to repeat.
	Waited, Done time.Duration
	// rate is the part of its time that it is losing now.
	rate float64
}

// Next returns the stall after some more time under a load. atRisk is its run time since it last finished a file.
func (s Stall) Next(load *Load, use *pb.GuestUse, elapsed, atRisk time.Duration) Stall {
	if s.rate = 0; use.GetWantedCores() >= busyFrom {
		// Guests also starve each other, which no move is for.
		s.rate = min(Clamp(1-use.GetCores()/use.GetWantedCores()), Clamp(load.Sample.GetCpuOwner()))
	}
	s.Waited = min(s.Waited+time.Duration(s.rate*float64(elapsed)), max(atRisk, leastStall))
	// Run time goes on while it starves, but no work is done in it.
	s.Done = max(atRisk-s.Waited, 0)
	return s
}

// Over reports whether waiting has cost as much as starting again would.
func (s Stall) Over() bool { return s.Waited >= max(s.Done, leastStall) }

// why says why a subtask stays, and until when. Like any move, its own is then held for a while.
func (s Stall) why(hold time.Duration) string {
	if s.rate == 0 {
		return "it names no migrate: state, so a move might cost it its progress; " +
			"it leaves only once an owner has held it up for as long as starting again would cost"
	}
	text := fmt.Sprintf("its member's owner has held it up for %s, and starting again would cost %s",
		units.Seconds(s.Waited), units.Seconds(s.Done))
	// Whatever part of its time it does not lose adds to the work that it would repeat.
	closing := 2*s.rate - 1
	if closing < 0.01 {
		return text + "; it leaves if waiting comes to cost more, which at this rate it will not"
	}
	left := max(float64(s.Done-s.Waited)/closing, float64(leastStall-s.Waited)/s.rate)
	return text + "; at this rate it leaves in " + units.Seconds(time.Duration(left)+hold) +
		", if another member is better"
}
