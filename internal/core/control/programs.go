package control

import (
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (s *State) tendProgram(program *pb.Program) {
	id := fleet.ProgramID(program)
	if !program.GetLockstep() {
		s.tendReplicas(program)
	} else if s.room() {
		s.tendRanks(program)
	}
	switch {
	case !s.room():
		s.due.Add(id)
	case program.GetDeleting() && len(s.doc.Replicas(id)) == 0:
		s.doc.Programs.Delete(id)
		s.forgetGroup(id)
		s.emit(&pb.Event{Kind: "program.deleted", Keyspace: program.GetKeyspace(), Name: program.GetName()}, "%s is gone", program.GetName())
	}
}

func (s *State) tendReplicas(program *pb.Program) {
	hopeless := map[placing]bool{}
	for _, replica := range s.doc.Replicas(fleet.ProgramID(program)) {
		if s.room() {
			// An earlier replica's decision may have replaced this record.
			s.tend(s.doc.Placements.Get(fleet.PlacementID(replica)), hopeless)
		}
	}
	s.rollOut(program)
}

// scale creates the replicas that are missing and retires those that are not wanted.
func (s *State) scale(program *pb.Program) {
	id, covered := fleet.ProgramID(program), fleet.Set{}
	for _, p := range s.doc.Replicas(id) {
		wanted := !program.GetDeleting() && p.GetIndex() < program.GetReplicas()
		if program.GetEverywhere() && !program.GetDeleting() {
			wanted = p.GetMember() != "" && !covered.Has(p.GetMember()) && s.view.Excluded(program, p.GetMember()) == nil
		}
		covered.Add(p.GetMember())
		if !wanted && !fleet.Retired(p) && p.GetMove() == "" && s.room() {
			s.halt(p, pb.Halt_HALT_RETIRED)
		}
	}
	switch {
	case program.GetDeleting():
	case program.GetEverywhere():
		s.cover(program, covered)
	default:
		// A retired replica keeps its index until it has stopped, so its successor never runs beside it.
		for index := range program.GetReplicas() {
			if s.doc.Placements.Get(fleet.ReplicaID(id, index)) == nil && s.room() {
				s.add(newReplica(program, index))
			}
		}
	}
}

func newReplica(program *pb.Program, index uint32) *pb.Placement {
	return &pb.Placement{
		Keyspace: program.GetKeyspace(), Program: program.GetName(), Index: index, Spec: program.GetSpec(),
		State: pb.PlacementState_PLACEMENT_STATE_PENDING,
	}
}

// cover gives a program that runs everywhere a replica on each member that can take one.
func (s *State) cover(program *pb.Program, covered fleet.Set) {
	id, index := fleet.ProgramID(program), uint32(0)
	demand := s.view.Demand(fleet.Unit{newReplica(program, 0)})
	for _, member := range s.doc.Members.All() {
		if covered.Has(member.GetName()) || s.view.Excluded(program, member.GetName()) != nil {
			continue
		}
		if s.view.Fits(demand, member) != nil || !s.room() {
			s.unsettled.Add(id)
			continue
		}
		for s.doc.Placements.Get(fleet.ReplicaID(id, index)) != nil {
			index++
		}
		s.settle(newReplica(program, index), member.GetName(), "it runs everywhere")
	}
}

// rollOut gives a changed spec to one running replica at a time; the next waits until that one has
// proved ok. Replicas that are not running have nothing to lose, and get it at once.
func (s *State) rollOut(program *pb.Program) {
	var running []*pb.Placement
	for _, p := range s.doc.Replicas(fleet.ProgramID(program)) {
		switch {
		case p.GetSpec() == program.GetSpec() || fleet.Retired(p) || !s.room():
		case p.GetMember() == "":
			s.update(p)
		case p.GetMove() != "" || !s.doc.Up(p.GetMember()) || s.view.Misfit(s.doc.UnitOf(p)) != nil:
			s.revisit(p)
		case p.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING:
			running = append(running, p)
		default:
			s.rollTo(p)
		}
	}
	if len(running) > 0 && s.room() && s.unproved(program) == nil {
		s.rollTo(running[0])
	}
}

// unproved returns a replica that has the current spec and has yet to prove ok, or nil.
func (s *State) unproved(program *pb.Program) *pb.Placement {
	for _, p := range s.doc.Replicas(fleet.ProgramID(program)) {
		if p.GetSpec() == program.GetSpec() && s.doc.Up(p.GetMember()) && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED &&
			p.GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING {
			return p
		}
	}
	return nil
}

func (s *State) rollTo(p *pb.Placement) {
	if p = s.update(p); p.GetHalt() == pb.Halt_HALT_UNSPECIFIED {
		s.emitFor(s.restart(p), "updated", "restarts on %s with its new spec", p.GetMember())
	}
}
