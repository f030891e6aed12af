package control

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// takeWrite runs a write at most once. Each handler checks everything before it changes anything.
func (s *State) takeWrite(in Write) Reply {
	id := fleet.ReceiptID(in.Caller, in.Request.GetKey())
	if receipt := s.doc.Receipts.Get(id); receipt != nil {
		return Reply{Message: receipt.GetReply()}
	}
	if err := cmp.Or(s.permit(in), s.checkReceipts(in), s.checkBacklog(in.Request)); err != nil {
		return Reply{Err: err}
	}
	events := len(s.events)
	reply, err := s.write(in)
	if err != nil {
		return Reply{Err: err}
	}
	if in.Request.GetKey() != "" && len(s.events) > events {
		receipt := &pb.Receipt{Key: id, Caller: in.Caller, Version: s.version(), Reply: reply}
		s.doc.Receipts.Put(receipt)
		s.noteReceipt(receipt)
	}
	return Reply{Message: reply}
}

func (s *State) write(in Write) (*pb.WriteReply, error) {
	switch req := in.Request.(type) {
	case *pb.ApplyRequest:
		return s.apply(in.Caller, req)
	case *pb.DeleteRequest:
		return s.delete(in.Caller, req)
	case *pb.TaskRequest:
		return s.request(in.Caller, req)
	case *pb.FetchedRequest:
		return s.takeFetched(req), nil
	case *pb.StoreReport:
		return s.takeStoreReport(req), nil
	case *pb.MoveRequest:
		return s.requestMove(in.Caller, req)
	case *pb.ReformRequest:
		return s.requestReform(in.Caller, req)
	case *pb.FairShares:
		return s.takeShares(req), nil
	case *pb.RunnerRequest:
		return s.runnerRequest(req)
	case *pb.PinRequest:
		return s.pin(in.Caller, req)
	case *pb.CordonRequest:
		return s.cordon(in.Caller, req)
	case *pb.SetRequest:
		return s.set(in.Caller, req)
	case *pb.SecretRequest:
		return s.secret(in.Caller, req)
	case *pb.InviteRequest:
		return s.invite(req)
	case *pb.AdmitRequest:
		return s.admit(req)
	case *pb.RevokeRequest:
		return s.revoke(in.Caller, req)
	}
	return nil, fleet.Refuse(fleet.Invalid, "%T is not a write", in.Request)
}

func effect(name, result, note string) *pb.WriteReply {
	return &pb.WriteReply{Effects: []*pb.Effect{{Name: name, Result: result, Note: note}}}
}

// findWork returns a program, or the like part of a task.
func (s *State) findWork(keyspace, name string) (*pb.Program, error) {
	if program := s.doc.Work(fleet.Qualify(keyspace, name)); program != nil {
		return program, nil
	}
	if err := s.notAPool(keyspace, name); err != nil {
		return nil, err
	}
	hint := "`sublet ps --all` lists none in this keyspace"
	if names := s.doc.WorkNames(keyspace); len(names) > 0 {
		hint = suggest.Hint(name, "names", names)
	}
	return nil, fleet.Refuse(fleet.NotFound, "no program or task %.80q; %s", name, hint)
}

func (s *State) editWork(work *pb.Program, change func(*pb.Program)) {
	if t := s.doc.Tasks.Get(fleet.ProgramID(work)); t != nil {
		s.doc.Tasks.Edit(t, func(t *pb.Task) { change(t.GetWork()) })
	} else {
		s.doc.Programs.Edit(work, change)
	}
}

func (s *State) kind(work *pb.Program) string {
	if s.doc.Tasks.Get(fleet.ProgramID(work)) != nil {
		return "task"
	}
	return "program"
}

// findReplicas resolves NAME or NAME/INDEX.
func (s *State) findReplicas(keyspace, text string) (*pb.Program, []*pb.Placement, error) {
	name, index, err := fleet.ParseReplica(text)
	if err != nil {
		return nil, nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	program, err := s.findWork(keyspace, name)
	if err != nil {
		return nil, nil, err
	}
	if index == nil {
		return program, s.doc.Replicas(fleet.ProgramID(program)), nil
	}
	p := s.doc.Placements.Get(fleet.ReplicaID(fleet.ProgramID(program), *index))
	if p == nil {
		return nil, nil, fleet.Refuse(fleet.NotFound, "%s has no replica %d placed; `sublet show %s` lists them", name, *index, name)
	}
	return program, []*pb.Placement{p}, nil
}

func (s *State) findMember(name string) (*pb.Member, error) {
	if member := s.doc.Members.Get(name); member != nil {
		return member, nil
	}
	return nil, fleet.Refuse(fleet.NotFound, "no member %.80q; %s", name, suggest.List("members", s.doc.Members.IDs()))
}

func (s *State) requestMove(caller string, req *pb.MoveRequest) (*pb.WriteReply, error) {
	program, replicas, err := s.findReplicas(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	target, err := s.findMember(req.GetMember())
	if err != nil {
		return nil, err
	}
	name, to := req.GetName(), target.GetName()
	switch {
	case s.doc.Tasks.Get(fleet.ProgramID(program)).GetRunner() != nil:
		return nil, fleet.Refuse(fleet.Conflict, "%s is a runner, which never moves; cancel it, and its pool starts another", name)
	case program.GetEverywhere():
		return nil, fleet.Refuse(fleet.Conflict, "%s runs everywhere, so it does not move; use avoid to keep it off a member", name)
	case program.GetLockstep():
		return nil, fleet.Refuse(fleet.Conflict, "%s is a group, whose ranks do not move one by one; use `sublet reform`, or drain a member", program.GetName())
	case len(replicas) > 1:
		return nil, fleet.Refuse(fleet.Invalid, "%s has %d placements; name one, as in %s/%d", name, len(replicas), name, replicas[0].GetIndex())
	case len(replicas) == 0 || replicas[0].GetMember() == "" || fleet.Retired(replicas[0]):
		return nil, fleet.Refuse(fleet.Conflict, "%s has nothing placed to move; `sublet why %s` says why", name, name)
	}
	unit := s.doc.UnitOf(replicas[0])
	from := unit.Head().GetMember()
	if from == to && !unit.Moving() {
		return effect(name, "unchanged", "it is already on "+to), nil
	}
	if err := s.checkMove(name, unit, target); err != nil {
		return nil, err
	}
	move := s.startMove(unit, to, pb.MoveCause_MOVE_CAUSE_REQUEST, caller+" asked for it", caller)
	reply := effect(strings.Join(move.GetPrograms(), ", "), "moving", fmt.Sprintf("from %s to %s", from, to))
	reply.Move = move.GetId()
	return reply, nil
}

func (s *State) checkMove(name string, unit fleet.Unit, target *pb.Member) error {
	from, to := unit.Head().GetMember(), target.GetName()
	refuse := func(code uint32, format string, args ...any) error {
		return fleet.Refuse(code, "cannot move %s to %s: %s", name, to, fmt.Sprintf(format, args...))
	}
	if rooted := s.doc.Rooted(unit); rooted != "" {
		return refuse(fleet.Conflict, "%s has migrate: never; change that and apply it again", rooted)
	}
	if bound, why := s.view.Bound(unit); bound != "" && bound != to {
		return refuse(fleet.Conflict, "%s is %s; use `sublet pin` or `sublet unpin`", unit.Head().GetProgram(), why)
	}
	if unit.Moving() {
		return refuse(fleet.TryLater, "it is already moving")
	}
	if p := unit.Head(); s.doc.Task(p) != nil && p.GetHalt() != pb.Halt_HALT_UNSPECIFIED && p.GetHalt() != pb.Halt_HALT_FORCED_OFF {
		return refuse(fleet.Conflict, "it is stopped or stopping; `sublet pin` chooses where it carries on")
	} else if s.unready(p) && s.doc.Up(from) {
		return refuse(fleet.TryLater, "it is still starting")
	}
	if !s.doc.Up(from) {
		return refuse(fleet.Conflict, "its member %s is down; `sublet why %s` says what happens next", from, name)
	}
	if refusal := s.view.Fits(s.view.Demand(unit), target); refusal != nil {
		return refuse(fleet.Conflict, "%s %s; %s", to, refusal.Detail, refusal.Remedy)
	}
	if !s.canMove(from, to) {
		return refuse(fleet.TryLater, "%s or %s is already in %d moves", from, to, maxMovesPerMember)
	}
	return nil
}

func (s *State) pin(caller string, req *pb.PinRequest) (*pb.WriteReply, error) {
	if name, _, ok := strings.Cut(req.GetName(), "/"); ok {
		return nil, fleet.Refuse(fleet.Invalid, "a pin holds for all of a program's replicas; name %.63s, or use `sublet move` for one", name)
	}
	program, err := s.findWork(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	name, member, result := program.GetName(), req.GetMember(), "unpinned"
	if r := s.doc.Tasks.Get(fleet.ProgramID(program)).GetRunner(); r != nil {
		return nil, fleet.Refuse(fleet.Conflict, "%s is a runner, which never moves; give its pool %s a require", name, r.GetPool())
	}
	if member != "" {
		if err := s.checkPin(program, member); err != nil {
			return nil, err
		}
		result = "pinned"
	}
	if program.GetPin() == member {
		return effect(name, "unchanged", ""), nil
	}
	s.editWork(program, func(p *pb.Program) { p.Pin, p.PinnedByHand = member, member != "" })
	for _, p := range s.doc.Replicas(fleet.ProgramID(program)) {
		s.backoff.ClearTargets(fleet.PlacementID(p))
	}
	note := ""
	if member != "" {
		note = "to " + member
	}
	s.emit(&pb.Event{Kind: s.kind(program) + "." + result, Keyspace: program.GetKeyspace(), Name: name, Member: member, Actor: caller},
		"%s", strings.TrimSpace(name+" is "+result+" "+note))
	return effect(name, result, note), nil
}

func (s *State) checkPin(program *pb.Program, member string) error {
	if _, err := s.findMember(member); err != nil {
		return err
	}
	name := program.GetName()
	switch {
	case program.GetEverywhere():
		return fleet.Refuse(fleet.Conflict, "%s runs everywhere, so it cannot be pinned; use require to choose its members", name)
	case program.GetLockstep():
		return fleet.Refuse(fleet.Conflict, "%s is a group, with a member for each rank; use require to choose them", name)
	case program.GetColocateWith() != "":
		return fleet.Refuse(fleet.Conflict, "%s follows %s; pin that instead", name, program.GetColocateWith())
	}
	if refusal := s.view.Excluded(program, member); refusal != nil {
		return fleet.Refuse(fleet.Conflict, "%s %s; %s first", member, refusal.Detail, refusal.Remedy)
	}
	for _, p := range s.doc.Replicas(fleet.ProgramID(program)) {
		if rooted := s.doc.Rooted(s.doc.UnitOf(p)); rooted != "" && p.GetMember() != "" && p.GetMember() != member {
			return fleet.Refuse(fleet.Conflict, "%s is on %s, and %s has migrate: never; change that and apply it again", name, p.GetMember(), rooted)
		}
	}
	return nil
}

func (s *State) cordon(caller string, req *pb.CordonRequest) (*pb.WriteReply, error) {
	member, err := s.findMember(req.GetMember())
	if err != nil {
		return nil, err
	}
	result, cordoned, draining := "", true, member.GetDraining()
	switch req.GetCordon() {
	case pb.Cordon_CORDON_LIFT:
		result, cordoned, draining = "uncordoned", false, false
	case pb.Cordon_CORDON_SET:
		result = "cordoned"
	case pb.Cordon_CORDON_DRAIN:
		result, draining = "drained", true
	case pb.Cordon_CORDON_UNSPECIFIED:
	}
	switch {
	case result == "":
		return nil, fleet.Refuse(fleet.Invalid, "cordon must be CORDON_LIFT, CORDON_SET or CORDON_DRAIN")
	case member.GetCordoned() == cordoned && member.GetDraining() == draining && (cordoned || len(member.GetFailing()) == 0):
		return effect(member.GetName(), "unchanged", ""), nil
	}
	s.doc.Members.Edit(member, func(m *pb.Member) {
		if m.Cordoned, m.Draining = cordoned, draining; draining {
			m.Strays = nil
		} else if !cordoned {
			m.Failing = nil
		}
	})
	s.emit(&pb.Event{Kind: "member." + result, Member: member.GetName(), Actor: caller}, "%s is %s", member.GetName(), result)
	return effect(member.GetName(), result, ""), nil
}

func (s *State) set(caller string, req *pb.SetRequest) (*pb.WriteReply, error) {
	before := s.doc.Settings()
	if formula := strings.TrimSpace(req.GetValues()["formula"]); formula != "" {
		if err := queue.CheckFormula(formula); err != nil {
			return nil, fleet.Refuse(fleet.Invalid, "setting formula: %s", clip(err.Error()))
		}
	}
	if err := s.doc.Set(req.GetValues()); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	s.rebalancer.Wake()
	reply := &pb.WriteReply{}
	for _, name := range slices.Sorted(maps.Keys(req.GetValues())) {
		was, now := cmp.Or(before.Text(name), "none"), cmp.Or(s.doc.Settings().Text(name), "none")
		result, note := "unchanged", now
		if was != now {
			result, note = "set", "to "+now
			s.emit(&pb.Event{Kind: "settings.changed", Name: name, Actor: caller}, "%s is now %s (it was %s)", name, now, was)
		}
		reply.Effects = append(reply.Effects, &pb.Effect{Name: name, Result: result, Note: note})
	}
	return reply, nil
}
