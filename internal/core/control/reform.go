package control

import (
	"cmp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (s *State) requestReform(caller string, req *pb.ReformRequest) (*pb.WriteReply, error) {
	work, err := s.findWork(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	name, t := work.GetName(), s.doc.Tasks.Get(fleet.ProgramID(work))
	switch {
	case !work.GetLockstep():
		return nil, fleet.Refuse(fleet.Invalid, "%s is no lockstep group; `sublet move` moves other work", name)
	case t != nil && (t.GetState() != fleet.Running || len(t.GetSubtasks().GetSucceed()) > 0) || work.GetDeleting():
		return nil, fleet.Refuse(fleet.Conflict, "cannot re-form %s: it is not running, or some rank has ended", name)
	case s.forming(work) || fleet.Unit(s.ranks(work)).Moving():
		return nil, fleet.Refuse(fleet.TryLater, "%s is forming already", name)
	}
	proposal, hindrance := s.view.Propose(work)
	if hindrance != "" {
		return nil, fleet.Refuse(fleet.Conflict, "cannot re-form %s: %s", name, hindrance)
	}
	if len(proposal.Leaving) == 0 {
		return effect(name, "unchanged", "(no other set of members is better)"), nil
	}
	s.reform(proposal, caller)
	return effect(name, "re-forming", "on "+strings.Join(proposal.Members, ", ")), nil
}

func (s *State) reform(p sched.Proposal, actor string) {
	s.editGroup(p.Work, func(g *pb.Group) { g.Leaving, g.GivenUp = p.Leaving, p.Lost })
	s.rebalancer.Reformed(p.Work, s.now.Elapsed)
	s.emitGroup(p.Work, "reforming", actor, "%s", p.String())
	s.disband(p.Work, cmp.Or(actor, "the rebalancer")+" re-formed it", actor)
	s.due.Add(fleet.ProgramID(p.Work))
}

// reformDue carries out the proposals of groups that allow it. A lost member is first waited for, as it is for any work.
func (s *State) reformDue(proposals []sched.Proposal) {
	for _, p := range proposals {
		awaited := func(member string) bool { return s.silence(member) < s.patience(member, s.ranks(p.Work)) }
		if s.room() && !s.forming(p.Work) && !slices.ContainsFunc(p.Lost, awaited) {
			s.reform(p, "")
		}
	}
}

// explainRank covers a rank that is not simply starting or running. For the rest it returns "".
func (s *State) explainRank(p *pb.Placement) (now, change string) {
	work := s.doc.Program(p)
	g, member := s.groupOf(work), p.GetMember()
	switch {
	case p.GetMove() != "" || fleet.Retired(p) || halting(s.doc.Task(p)) || p.GetHalt() == pb.Halt_HALT_PAUSED:
		return "", ""
	case member != "" && !s.doc.Up(member) && !slices.Contains(g.GetGivenUp(), member):
		return member + " is down, and the group needs every rank", member + " returning; or `sublet reform " + work.GetName() + "`, after which " + s.origin(p)
	case started(p):
		return "", ""
	case s.forming(work):
		return "it has its member, and waits for other ranks to reach theirs", "their moves; `sublet moves` shows them"
	}
	ranks := s.ranks(work)
	if t := s.doc.Task(p); t != nil {
		ranks = s.taskRanks(t)
	}
	now = "it waits with its group"
	if g.GetWhy() != "" {
		now += ", which stopped as " + g.GetWhy()
	}
	if slices.ContainsFunc(ranks, func(p *pb.Placement) bool { return !s.atRest(p, g) }) {
		return now, "every rank being known to have stopped"
	}
	if _, why := s.seat(ranks, g, func(string) bool { return true }); why != "" {
		return now + "; " + why, "room on enough members at once"
	}
	return now, "its turn"
}
