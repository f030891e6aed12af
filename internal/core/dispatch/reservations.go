package dispatch

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// reserveAgainAfter is how often other members are considered. In between, what fills in gathers in one place.
	reserveAgainAfter = 30 * time.Second
	// unpredictable is what a run is taken to last when nothing says.
	unpredictable = time.Hour
	// In a large fleet the first in line changes many times a second.
	// For this long a member, the next one inherits what was reserved.
	inheritPerMember, largeFleet = 200 * time.Microsecond, 100
)

// hold is one member's part in a reservation, or in a preemption, during one pass.
type hold struct {
	task   *pb.Task
	demand sched.Demand
	member *pb.Member
	// by is how soon it is sure to have its room, and likely how soon it is expected to.
	by, likely time.Duration
}

// timeLeft trusts only a subtask's limit for how soon it is sure to end.
func (s *Dispatcher) timeLeft(p *pb.Placement) (by, likely time.Duration) {
	spec, ran := s.Doc.Spec(p), p.GetRanFor().AsDuration()+s.RanFor(p)
	limit := spec.GetBatch().GetTime().AsDuration()
	// One that has outrun its prediction is taken to be halfway.
	if likely = cmp.Or(s.work.Runs.Predict(spec.GetUser(), limit), unpredictable) - ran; likely <= 0 {
		likely = ran
	}
	if limit == 0 {
		return sched.Unknown, likely
	}
	// It is not yet gone, even when it is overdue.
	by = max(limit-ran, 1)
	return by, min(likely, by)
}

// leavers lists a member's subtasks. Those that are stopping, are idle runners, or have filled in ahead of this task,
// count as gone already.
func (s *Dispatcher) leavers(member string, waiting *pb.Task) (leavers sched.Leavers) {
	for _, p := range s.Doc.On(member) {
		if s.Doc.Task(p) == nil || p.GetMove() != "" || s.Doc.Ledger.Holds(p).Placements == 0 {
			continue
		}
		l := sched.Leaver{Placement: p}
		if !fleet.Stopping(p) && !slices.Contains(p.GetFillsFor(), waiting.GetId()) && !fleet.Idle(s.Doc.Task(p)) {
			l.By, l.Likely = s.timeLeft(p)
		}
		leavers = append(leavers, l)
	}
	return leavers
}

func sure(l sched.Leaver) time.Duration { return l.By }

func likely(l sched.Leaver) time.Duration { return l.Likely }

// nextSubtask is the first that waits only for room. It is nil if each has its directory on a member that is down.
func (s *Dispatcher) nextSubtask(t *pb.Task) *pb.Placement {
	for index := range fleet.In(fleet.Current(t), fleet.SubPending).All() {
		switch p := s.Doc.Placements.Get(fleet.ReplicaID(fleet.TaskID(t), index)); {
		// A rank stands for all its group's, any of which may have the member that it rests on.
		case p == nil || t.GetWork().GetLockstep():
			return s.work.Records.NewSubtask(t, index)
		case p.GetMember() == "" || s.Doc.Up(p.GetMember()):
			return p
		}
	}
	return nil
}

// nextDemand is what a task's next subtask asks for.
func (s *Dispatcher) nextDemand(t *pb.Task) sched.Demand {
	p := s.nextSubtask(t)
	if p == nil {
		p = s.work.Records.NewSubtask(t, fleet.In(fleet.Current(t), fleet.SubPending)[0])
	}
	return s.view.Demand(fleet.Unit{p})
}

// lacksOnlyRoom reports whether a task could use room at once if some were made.
func (s *Dispatcher) lacksOnlyRoom(t *pb.Task) bool {
	work := t.GetWork()
	if !fleet.WantsRoom(t) || s.HoldsOut(t) {
		return false
	}
	if !work.GetLockstep() {
		return s.nextSubtask(t) != nil
	}
	return len(fleet.Current(t).GetRunning()) == 0 && !slices.ContainsFunc(s.Doc.Ranks(work),
		func(p *pb.Placement) bool { return !s.work.Groups.AtRest(p, s.Doc.Group(work)) })
}

// reachable lists the members worth waiting for. What has stopped and may not move has only those that it is on.
func (s *Dispatcher) reachable(t *pb.Task) (members []*pb.Member) {
	next := []*pb.Placement{s.nextSubtask(t)}
	if t.GetWork().GetLockstep() {
		next = s.work.Records.TaskRanks(t)
	}
	for _, p := range next {
		if p == nil || !s.Doc.Up(p.GetMember()) || s.Doc.Rooted(fleet.Unit{p}) == "" {
			return s.planner.Promising(s.nextDemand(t))
		}
		members = append(members, s.Doc.Members.Get(p.GetMember()))
	}
	return members
}

// holdsOn returns the members on which a task can start soonest, enough for all its ranks, or nil.
func (s *Dispatcher) holdsOn(t *pb.Task, members []*pb.Member) (holds []*hold) {
	demand := s.nextDemand(t)
	for _, m := range members {
		leavers := s.leavers(m.GetName(), t)
		if by, ok := s.view.On(demand, m).Earliest(leavers, sure); ok {
			expected, _ := s.view.On(demand, m).Earliest(leavers, likely)
			holds = append(holds, &hold{t, demand, m, by, expected})
		}
	}
	if len(holds) < fleet.RanksOf(t) {
		return nil
	}
	slices.SortStableFunc(holds, func(a, b *hold) int {
		return cmp.Or(cmp.Compare(a.likely, b.likely), cmp.Compare(a.by, b.by))
	})
	holds = holds[:fleet.RanksOf(t)]
	last := slices.MaxFunc(holds, func(a, b *hold) int { return cmp.Compare(a.by, b.by) }).by
	for _, h := range holds {
		h.by, h.likely = last, holds[len(holds)-1].likely
	}
	return holds
}

func (p *pass) mayPreempt(work *pb.Program) bool {
	return p.preemptors < maxPreemptors && work.GetPriority() < p.worstPriority
}

// makeRoom is for a task that has found none.
// It stops what it may if that is enough, and otherwise gives the first such task a reservation.
func (p *pass) makeRoom(t *pb.Task) {
	alone := p.queue.Len() == 1 && p.Doc.PlacedWork() <= min(p.Doc.Placed(fleet.TaskID(t)), 1)
	mayPreempt := p.mayPreempt(t.GetWork())
	if alone || fleet.Idle(t) || p.reserved && !mayPreempt || !p.lacksOnlyRoom(t) {
		return
	}
	if mayPreempt {
		if p.preemptors++; p.preempt(t, p.reachable(t)) {
			return
		}
	}
	if !p.reserved {
		p.reserve(t)
	}
}

func (p *pass) reserve(t *pb.Task) {
	var holds []*hold
	r, lasts := p.view.Reservation, time.Duration(p.Doc.Members.Len())*inheritPerMember
	if r.Task == t.GetId() {
		lasts = reserveAgainAfter
	} else if p.Doc.Members.Len() < largeFleet {
		lasts = 0
	}
	if p.Now.Elapsed-r.ChosenAt < lasts {
		var members []*pb.Member
		for _, name := range r.Members {
			members = append(members, p.Doc.Members.Get(name))
		}
		holds = p.holdsOn(t, slices.DeleteFunc(members, func(m *pb.Member) bool { return m == nil }))
	}
	chosenAt := p.view.Reservation.ChosenAt
	if holds == nil {
		holds, chosenAt = p.holdsOn(t, p.reachable(t)), p.Now.Elapsed
	}
	if holds == nil {
		return
	}
	p.reserved, *p.view.Reservation = true, sched.Reservation{Task: t.GetId(), ChosenAt: chosenAt}
	var members []*pb.Member
	for _, h := range holds {
		members, p.view.Reservation.Members =
			append(members, h.member), append(p.view.Reservation.Members, h.member.GetName())
		p.holds[h.member.GetName()] = cmp.Or(p.holds[h.member.GetName()], h)
	}
	if holds[0].by == 0 {
		p.preempt(t, members)
	}
}

// harmless reports whether a subtask cannot delay the task that a member is held for: it ends first,
// or there is room for both.
func (s *Dispatcher) harmless(h *hold, spec *pb.Spec) bool {
	if limit := spec.GetBatch().GetTime().AsDuration(); h.by != sched.Unknown && limit > 0 && limit <= h.by {
		return true
	}
	gone := s.leavers(h.member.GetName(), h.task).Gone(func(l sched.Leaver) bool {
		return l.By <= h.by && (h.by != sched.Unknown || l.Likely <= h.likely)
	})
	return (h.by != sched.Unknown || !fleet.MobilityOf(spec).Resumable) &&
		s.view.On(h.demand, h.member).Spares(gone, spec.GetNeeds())
}

// takesFiller lets in work of which it cannot be told whether it will be in the way. If it is, it is stopped.
func (h *hold) takesFiller(spec *pb.Spec) bool {
	return h.by > 0 && (h.by == sched.Unknown || spec.GetBatch().GetTime().AsDuration() == 0)
}

// markFillers notes for whom each of these starts has to give way. What was noted at an earlier start no longer holds.
func (p *pass) markFillers(id string, indexes []uint32, filling bool) {
	for _, index := range indexes {
		started := p.Doc.Placements.Get(fleet.ReplicaID(id, index))
		var fillsFor []uint64
		if h := p.holds[cmp.Or(p.Doc.Moves.Get(started.GetMove()).GetTo(), started.GetMember())]; h != nil && filling {
			fillsFor = append(fillsFor, h.task.GetId())
		}
		p.placements.FillFor(started, fillsFor)
	}
}

// ExplainReservation covers a task that holds the reservation, or that one keeps out.
func (s *Dispatcher) ExplainReservation(t *pb.Task) (now, change string) {
	r := s.view.Reservation
	if r.Task == t.GetId() {
		return fmt.Sprintf("it is first in line, and has reserved %s; ", strings.Join(r.Members, ", ")), ""
	}
	if member := s.KeptOut(t); member != "" {
		return "it fits " + member + ", but could delay a task that is ahead of it",
			"that task starting; or a --time short enough for it to end first"
	}
	if r.Task != 0 {
		return fmt.Sprintf("another task has reserved %s (see `sublet queue`); ", strings.Join(r.Members, ", ")), ""
	}
	return "", ""
}

// KeptOut returns a member that has room for a waiting task, and that another's reservation denies it.
func (s *Dispatcher) KeptOut(t *pb.Task) string {
	r := s.view.Reservation
	if r.Task == 0 || r.Task == t.GetId() {
		return ""
	}
	if best, ok := s.view.Rank(s.nextDemand(t)).Only(t.GetWork().GetPin()).Best(); ok &&
		(slices.Contains(r.Members, best.Member) || !s.Doc.Settings().Backfill) {
		return best.Member
	}
	return ""
}
