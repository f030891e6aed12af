package dispatch

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// standingOf is a task's priority as a victim. Revocable work and idle runners give way to anything that is not.
func (s *Dispatcher) standingOf(t *pb.Task) uint32 {
	if s.Doc.Specs.Get(t.GetWork().GetSpec()).GetNeeds().GetRevocable() || fleet.Idle(t) {
		return fleet.MaxPriority + 1
	}
	return t.GetWork().GetPriority()
}

// FindWorstPriority notes what a task must outrank to have any chance of preempting.
func (s *Dispatcher) FindWorstPriority() {
	s.worstPriority = 0
	for t := range s.Doc.PlacedTasks() {
		s.worstPriority = max(s.worstPriority, s.standingOf(t))
	}
}

// yields reports whether a subtask may be stopped for a waiting task.
func (s *Dispatcher) yields(p *pb.Placement, waiting *pb.Task) bool {
	t := s.Doc.Task(p)
	switch standing := s.standingOf(t); {
	case fleet.Stopping(p):
		return true
	case t.GetId() == waiting.GetId() || !fleet.MobilityOf(s.Doc.Spec(p)).Resumable && !fleet.Idle(t) ||
		t.GetStage() == fleet.RevertStage || s.Doc.Forming(t.GetWork()):
		return false
	case slices.Contains(p.GetFillsFor(), waiting.GetId()):
		return true
	default:
		return standing > s.standingOf(waiting) &&
			(standing > fleet.MaxPriority || s.RanFor(p) >= s.Doc.Settings().PreemptAfter)
	}
}

// loss is the booked core-seconds that a subtask would lose by being stopped. One that saves, or can be dumped,
// loses only the time that takes.
func (s *Dispatcher) loss(p *pb.Placement) float64 {
	spec, lost := s.Doc.Spec(p), s.RanFor(p)
	switch {
	case fleet.Stopping(p) || s.Doc.Task(p).GetRunner().GetYield() != "":
		return 0
	case fleet.Idle(s.Doc.Task(p)):
		return 1
	case fleet.MobilityOf(spec).Saves || p.GetProcess().GetPlatform() != nil && p.GetProcess().GetTrouble() == "":
		lost = 0
	}
	usage, needs := s.Doc.Settings().Usage, spec.GetNeeds()
	return (lost + time.Second).Seconds() * (float64(needs.GetCpuMillis())/1000 +
		float64(needs.GetGpus())*usage.GPU) * float64(fleet.RanksOf(s.Doc.Task(p)))
}

// price is what it costs to stop some subtasks.
type price struct {
	// standing is the best among those that are not stopping already.
	standing uint32
	loss     float64
}

func (s *Dispatcher) priceOf(victims ...*pb.Placement) price {
	total := price{standing: math.MaxUint32}
	for _, victim := range victims {
		if total.loss += s.loss(victim); !fleet.Stopping(victim) {
			total.standing = min(total.standing, s.standingOf(s.Doc.Task(victim)))
		}
	}
	return total
}

// compare puts the worst priority before the least loss. A victim of a better one would preempt the other in its turn,
// and then both would have lost their work.
func (a price) compare(b price) int {
	return cmp.Or(cmp.Compare(b.standing, a.standing), cmp.Compare(a.loss, b.loss))
}

// preempt stops the cheapest subtasks, if that makes room for every rank of a task.
// It reports whether such room is on its way.
func (p *pass) preempt(t *pb.Task, members []*pb.Member) bool {
	type option struct {
		member  *pb.Member
		victims fleet.Unit
		price   price
	}
	var options []option
	demand := p.nextDemand(t)
	for _, m := range members {
		if h := p.holds[m.GetName()]; h != nil && h.task.GetId() != t.GetId() {
			continue
		}
		var candidates fleet.Unit
		for _, l := range p.leavers(m.GetName(), t) {
			if p.yields(l.Placement, t) {
				candidates = append(candidates, l.Placement)
			}
		}
		slices.SortStableFunc(candidates, func(a, b *pb.Placement) int { return p.priceOf(a).compare(p.priceOf(b)) })
		if victims, enough := p.view.On(demand, m).Victims(candidates); enough {
			options = append(options, option{m, victims, p.priceOf(victims...)})
		}
	}
	slices.SortStableFunc(options, func(a, b option) int { return a.price.compare(b.price) })
	if len(options) < fleet.RanksOf(t) ||
		!slices.ContainsFunc(options[:fleet.RanksOf(t)], func(o option) bool { return len(o.victims) > 0 }) {
		return false
	}
	for _, o := range options[:fleet.RanksOf(t)] {
		p.holds[o.member.GetName()] = &hold{task: t, demand: demand, member: o.member}
		for _, victim := range o.victims {
			if p.HasRoom() && !fleet.Stopping(victim) {
				p.stopFor(victim, t)
			}
		}
	}
	return true
}

// stopFor does not name the other task, which may be another user's.
func (s *Dispatcher) stopFor(p *pb.Placement, waiting *pb.Task) {
	if t := s.Doc.Task(p); t.GetRunner() != nil {
		s.work.Runners.Yield(t, "a task waits for its room", false)
		return
	}
	why := "for a task of a better priority"
	if slices.Contains(p.GetFillsFor(), waiting.GetId()) {
		why = "since it filled in ahead of a task that can now start"
	}
	p = s.placements.NoteExit(s.placements.Halt(p, pb.Halt_HALT_QUEUED), pb.End_END_PREEMPTED, "was stopped "+why)
	s.EmitRoutine(p, "preempted", "stops on %s %s; its directory is kept", p.GetMember(), why)
}
