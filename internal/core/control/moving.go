package control

import (
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// join makes a placement part of a move. From its stop step onwards the move alone decides.
func (s *State) join(p *pb.Placement, move string) {
	s.edit(p, func(p *pb.Placement) { p.Move = move })
}

// depart takes in the source's last word before a move's switch.
func (s *State) depart(p *pb.Placement, source report) *pb.Placement {
	ran := p.GetState() != stopped
	if ran {
		s.refundStop(p, source)
	}
	return s.edit(s.noteLosses(p, source), func(p *pb.Placement) {
		absorbProcess(p, source)
		if absorbDirectory(p, source); ran && s.doc.Task(p) != nil {
			addRunTime(p, source)
		}
	})
}

// switchTo starts a placement at its move's target.
func (s *State) switchTo(p *pb.Placement, member string, l *pb.Leg) {
	s.edit(p, func(p *pb.Placement) {
		p.Member, p.Directory, p.Spec, p.EarlierGrace = member, l.GetTarget(), l.GetTargetSpec(), nil
		s.start(p, l.GetTargetGpus())
	})
}

// arrive ends a move with the placement at its target.
func (s *State) arrive(p *pb.Placement, target report, why string) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		absorbDirectory(p, target)
		absorbProcess(p, target)
		if p.Move, p.Reason = "", clip(why); s.doc.Task(p) == nil {
			p.Failures = 0
		}
		if !target.ended() {
			transition(p, onProved)
			p.Ports = target.GetPorts()
		}
	})
}

// goBack ends a move with the placement at its source. With rest it waits there for room.
func (s *State) goBack(p *pb.Placement, move *pb.Move, l *pb.Leg, source, target report, rest bool) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		absorbProcess(p, source)
		noteMisfit(p, move.GetTo(), target)
		if p.Move = ""; switched(move) {
			p.Member, p.Directory, p.Spec, p.Gpus = move.GetFrom(), l.GetSource(), l.GetSourceSpec(), l.GetSourceGpus()
			// A backup's placement may still run as the source's attempt, and a later one is adopted.
			if s.doc.Head.GetRestored() {
				p.Attempt--
			}
		}
		if rest {
			p.Halt = pb.Halt_HALT_QUEUED
			transition(p, onRest)
		}
	})
}
