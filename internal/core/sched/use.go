package sched

import (
	"math"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Work that names no cores is booked by what it is seen to want. That only holds back the starts of subtasks: it is a
// measurement and no promise, so it keeps no program from its place and no guest from a member that it has to flee to.

const (
	oneCore = 1000
	// lightMillis is the most that is taken to be no load at all.
	lightMillis = 100
	// Under busyFrom cores a guest is a sleeper that wakes now and then, and under wholeFrom it books in tenths.
	busyFrom, wholeFrom = 0.15, 0.5
)

// Booking rounds the cores that a guest wants to what it books, coarsely enough that noise does not change it.
// Zero leaves it the default.
func Booking(wanted float64, m *pb.Member) (millis uint32) {
	switch {
	case wanted >= wholeFrom:
		return uint32(max(min(math.Round(wanted), float64(m.GetFacts().GetCores())), 1)) * oneCore
	case wanted >= busyFrom:
		return uint32(math.Round(wanted*10)) * oneCore / 10
	}
	return 0
}

// Expectation is what has been seen of one spec's subtasks.
type Expectation struct {
	// Millis is what the next one books, if that is Known.
	Millis uint32
	Known  bool
	// Brief counts those that have ended before they could be measured, since one last was.
	Brief int
}

// waits reports whether a subtask has yet to be let in somewhere.
func waits(p *pb.Placement) bool {
	return p.GetMember() == "" || fleet.Resting(p) || p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING
}

// Wanted is the CPU that a placement is taken to want. A new subtask is expected to be like others of its spec.
// Until one of those has been seen it is untried, and counts as a core, or a busy sweep would all start at once.
func (v View) Wanted(p *pb.Placement) (millis uint32, untried bool) {
	t := v.Doc.Task(p)
	if t == nil || p.GetMember() != "" || p.GetCpuMeasured() || t.GetRunner() != nil || t.GetWork().GetLockstep() ||
		!fleet.BookedByUse(v.Doc.Specs.Get(t.GetWork().GetSpec())) {
		return p.GetCpuMillis(), false
	}
	if expected := v.Expected[t.GetWork().GetSpec()]; expected.Known {
		return expected.Millis, false
	}
	return oneCore, true
}

// unwanted is what is left of a member's cores, and half a core more, so that a few sleepers leave none of them idle.
// The reserve is kept from promises, and not from use.
func unwanted(m *pb.Member, booked fleet.Bookings) float64 {
	all := float64(m.GetFacts().GetCores()) * oneCore
	if booked.MeasuredMillis == 0 && booked.CPUMillis < oneCore {
		return all
	}
	return all + oneCore/2 - float64(booked.CPUMillis+booked.MeasuredMillis)
}

// lessFillers takes off what has filled in ahead of a waiting task. That task starts beside it, so that nothing is
// stopped for the sake of a measurement.
func (v View) lessFillers(m *pb.Member, booked fleet.Bookings, counts func(*pb.Placement) bool) fleet.Bookings {
	if booked.MeasuredMillis == 0 {
		return booked
	}
	for _, p := range v.Doc.Ledger.Guests(m.GetName()) {
		if len(p.GetFillsFor()) > 0 && p.GetMove() == "" && counts(p) {
			booked = booked.Minus(v.Doc.Ledger.Holds(p))
		}
	}
	return booked
}

func (q Query) use() *reason.Refusal {
	all := q.m.GetFacts().GetCores() * oneCore
	wants := min(q.d.Wants.CPUMillis+q.d.Wants.MeasuredMillis, all)
	if !q.d.Starts || wants <= lightMillis || q.d.Wants.MeasuredMillis+q.others.MeasuredMillis == 0 {
		return nil
	}
	left := unwanted(q.m, q.lessFillers(q.m, q.others, func(p *pb.Placement) bool {
		return q.question == start && slices.Contains(p.GetFillsFor(), q.d.Task.GetId()) && !q.d.ignores(p)
	}))
	// A task's first subtask may well be brief or idle, and so does not wait behind a sweep that just fills the cores.
	if float64(wants) <= left || q.d.untried && len(q.d.replicas) == 0 && left >= 0 {
		return nil
	}
	rule := reason.CPUWanted
	if q.d.untried {
		rule = reason.CPUUntried
	} else if q.d.Wants.MeasuredMillis > 0 {
		rule = reason.CPUSeen
	}
	used := units.Cores(q.others.CPUMillis + q.others.MeasuredMillis)
	return rule.On(q.m, used, units.Count(all/oneCore, "core"), units.Cores(wants)).Having(max(left, 0), float64(wants))
}
