package control

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A group is either whole or at rest. Trouble with any rank stops them all, and they give up their room. It then forms again:
// every rank books a member, those that change members travel by ordinary moves, and all start in the one commit that switches those.

// Masters' ports lie between those that agents give out and the kernel's ephemeral ones.
const firstMasterPort, masterPorts = 30000, 2700

func (s *State) groupOf(work *pb.Program) *pb.Group {
	return cmp.Or(s.doc.Groups.Get(fleet.ProgramID(work)), &pb.Group{Keyspace: work.GetKeyspace(), Name: work.GetName()})
}

func (s *State) editGroup(work *pb.Program, change func(*pb.Group)) {
	s.doc.Groups.Put(s.groupOf(work))
	s.doc.Groups.Edit(s.groupOf(work), change)
}

func (s *State) forgetGroup(id string) {
	s.doc.Groups.Delete(id)
	s.backoff.Clear(id)
}

func (s *State) forming(work *pb.Program) bool {
	return work.GetLockstep() && len(s.groupOf(work).GetFormingOn()) > 0
}

func (s *State) emitGroup(work *pb.Program, kind, actor, format string, args ...any) {
	s.emit(&pb.Event{Kind: "group." + kind, Keyspace: work.GetKeyspace(), Name: work.GetName(), Actor: actor}, "%s %s", work.GetName(), fmt.Sprintf(format, args...))
}

func (s *State) ranks(work *pb.Program) []*pb.Placement {
	return slices.DeleteFunc(s.doc.Replicas(fleet.ProgramID(work)), fleet.Retired)
}

func started(p *pb.Placement) bool {
	return p.GetMember() != "" && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED
}

// tendGroup stops a group that cannot go on whole, and gives up on one that cannot finish forming.
func (s *State) tendGroup(work *pb.Program) {
	ranks := s.ranks(work)
	if s.forming(work) {
		if why := s.unformable(work, ranks); why != "" {
			s.disband(work, why, "")
		}
	} else if slices.ContainsFunc(ranks, started) {
		if why := s.trouble(work, ranks); why != "" {
			s.disband(work, why, "")
		}
	}
	if s.forming(work) || slices.ContainsFunc(ranks, func(p *pb.Placement) bool { return !started(p) || !s.doc.Up(p.GetMember()) }) {
		s.unsettled.Add(fleet.ProgramID(work))
	}
}

func (s *State) unformable(work *pb.Program, ranks []*pb.Placement) string {
	on := s.groupOf(work).GetFormingOn()
	if len(ranks) != len(on) || work.GetDeleting() || halting(s.doc.Tasks.Get(fleet.ProgramID(work))) {
		return "it was changed while it formed"
	}
	for i, p := range ranks {
		switch {
		case !s.doc.Up(on[i]):
			return on[i] + " went down while it formed"
		case p.GetMove() == "" && p.GetMember() != on[i]:
			return fmt.Sprintf("rank %d could not move to %s", i, on[i])
		}
	}
	return ""
}

// trouble says why a group that has started must stop. A member that is only silent is none: its rank may well be running.
func (s *State) trouble(work *pb.Program, ranks []*pb.Placement) string {
	t := s.doc.Tasks.Get(fleet.ProgramID(work))
	if work.GetDeleting() || halting(t) {
		return ""
	}
	if t == nil && (len(ranks) != int(work.GetReplicas()) || len(ranks) != int(s.groupOf(work).GetSize())) {
		return "its number of ranks has changed"
	}
	for i, p := range ranks {
		if p.GetMove() != "" {
			continue
		}
		if !started(p) {
			return fmt.Sprintf("rank %d has stopped", p.GetIndex())
		}
		ranks[i] = s.noteParking(fleet.Unit{p}).Head()
		if t == nil && p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING {
			s.backoff.Reset(fleet.ProgramID(work), restartDelay(p.GetFailures()))
			return fmt.Sprintf("rank %d on %s %s", p.GetIndex(), p.GetMember(), p.GetLastExit())
		}
		if t == nil && p.GetSpec() != work.GetSpec() {
			return "its spec has changed"
		}
		if cause, why := s.compulsion(fleet.Unit{ranks[i]}); cause != pb.MoveCause_MOVE_CAUSE_UNSPECIFIED && s.doc.Up(p.GetMember()) {
			return why
		}
	}
	return ""
}

// disband has every rank save and stop. One that is moving is seen to once its move has ended.
func (s *State) disband(work *pb.Program, why, actor string) {
	news := s.forming(work)
	for _, p := range s.ranks(work) {
		if p.GetMove() == "" && p.GetMember() != "" && (started(p) || p.GetHalt() == pb.Halt_HALT_FORCED_OFF) {
			s.halt(p, pb.Halt_HALT_QUEUED)
			news = true
		}
	}
	if news {
		s.editGroup(work, func(g *pb.Group) { g.FormingOn, g.Why = nil, clip(why) })
		s.emitGroup(work, "stopping", actor, "stops whole: %s", why)
	}
}

// atRest reports whether a rank is known not to run, or has been given up with its member.
func (s *State) atRest(p *pb.Placement, g *pb.Group) bool {
	member := p.GetMember()
	switch {
	case member == "":
		return true
	case p.GetMove() != "" || started(p):
		return false
	case s.doc.Up(member):
		return fleet.Resting(p)
	}
	return (slices.Contains(g.GetGivenUp(), member) || !s.isMember(member)) && s.silence(member) >= s.leaseRunsOut(member, p)
}

// seat finds a member for each rank, or says why it cannot.
func (s *State) seat(ranks []*pb.Placement, g *pb.Group, admit func(string) bool) (members []string, why string) {
	members = make([]string, len(ranks))
	stays := func(p *pb.Placement) bool {
		here := p.GetMember()
		return s.doc.Up(here) && !slices.Contains(members, here) && admit(here) && s.view.Fits(s.view.Demand(fleet.Unit{p}), s.doc.Members.Get(here)) == nil
	}
	for i, p := range ranks {
		if !slices.Contains(g.GetLeaving(), p.GetMember()) && stays(p) {
			members[i] = p.GetMember()
		}
	}
	for i, p := range ranks {
		if members[i] != "" {
			continue
		}
		if s.doc.Up(p.GetMember()) && s.doc.Rooted(fleet.Unit{p}) != "" {
			return nil, fmt.Sprintf("rank %d cannot start on %s now, and it has migrate: never", i, p.GetMember())
		}
		others := s.view.Rank(s.view.Demand(fleet.Unit{p})).Where(func(c sched.Candidate) bool {
			theirs := slices.ContainsFunc(ranks, func(o *pb.Placement) bool { return o.GetMember() == c.Member && o != p })
			return !theirs && !slices.Contains(members, c.Member) && admit(c.Member) && s.backoff.Allows(p, c.Member)
		})
		switch best, ok := others.Without(p.GetMember()).Best(); {
		case ok:
			members[i] = best.Member
		case stays(p):
			members[i] = p.GetMember()
		default:
			why, _ = others.Where(func(c sched.Candidate) bool { return c.Refusal != nil }).WhyNone()
			return nil, fmt.Sprintf("all %d ranks need a member each, and for rank %d, %s", len(ranks), i, why)
		}
	}
	return members, ""
}

// form books a member for every rank, or for none. ranks holds them all, in order.
func (s *State) form(work *pb.Program, ranks []*pb.Placement, admit func(string) bool) bool {
	g := s.groupOf(work)
	wait, _ := s.backoff.Left(fleet.ProgramID(work))
	if s.forming(work) || wait > 0 || slices.ContainsFunc(ranks, func(p *pb.Placement) bool { return !s.atRest(p, g) }) {
		return false
	}
	members, why := s.seat(ranks, g, admit)
	if why != "" {
		return false
	}
	s.backoff.Clear(fleet.ProgramID(work))
	s.editGroup(work, func(g *pb.Group) { g.FormingOn, g.Leaving, g.GivenUp = members, nil, nil })
	if why = "its group forms"; g.GetWhy() != "" {
		why += " again, after " + g.GetWhy()
	}
	for i, p := range ranks {
		s.book(s.update(p), members[i], why)
	}
	s.launch(work)
	return true
}

// book gives a rank its room, and has it wait there for the others.
func (s *State) book(p *pb.Placement, member, why string) {
	here := p.GetMember()
	switch kept := s.doc.Up(here) && p.GetDirectory().GetEstablished(); {
	case kept && here != member:
		s.startMove(fleet.Unit{p}, member, pb.MoveCause_MOVE_CAUSE_RESUME, why, "")
	case kept:
		s.holdRoom(p, member, "")
	default:
		if s.doc.Up(here) {
			s.release(here, p.GetDirectory())
		}
		if p.GetAttempt() > 0 {
			why += "; " + s.origin(p)
		}
		s.holdRoom(p, member, "placed on "+member+": "+why)
	}
}

// launch starts every rank of a group that is forming, once all of its moves could switch.
func (s *State) launch(work *pb.Program) {
	ranks := s.ranks(work)
	if s.unformable(work, ranks) != "" || slices.ContainsFunc(ranks, func(p *pb.Placement) bool {
		move := s.doc.Moves.Get(p.GetMove())
		return move != nil && (move.GetStep() != pb.MoveStep_MOVE_STEP_STOP || !s.legs(move)[0].source.stopped())
	}) {
		return
	}
	members := s.groupOf(work).GetFormingOn()
	s.editGroup(work, func(g *pb.Group) {
		// A new port each time gets round one that is taken, and keeps a straggler from joining.
		g.Generation, g.Size, g.FormingOn = g.GetGeneration()+1, uint32(len(ranks)), nil
		g.Checkpoint = cmp.Or(latestSnapshot(ranks[0]).GetChanges(), ranks[0].GetDirectory().GetCarriedOver())
		if g.CheckpointFrom = nil; latestSnapshot(ranks[0]).GetChanges() == "" {
			g.CheckpointFrom = cmp.Or(ranks[0].GetDirectory(), &pb.Directory{}).CarriedFrom
		}
		g.MasterAddr = s.doc.Members.Get(members[0]).GetFacts().GetAddress()
		g.MasterPort = s.masterPort(work, g)
	})
	for _, p := range ranks {
		if move := s.doc.Moves.Get(p.GetMove()); move != nil {
			s.beginSwitch(move, s.legs(move))
		} else {
			s.restart(p)
		}
	}
	s.emitGroup(work, "formed", "", "starts on %s", strings.Join(members, ", "))
}

// masterPort passes over the ports of other groups at the same address, whose ranks would otherwise meet this one's.
func (s *State) masterPort(work *pb.Program, g *pb.Group) uint32 {
	taken := map[uint32]bool{}
	for _, other := range s.doc.Groups.All() {
		if other.GetMasterAddr() == g.GetMasterAddr() {
			taken[other.GetMasterPort()] = true
		}
	}
	n := crc32.ChecksumIEEE(fmt.Append(nil, s.doc.Head.GetIncarnation(), fleet.ProgramID(work))) + g.GetGeneration()
	for len(taken) < masterPorts && taken[firstMasterPort+n%masterPorts] {
		n++
	}
	return firstMasterPort + n%masterPorts
}

// tendRanks is tendProgram's part for a program in lockstep.
func (s *State) tendRanks(program *pb.Program) {
	for _, p := range s.doc.Replicas(fleet.ProgramID(program)) {
		switch r := s.reportOf(p); {
		case p.GetMove() != "":
		case fleet.Retired(p):
			s.finishRetiring(p)
		case r.GetLost() && started(p):
			s.loseDirectory(s.observe(p))
		case !s.forming(program):
			s.observe(p)
		}
	}
	s.tendGroup(program)
	if ranks := s.doc.Replicas(fleet.ProgramID(program)); len(ranks) > 0 && len(ranks) == int(program.GetReplicas()) && !slices.ContainsFunc(ranks, fleet.Retired) {
		s.form(program, ranks, func(string) bool { return true })
	}
}

func (s *State) rendezvous(p *pb.Placement) *pb.Rendezvous {
	if !s.doc.Program(p).GetLockstep() {
		return nil
	}
	g := s.groupOf(s.doc.Program(p))
	return &pb.Rendezvous{
		WorldSize: g.GetSize(), MasterAddr: g.GetMasterAddr(), MasterPort: g.GetMasterPort(), Checkpoint: g.GetCheckpoint(),
		CheckpointFrom: g.CheckpointFrom,
	}
}
