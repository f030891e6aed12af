package request

import (
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Delete removes programs, tasks, pools and accounts, all or none.
func (s *Definitions) Delete(caller string, req *pb.DeleteRequest) (*pb.WriteReply, error) {
	names := slices.Compact(slices.Sorted(slices.Values(req.GetNames())))
	if len(names) == 0 || len(names) > definition.MaxDefinitions {
		return nil, fleet.Refuse(fleet.Invalid, "one delete takes from 1 to %d names, not %d",
			definition.MaxDefinitions, len(names))
	}
	var programs []*pb.Program
	var accounts []string
	var pools []*pb.Pool
	for _, name := range names {
		if pool := s.Doc.Pools.Get(fleet.Qualify(req.GetKeyspace(), name)); pool != nil {
			pools = append(pools, pool)
			continue
		}
		if s.Doc.Accounts.Get(name) != nil && s.Doc.Work(fleet.Qualify(req.GetKeyspace(), name)) == nil {
			accounts = append(accounts, name)
			continue
		}
		program, err := s.deletable(req.GetKeyspace(), name, names)
		if err != nil {
			return nil, err
		}
		programs = append(programs, program)
	}
	for _, name := range accounts {
		if err := s.checkAccountDeletion(caller, name, accounts); err != nil {
			return nil, err
		}
	}
	reply := &pb.WriteReply{}
	for _, name := range accounts {
		s.Doc.Accounts.Delete(name)
		s.accountChanged(caller, name, "deleted")
		reply.Effects = append(reply.Effects, &pb.Effect{Name: name, Result: "deleted"})
	}
	for _, program := range programs {
		reply.Effects = append(reply.Effects, s.deleteWork(caller, program))
	}
	for _, pool := range pools {
		reply.Effects = append(reply.Effects, s.deletePool(caller, pool))
	}
	return reply, nil
}

func (s *Definitions) deletable(keyspace, name string, names []string) (*pb.Program, error) {
	if bare, _, ok := strings.Cut(name, "/"); ok {
		return nil, fleet.Refuse(fleet.Invalid,
			"one replica cannot be deleted, nor one subtask; name %.63s, or lower its replicas and apply it again", bare)
	}
	program, err := s.Doc.Find.Work(keyspace, name)
	if err != nil {
		return nil, err
	}
	companions := s.Doc.Companions(fleet.ProgramID(program))
	for _, t := range s.Doc.FollowingTasks(fleet.ProgramID(program)) {
		companions = append(companions, t.GetWork())
	}
	for _, companion := range companions {
		if other := companion.GetName(); !companion.GetDeleting() && !slices.Contains(names, other) {
			return nil, fleet.Refuse(fleet.Conflict, "%s colocates with %s; delete both with `sublet delete %s %s`",
				other, name, name, other)
		}
	}
	if t := s.Doc.Tasks.Get(fleet.ProgramID(program)); t.GetRunner() != nil && !fleet.Ended(t) {
		return nil, fleet.Refuse(fleet.Conflict, "%s is a runner of the pool %s; cancel it, or delete the pool",
			name, t.GetRunner().GetPool())
	}
	return program, nil
}

func (s *Definitions) deleteWork(caller string, program *pb.Program) *pb.Effect {
	effect := &pb.Effect{Name: program.GetName(), Result: "deleting"}
	for _, p := range s.Doc.Replicas(fleet.ProgramID(program)) {
		if s.members.ShownState(p) == pb.PlacementState_PLACEMENT_STATE_LOST {
			effect.Note = "(" + p.GetMember() + " is down, and the guest may run on there until its agent is back)"
		}
	}
	if !program.GetDeleting() {
		// A deleted program's links go now, so that it can be no part of a circle that a later apply closes.
		s.editWork(program, func(p *pb.Program) { p.Deleting, p.ColocateWith = true, "" })
		s.EmitWork(program, s.Doc.Kind(program)+".deleting", caller, "is being deleted")
	}
	return effect
}

func (s *Definitions) editWork(work *pb.Program, change func(*pb.Program)) {
	if t := s.Doc.Tasks.Get(fleet.ProgramID(work)); t != nil {
		s.Doc.Tasks.Edit(t, func(t *pb.Task) { change(t.GetWork()) })
	} else {
		s.Doc.Programs.Edit(work, change)
	}
}
