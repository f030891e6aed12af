package work

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Groups stops and starts ranks together, for programs and tasks alike.
type Groups struct {
	base
	rebalancer *sched.Rebalancer
}

// A group is either whole or at rest. Trouble with any rank stops them all, and they give up their room.
// It then forms again: every rank books a member, those that change members travel by ordinary moves,
// and all start in the one commit that switches those.

func (s *Groups) edit(work *pb.Program, change func(*pb.Group)) {
	s.Doc.Groups.Put(s.Doc.Group(work))
	s.Doc.Groups.Edit(s.Doc.Group(work), change)
}

func (s *Groups) forget(id string) {
	s.Doc.Groups.Delete(id)
	s.placements.Backoff.Clear(id)
}

// tend stops a group that cannot go on whole, and gives up on one that cannot finish forming.
func (s *Groups) tend(work *pb.Program) {
	ranks := s.Doc.Ranks(work)
	if s.Doc.Forming(work) {
		if why := s.unformable(work, ranks); why != "" {
			s.disband(work, why, "")
		}
	} else if slices.ContainsFunc(ranks, fleet.Started) {
		if why := s.trouble(work, ranks); why != "" {
			s.disband(work, why, "")
		}
	}
	if s.Doc.Forming(work) || slices.ContainsFunc(ranks,
		func(p *pb.Placement) bool { return !fleet.Started(p) || !s.Doc.Up(p.GetMember()) }) {
		s.Agenda.Unsettled.Add(fleet.ProgramID(work))
	}
}

func (s *Groups) unformable(work *pb.Program, ranks []*pb.Placement) string {
	on := s.Doc.Group(work).GetFormingOn()
	if len(ranks) != len(on) || work.GetDeleting() || fleet.Halting(s.Doc.Tasks.Get(fleet.ProgramID(work))) {
		return "it was changed while it formed"
	}
	for i, p := range ranks {
		switch {
		case !s.Doc.Up(on[i]):
			return on[i] + " went down while it formed"
		case p.GetMove() == "" && p.GetMember() != on[i]:
			return fmt.Sprintf("rank %d could not move to %s", i, on[i])
		}
	}
	return ""
}

// trouble says why a group that has started must stop.
// A member that is only silent is none: its rank may well be running.
func (s *Groups) trouble(work *pb.Program, ranks []*pb.Placement) string {
	t := s.Doc.Tasks.Get(fleet.ProgramID(work))
	if work.GetDeleting() || fleet.Halting(t) {
		return ""
	}
	if t == nil && (len(ranks) != int(work.GetReplicas()) || len(ranks) != int(s.Doc.Group(work).GetSize())) {
		return "its number of ranks has changed"
	}
	for i, p := range ranks {
		if p.GetMove() != "" {
			continue
		}
		if !fleet.Started(p) {
			return fmt.Sprintf("rank %d has stopped", p.GetIndex())
		}
		ranks[i] = s.placements.NoteParking(fleet.Unit{p}).Head()
		if t == nil && p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING {
			s.placements.Backoff.Reset(fleet.ProgramID(work), placement.RestartDelay(p.GetFailures()))
			return fmt.Sprintf("rank %d on %s %s", p.GetIndex(), p.GetMember(), p.GetLastExit())
		}
		if t == nil && p.GetSpec() != work.GetSpec() {
			return "its spec has changed"
		}
		if cause, why := s.moves.Compulsion(fleet.Unit{ranks[i]}); cause != pb.MoveCause_MOVE_CAUSE_UNSPECIFIED &&
			s.Doc.Up(p.GetMember()) {
			return why
		}
	}
	return ""
}

// disband has every rank save and stop. One that is moving is seen to once its move has ended.
func (s *Groups) disband(work *pb.Program, why, actor string) {
	news := s.Doc.Forming(work)
	for _, p := range s.Doc.Ranks(work) {
		if p.GetMove() == "" && p.GetMember() != "" && (fleet.Started(p) || p.GetHalt() == pb.Halt_HALT_FORCED_OFF) {
			s.placements.Halt(p, pb.Halt_HALT_QUEUED)
			news = true
		}
	}
	if news {
		s.edit(work, func(g *pb.Group) { g.FormingOn, g.Why = nil, commit.Clip(why) })
		s.EmitWork(work, "group.stopping", actor, "stops whole: %s", why)
	}
}

// AtRest reports whether a rank is known not to run, or has been given up with its member.
func (s *Groups) AtRest(p *pb.Placement, g *pb.Group) bool {
	member := p.GetMember()
	switch {
	case member == "":
		return true
	case p.GetMove() != "" || fleet.Started(p):
		return false
	case s.Doc.Up(member):
		return fleet.Resting(p)
	}
	return (slices.Contains(g.GetGivenUp(), member) || !s.Doc.IsMember(member)) &&
		s.members.Silence(member) >= s.members.LeaseRunsOut(member, p)
}

// Seat finds a member for each rank, or says why it cannot.
func (s *Groups) Seat(ranks []*pb.Placement, g *pb.Group, admit func(string) bool) (members []string, why string) {
	members = make([]string, len(ranks))
	stays := func(p *pb.Placement) bool {
		here := p.GetMember()
		return s.Doc.Up(here) && !slices.Contains(members, here) && admit(here) &&
			s.view.Fits(s.view.Demand(fleet.Unit{p}), s.Doc.Members.Get(here)) == nil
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
		if s.Doc.Up(p.GetMember()) && s.Doc.Rooted(fleet.Unit{p}) != "" {
			return nil, fmt.Sprintf("rank %d cannot start on %s now, and it has migrate: never", i, p.GetMember())
		}
		others := s.view.Rank(s.view.Demand(fleet.Unit{p})).Where(func(c sched.Candidate) bool {
			theirs := slices.ContainsFunc(ranks, func(o *pb.Placement) bool { return o.GetMember() == c.Member && o != p })
			return !theirs && !slices.Contains(members, c.Member) && admit(c.Member) && s.placements.Backoff.Allows(p, c.Member)
		})
		switch best, ok := others.Without(p.GetMember()).Best(); {
		case ok:
			members[i] = best.Member
		case stays(p):
			members[i] = p.GetMember()
		default:
			why, _ = others.Where(func(c sched.Candidate) bool { return c.Refusal != nil }).WhyNone("")
			return nil, fmt.Sprintf("all %d ranks need a member each, and for rank %d, %s", len(ranks), i, why)
		}
	}
	return members, ""
}

// Form books a member for every rank, or for none. ranks holds them all, in order.
func (s *Groups) Form(work *pb.Program, ranks []*pb.Placement, admit func(string) bool) bool {
	g := s.Doc.Group(work)
	wait, _ := s.placements.Backoff.Left(fleet.ProgramID(work))
	if s.Doc.Forming(work) || wait > 0 ||
		slices.ContainsFunc(ranks, func(p *pb.Placement) bool { return !s.AtRest(p, g) }) {
		return false
	}
	members, why := s.Seat(ranks, g, admit)
	if why != "" {
		return false
	}
	s.placements.Backoff.Clear(fleet.ProgramID(work))
	s.edit(work, func(g *pb.Group) { g.FormingOn, g.Leaving, g.GivenUp = members, nil, nil })
	if why = "its group forms"; g.GetWhy() != "" {
		why += " again, after " + g.GetWhy()
	}
	for i, p := range ranks {
		s.book(s.placements.Update(p), members[i], why)
	}
	s.Launch(work)
	return true
}

// book gives a rank its room, and has it wait there for the others.
func (s *Groups) book(p *pb.Placement, member, why string) {
	here := p.GetMember()
	switch kept := s.Doc.Up(here) && p.GetDirectory().GetEstablished(); {
	case kept && here != member:
		s.moves.Start(fleet.Unit{p}, member, pb.MoveCause_MOVE_CAUSE_RESUME, why, "")
	case kept:
		s.placements.HoldRoom(p, member, "")
	default:
		if s.Doc.Up(here) {
			s.members.Release(here, p.GetDirectory())
		}
		if p.GetAttempt() > 0 {
			why += "; " + s.placements.Origin(p)
		}
		s.placements.HoldRoom(p, member, "placed on "+member+": "+why)
	}
}

// Launch starts every rank of a group that is forming, once all of its moves could switch.
func (s *Groups) Launch(work *pb.Program) {
	ranks := s.Doc.Ranks(work)
	if s.unformable(work, ranks) != "" || slices.ContainsFunc(ranks, func(p *pb.Placement) bool {
		move := s.Doc.Moves.Get(p.GetMove())
		return move != nil && !s.moves.CouldSwitch(move)
	}) {
		return
	}
	members := s.Doc.Group(work).GetFormingOn()
	s.edit(work, func(g *pb.Group) {
		// A new port each time gets round one that is taken, and keeps a straggler from joining.
		g.Generation, g.Size, g.FormingOn = g.GetGeneration()+1, uint32(len(ranks)), nil
		g.Checkpoint = cmp.Or(fleet.LatestSnapshot(ranks[0]).GetChanges(), ranks[0].GetDirectory().GetCarriedOver())
		if g.CheckpointFrom = nil; fleet.LatestSnapshot(ranks[0]).GetChanges() == "" {
			g.CheckpointFrom = cmp.Or(ranks[0].GetDirectory(), &pb.Directory{}).CarriedFrom
		}
		g.MasterAddr = s.masterAddr(members)
		g.MasterPort, g.Peers = s.masterPort(work, g, members[0]), s.peers(work, members)
	})
	for _, p := range ranks {
		if move := s.Doc.Moves.Get(p.GetMove()); move != nil {
			s.moves.Switch(move)
		} else {
			s.placements.Restart(p)
		}
	}
	s.EmitWork(work, "group.formed", "", "starts on %s", strings.Join(members, ", "))
}

// Reform carries out a proposal.
func (s *Groups) Reform(p sched.Proposal, actor string) {
	s.edit(p.Work, func(g *pb.Group) { g.Leaving, g.GivenUp = p.Leaving, p.Lost })
	s.rebalancer.Reformed(p.Work, s.Now.Elapsed)
	s.EmitWork(p.Work, "group.reforming", actor, "%s", p.String())
	s.disband(p.Work, cmp.Or(actor, "the rebalancer")+" re-formed it", actor)
	s.Agenda.Due.Add(fleet.ProgramID(p.Work))
}

// ReformDue carries out the proposals of groups that allow it.
// A lost member is first waited for, as it is for any work.
func (s *Groups) ReformDue(proposals []sched.Proposal) {
	for _, p := range proposals {
		awaited := func(member string) bool {
			return s.members.Silence(member) < s.members.Patience(member, s.Doc.Ranks(p.Work))
		}
		if s.HasRoom() && !s.Doc.Forming(p.Work) && !slices.ContainsFunc(p.Lost, awaited) {
			s.Reform(p, "")
		}
	}
}
