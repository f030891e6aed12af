package placement

import (
	"cmp"
	"fmt"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Join makes a placement part of a move. From its stop step onwards the move alone decides.
func (s *Lifecycle) Join(p *pb.Placement, move string) {
	s.edit(p, func(p *pb.Placement) { p.Move = move })
}

// Depart takes in the source's last word before a move's switch.
func (s *Lifecycle) Depart(p *pb.Placement, source liveness.Report) *pb.Placement {
	ran := p.GetState() != stopped
	if ran {
		s.refundStop(p, source)
	}
	return s.edit(s.NoteLosses(p, source), func(p *pb.Placement) {
		absorbProcess(p, source)
		if absorbDirectory(p, source); ran && s.Doc.Task(p) != nil {
			addRunTime(p, source)
		}
	})
}

// GiveUpDump records that a subtask, of which only a dump is left, starts again from its files.
func (s *Lifecycle) GiveUpDump(p *pb.Placement) *pb.Interruption {
	i := &pb.Interruption{
		Attempt: p.GetAttempt(), Member: p.GetMember(), How: pb.How_HOW_STATE,
		Cause: pb.Interruption_CAUSE_NOT_RESTORED, Lost: durationpb.New(p.GetRanFor().AsDuration()),
	}
	s.addInterruption(p, i)
	return i
}

// SwitchTo starts a placement at its move's target.
func (s *Lifecycle) SwitchTo(p *pb.Placement, member string, l *pb.Leg) {
	s.edit(p, func(p *pb.Placement) {
		p.Member, p.Directory, p.Spec, p.EarlierGrace = member, l.GetTarget(), l.GetTargetSpec(), nil
		s.start(p, l.GetTargetGpus())
	})
}

// Arrive ends a move with the placement at its target.
func (s *Lifecycle) Arrive(p *pb.Placement, target liveness.Report, why string) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		absorbDirectory(p, target)
		absorbProcess(p, target)
		if p.Move, p.Reason = "", commit.Clip(why); s.Doc.Task(p) == nil {
			p.Failures = 0
		}
		if !target.Ended() {
			transition(p, onProved)
			p.Ports = target.GetPorts()
		}
	})
}

// GoBack ends a move with the placement at its source. With rest it waits there for room.
func (s *Lifecycle) GoBack(
	p *pb.Placement, move *pb.Move, l *pb.Leg, source, target liveness.Report, rest bool,
) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		absorbProcess(p, source)
		noteMisfit(p, move.GetTo(), target)
		if p.Move = ""; fleet.Switched(move) {
			p.Member, p.Directory, p.Spec, p.Gpus = move.GetFrom(), l.GetSource(), l.GetSourceSpec(), l.GetSourceGpus()
			// A backup's placement may still run as the source's attempt, and a later one is adopted.
			if s.Doc.Head.GetRestored() {
				p.Attempt--
			}
		}
		if rest {
			p.Halt = pb.Halt_HALT_QUEUED
			transition(p, onRest)
		}
	})
}

// maxMisfits bounds a placement's record. A member that is forgotten turns the process away again.
const maxMisfits = 16

func noteMisfit(p *pb.Placement, member string, r liveness.Report) {
	misfit := r.GetProcess().GetMisfit()
	if misfit == nil {
		return
	}
	if p.Process = cmp.Or(p.GetProcess(), &pb.Process{}); p.Process.Misfits == nil ||
		len(p.Process.Misfits) >= maxMisfits {
		p.Process.Misfits = map[string]*pb.Misfit{}
	}
	p.Process.Misfits[member] = &pb.Misfit{
		Why: commit.Clip(misfit.GetWhy()), Stamp: fmt.Sprintf("%.16s", misfit.GetStamp()),
	}
}
