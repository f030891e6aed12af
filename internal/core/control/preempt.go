package control

import (
	"cmp"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const wasPreempted = "was stopped "

// standingOf is a task's priority as a victim. Revocable work and idle runners give way to anything that is not.
func (s *State) standingOf(t *pb.Task) uint32 {
	if s.doc.Specs.Get(t.GetWork().GetSpec()).GetNeeds().GetRevocable() || fleet.Idle(t) {
		return fleet.MaxPriority + 1
	}
	return t.GetWork().GetPriority()
}

func (s *State) findWorstPriority() {
	s.worstPriority = 0
	for t := range s.doc.PlacedTasks() {
		s.worstPriority = max(s.worstPriority, s.standingOf(t))
	}
}

// yields reports whether a subtask may be stopped for a waiting task.
func (s *State) yields(p *pb.Placement, waiting *pb.Task) bool {
	t := s.doc.Task(p)
	switch standing := s.standingOf(t); {
	case stopping(p):
		return true
	case t.GetId() == waiting.GetId() || !fleet.MobilityOf(s.doc.Spec(p)).Resumable && !fleet.Idle(t) || t.GetStage() == fleet.RevertStage || s.forming(t.GetWork()):
		return false
	case slices.Contains(p.GetFillsFor(), waiting.GetId()):
		return true
	default:
		return standing > s.standingOf(waiting) && (standing > fleet.MaxPriority || s.ranFor(p) >= s.doc.Settings().PreemptAfter)
	}
}

// loss is the booked core-seconds that a subtask would lose by being stopped. One that saves loses only the time that takes.
func (s *State) loss(p *pb.Placement) float64 {
	spec, lost := s.doc.Spec(p), s.ranFor(p)
	switch {
	case stopping(p) || s.doc.Task(p).GetRunner().GetYield() != "":
		return 0
	case fleet.Idle(s.doc.Task(p)):
		return 1
	case fleet.MobilityOf(spec).Saves:
		lost = 0
	}
	usage, needs := s.doc.Settings().Usage, spec.GetNeeds()
	return (lost + time.Second).Seconds() * (float64(needs.GetCpuMillis())/1000 + float64(needs.GetGpus())*usage.GPU) * float64(ranksOf(s.doc.Task(p)))
}

// preempt stops the subtasks that lose least, if that makes room for every rank of a task. It reports whether such room is on its way.
func (p *pass) preempt(t *pb.Task, members []*pb.Member) bool {
	type option struct {
		member  *pb.Member
		victims fleet.Unit
		loss    float64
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
		slices.SortStableFunc(candidates, func(a, b *pb.Placement) int { return cmp.Compare(p.loss(a), p.loss(b)) })
		if victims, enough := p.view.Victims(demand, m, candidates); enough {
			o := option{m, victims, 0}
			for _, victim := range victims {
				o.loss += p.loss(victim)
			}
			options = append(options, o)
		}
	}
	slices.SortStableFunc(options, func(a, b option) int { return cmp.Compare(a.loss, b.loss) })
	if len(options) < ranksOf(t) || !slices.ContainsFunc(options[:ranksOf(t)], func(o option) bool { return len(o.victims) > 0 }) {
		return false
	}
	for _, o := range options[:ranksOf(t)] {
		p.holds[o.member.GetName()] = &hold{task: t, demand: demand, member: o.member}
		for _, victim := range o.victims {
			if p.room() && !stopping(victim) {
				p.stopFor(victim, t)
			}
		}
	}
	return true
}

// stopFor does not name the other task, which may be another user's.
func (s *State) stopFor(p *pb.Placement, waiting *pb.Task) {
	if t := s.doc.Task(p); t.GetRunner() != nil {
		s.yield(t, "a task waits for its room", false)
		return
	}
	why := "for a task of a better priority"
	if slices.Contains(p.GetFillsFor(), waiting.GetId()) {
		why = "since it filled in ahead of a task that can now start"
	}
	p = s.noteExit(s.halt(p, pb.Halt_HALT_QUEUED), wasPreempted+why)
	s.emitRoutine(p, "preempted", "stops on %s %s; its directory is kept", p.GetMember(), why)
}
