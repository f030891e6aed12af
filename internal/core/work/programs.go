package work

import (
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Programs keeps up the replicas that each program asks for.
type Programs struct {
	base
	groups *Groups
}

// tendRanks is tendProgram's part for a program in lockstep.
func (s *Programs) tendRanks(program *pb.Program) {
	for _, p := range s.Doc.Replicas(fleet.ProgramID(program)) {
		switch r := s.members.ReportOf(p); {
		case p.GetMove() != "":
		case fleet.Retired(p):
			s.placements.Retire(p)
		case r.GetLost() && fleet.Started(p):
			s.placements.LoseDirectory(s.placements.Observe(p))
		case !s.Doc.Forming(program):
			s.placements.Observe(p)
		}
	}
	s.groups.tend(program)
	if ranks := s.Doc.Replicas(fleet.ProgramID(program)); len(ranks) > 0 && len(ranks) == int(program.GetReplicas()) &&
		!slices.ContainsFunc(ranks, fleet.Retired) {
		s.groups.Form(program, ranks, func(string) bool { return true })
	}
}

// Tend takes the next step for each of a program's replicas.
func (s *Programs) Tend(program *pb.Program) {
	id := fleet.ProgramID(program)
	if !program.GetLockstep() {
		s.tendReplicas(program)
	} else if s.HasRoom() {
		s.tendRanks(program)
	}
	switch {
	case !s.HasRoom():
		s.Agenda.Due.Add(id)
	case program.GetDeleting() && len(s.Doc.Replicas(id)) == 0:
		s.Doc.Programs.Delete(id)
		s.groups.forget(id)
		s.EmitWork(program, "program.deleted", "", "is gone")
	}
}

func (s *Programs) tendReplicas(program *pb.Program) {
	hopeless := map[placing]bool{}
	for _, replica := range s.Doc.Replicas(fleet.ProgramID(program)) {
		if s.HasRoom() {
			// An earlier replica's decision may have replaced this record.
			s.tendReplica(s.Doc.Placements.Get(fleet.PlacementID(replica)), hopeless)
		}
	}
	s.rollOut(program)
}

// Scale creates the replicas that are missing and retires those that are not wanted.
func (s *Programs) Scale(program *pb.Program) {
	id, covered := fleet.ProgramID(program), fleet.Set{}
	for _, p := range s.Doc.Replicas(id) {
		wanted := !program.GetDeleting() && p.GetIndex() < program.GetReplicas()
		if program.GetEverywhere() && !program.GetDeleting() {
			wanted = p.GetMember() != "" && !covered.Has(p.GetMember()) && s.view.Excluded(program, p.GetMember()) == nil
		}
		covered.Add(p.GetMember())
		if !wanted && !fleet.Retired(p) && p.GetMove() == "" && s.HasRoom() {
			s.placements.Halt(p, pb.Halt_HALT_RETIRED)
		}
	}
	switch {
	case program.GetDeleting():
	case program.GetEverywhere():
		s.cover(program, covered)
	default:
		// A retired replica keeps its index until it has stopped, so its successor never runs beside it.
		for index := range program.GetReplicas() {
			if s.Doc.Placements.Get(fleet.ReplicaID(id, index)) == nil && s.HasRoom() {
				s.placements.Add(fleet.NewReplica(program, index))
			}
		}
	}
}

// cover gives a program that runs everywhere a replica on each member that can take one.
func (s *Programs) cover(program *pb.Program, covered fleet.Set) {
	id, index := fleet.ProgramID(program), uint32(0)
	demand := s.view.Demand(fleet.Unit{fleet.NewReplica(program, 0)})
	for _, member := range s.Doc.Members.All() {
		if covered.Has(member.GetName()) || s.view.Excluded(program, member.GetName()) != nil {
			continue
		}
		if s.view.Fits(demand, member) != nil || !s.HasRoom() {
			s.Agenda.Unsettled.Add(id)
			continue
		}
		for s.Doc.Placements.Get(fleet.ReplicaID(id, index)) != nil {
			index++
		}
		s.settle(fleet.NewReplica(program, index), member.GetName(), "it runs everywhere")
	}
}

// rollOut gives a changed spec to one running replica at a time; the next waits until that one has
// proved ok. Replicas that are not running have nothing to lose, and get it at once.
func (s *Programs) rollOut(program *pb.Program) {
	var running []*pb.Placement
	for _, p := range s.Doc.Replicas(fleet.ProgramID(program)) {
		switch {
		case p.GetSpec() == program.GetSpec() || fleet.Retired(p) || !s.HasRoom():
		case p.GetMember() == "":
			s.placements.Update(p)
		case p.GetMove() != "" || !s.Doc.Up(p.GetMember()) || s.view.Misfit(s.Doc.UnitOf(p)) != nil:
			s.Agenda.Revisit(p)
		case p.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING:
			running = append(running, p)
		default:
			s.rollTo(p)
		}
	}
	if len(running) > 0 && s.HasRoom() && s.Unproved(program) == nil {
		s.rollTo(running[0])
	}
}

// Unproved returns a replica that has the current spec and has yet to prove ok, or nil.
func (s *Programs) Unproved(program *pb.Program) *pb.Placement {
	for _, p := range s.Doc.Replicas(fleet.ProgramID(program)) {
		if p.GetSpec() == program.GetSpec() && s.Doc.Up(p.GetMember()) && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED &&
			p.GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING {
			return p
		}
	}
	return nil
}

func (s *Programs) rollTo(p *pb.Placement) {
	if p = s.placements.Update(p); p.GetHalt() == pb.Halt_HALT_UNSPECIFIED {
		s.EmitFor(s.placements.Restart(p), "updated", "restarts on %s with its new spec", p.GetMember())
	}
}
