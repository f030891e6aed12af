package control

import (
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// add stores a placement that waits for a member.
func (s *State) add(p *pb.Placement) { s.doc.Placements.Put(p) }

// placeOn starts a placement in a new directory, from its latest snapshot or else its shipped code. Without gpus it is
// dealt those that it needs.
func (s *State) placeOn(p *pb.Placement, member string, gpus []string, why string) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		p.CpuMillis, _ = s.view.Wanted(p)
		if s.giveDirectory(p, member, why); gpus == nil {
			gpus = s.deal(p)
		}
		s.start(p, gpus)
	})
}

// restart orders the next attempt. The agent ends any earlier one first.
func (s *State) restart(p *pb.Placement) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) { s.start(p, s.deal(p)) })
}

// recoverEnded starts again on the same member what has ended unasked, from the best that is left of it.
func (s *State) recoverEnded(p *pb.Placement, r report) *pb.Placement {
	subject := "it"
	switch subtask := s.doc.Task(p) != nil; {
	case r.GetLost():
		if p = s.edit(p, dropOrigin); !p.GetDirectory().GetEstablished() {
			s.release(p.GetMember(), p.GetDirectory())
		}
	case (subtask || r.GetInterrupted()) && s.lostProcess(p, r):
		// Its directory is left to be kept for a day.
		subject = "its process"
	default:
		if p = s.restart(p); subtask {
			s.emitFor(p, "interrupted", "on %s %s; it starts again there", p.GetMember(), p.GetLastExit())
		}
		return p
	}
	why := fmt.Sprintf("given a new directory on %s, as %s %s; %s", p.GetMember(), subject, p.GetLastExit(), s.origin(p))
	p = s.placeOn(p, p.GetMember(), nil, why)
	s.emitFor(p, "replaced", "is %s", why)
	return p
}

// holdRoom gives a rank its room, and has it wait there for the others. With a reason it gets a new directory too.
func (s *State) holdRoom(p *pb.Placement, member, why string) {
	s.edit(p, func(p *pb.Placement) {
		if why != "" {
			s.giveDirectory(p, member, why)
		}
		p.Gpus, p.Halt = s.deal(p), pb.Halt_HALT_FORCED_OFF
		transition(p, onRest)
	})
}

// update gives a placement its work's present spec. It runs that from its next start.
func (s *State) update(p *pb.Placement) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		old, work := s.doc.Spec(p), s.doc.Program(p)
		if p.Spec = work.GetSpec(); p.GetMember() == "" || work.GetLockstep() || s.doc.Task(p) != nil {
			return
		}
		grace := old.GetStop().GetGrace()
		if p.Failures = 0; old.GetExclusive() && grace.AsDuration() >= p.GetEarlierGrace().AsDuration() {
			p.EarlierGrace = grace
		}
	})
}

// follow has a placement from a backup take up the later attempt that a member holds.
func (s *State) follow(p *pb.Placement, member string, h *pb.Holding) *pb.Placement {
	return s.edit(p, func(p *pb.Placement) {
		p.Member = member
		p.Directory = &pb.Directory{Name: h.GetDirectory(), Established: true, Shipped: s.doc.Spec(p).GetShip()}
		s.start(p, h.GetGpus())
		p.Attempt, p.Reason = h.GetAttempt(), "it was found on "+member+" when the fleet was restored"
	})
}

// start is part of every start, and changes a record that is being edited.
func (s *State) start(p *pb.Placement, gpus []string) {
	s.backoff.Clear(fleet.PlacementID(p))
	delete(s.view.Stalls, fleet.PlacementID(p))
	transition(p, onStart)
	p.Gpus, p.StartedAt, p.FixedPaths = gpus, s.timestamp(), s.doc.Members.Get(p.GetMember()).GetFacts().GetFixedPaths()
}

// giveDirectory changes a record that is being edited.
func (s *State) giveDirectory(p *pb.Placement, member, why string) {
	spec, t := s.doc.Specs.Get(s.doc.Program(p).GetSpec()), s.doc.Task(p)
	dir, can := s.newDirectory(p, spec), fleet.MobilityOf(spec)
	if snapshot := latestSnapshot(p); snapshot != nil && can.Carries {
		dir.FromManifest, dir.FromImage, dir.Shipped = snapshot.GetManifest(), snapshot.GetImage(), snapshot.GetShipped()
	} else if t.GetRetried()+p.GetFailures() > 0 && t.GetStage() == fleet.WorkStage && can.KeepsFiles {
		resumeFrom(p, dir, s.doc.Result(t, p.GetIndex()))
		dir.CarriedFrom = s.carriedFrom(t, s.doc.Result(t, p.GetIndex()))
	}
	if member != p.GetMember() {
		p.Gpus = nil
	}
	p.Member, p.Directory, p.Spec, p.Reason, p.EarlierGrace = member, dir, spec.GetId(), clip(why), nil
}

// dropOrigin forgets the snapshot that a directory could not be filled from.
func dropOrigin(p *pb.Placement) {
	p.Snapshots = slices.DeleteFunc(p.Snapshots, func(o *pb.Snapshot) bool {
		return o.GetManifest() == p.GetDirectory().GetFromManifest()
	})
}
