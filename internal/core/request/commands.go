package request

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/dispatch"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/move"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/core/work"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Commands carries out what is asked of work and members that exist.
type Commands struct {
	*commit.Commit
	view        sched.View
	rebalancer  *sched.Rebalancer
	placements  *placement.Lifecycle
	moves       *move.Moves
	bounds      *quota.Bounds
	work        *work.Work
	queue       *dispatch.Queue
	definitions *Definitions
}

// NewCommands keeps nothing outside the document.
func NewCommands(c *commit.Commit, view sched.View, rebalancer *sched.Rebalancer, placements *placement.Lifecycle,
	moves *move.Moves, bounds *quota.Bounds, work *work.Work, queue *dispatch.Queue, definitions *Definitions,
) *Commands {
	return &Commands{c, view, rebalancer, placements, moves, bounds, work, queue, definitions}
}

// RequestReform moves a group to the best set of members.
func (s *Commands) RequestReform(caller string, req *pb.ReformRequest) (*pb.WriteReply, error) {
	work, err := s.Doc.Find.Work(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	name, t := work.GetName(), s.Doc.Tasks.Get(fleet.ProgramID(work))
	switch {
	case !work.GetLockstep():
		return nil, fleet.Refuse(fleet.Invalid, "%s is no lockstep group; `sublet move` moves other work", name)
	case t != nil && (t.GetState() != fleet.Running || len(t.GetSubtasks().GetSucceed()) > 0) || work.GetDeleting():
		return nil, fleet.Refuse(fleet.Conflict, "cannot re-form %s: it is not running, or some rank has ended", name)
	case s.Doc.Forming(work) || fleet.Unit(s.Doc.Ranks(work)).Moving():
		return nil, fleet.Refuse(fleet.TryLater, "%s is forming already", name)
	}
	proposal, hindrance := s.view.Propose(work)
	if hindrance != "" {
		return nil, fleet.Refuse(fleet.Conflict, "cannot re-form %s: %s", name, hindrance)
	}
	if len(proposal.Leaving) == 0 {
		return commit.Effect(name, "unchanged", "(no other set of members is better)"), nil
	}
	s.work.Groups.Reform(proposal, caller)
	return commit.Effect(name, "re-forming", "on "+strings.Join(proposal.Members, ", ")), nil
}

// RequestMove starts the move that a user asks for.
func (s *Commands) RequestMove(caller string, req *pb.MoveRequest) (*pb.WriteReply, error) {
	program, replicas, err := s.Doc.Find.Replicas(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	target, err := s.Doc.Find.Member(req.GetMember())
	if err != nil {
		return nil, err
	}
	name, to := req.GetName(), target.GetName()
	switch {
	case s.Doc.Tasks.Get(fleet.ProgramID(program)).GetRunner() != nil:
		return nil, fleet.Refuse(fleet.Conflict,
			"%s is a runner, which never moves; cancel it, and its pool starts another", name)
	case program.GetEverywhere():
		return nil, fleet.Refuse(fleet.Conflict,
			"%s runs everywhere, so it does not move; use avoid to keep it off a member", name)
	case program.GetLockstep():
		return nil, fleet.Refuse(fleet.Conflict,
			"%s is a group, whose ranks do not move one by one; use `sublet reform`, or drain a member", program.GetName())
	case len(replicas) > 1:
		return nil, fleet.Refuse(fleet.Invalid, "%s has %d placements; name one, as in %s/%d",
			name, len(replicas), name, replicas[0].GetIndex())
	case len(replicas) == 0 || replicas[0].GetMember() == "" || fleet.Retired(replicas[0]):
		return nil, fleet.Refuse(fleet.Conflict, "%s has nothing placed to move; `sublet why %s` says why", name, name)
	}
	unit := s.Doc.UnitOf(replicas[0])
	from := unit.Head().GetMember()
	if from == to && !unit.Moving() {
		return commit.Effect(name, "unchanged", "it is already on "+to), nil
	}
	if err := s.checkMove(name, unit, target); err != nil {
		return nil, err
	}
	move := s.moves.Start(unit, to, pb.MoveCause_MOVE_CAUSE_REQUEST, caller+" asked for it", caller)
	reply := commit.Effect(strings.Join(move.GetPrograms(), ", "), "moving", fmt.Sprintf("from %s to %s", from, to))
	reply.Move = move.GetId()
	return reply, nil
}

func (s *Commands) checkMove(name string, unit fleet.Unit, target *pb.Member) error {
	from, to := unit.Head().GetMember(), target.GetName()
	refuse := func(code uint32, format string, args ...any) error {
		return fleet.Refuse(code, "cannot move %s to %s: %s", name, to, fmt.Sprintf(format, args...))
	}
	if rooted := s.Doc.Rooted(unit); rooted != "" {
		return refuse(fleet.Conflict, "%s has migrate: never; change that and apply it again", rooted)
	}
	if bound, why := s.view.Bound(unit); bound != "" && bound != to {
		return refuse(fleet.Conflict, "%s is %s; use `sublet pin` or `sublet unpin`", unit.Head().GetProgram(), why)
	}
	if unit.Moving() {
		return refuse(fleet.TryLater, "it is already moving")
	}
	if p := unit.Head(); s.Doc.Task(p) != nil && p.GetHalt() != pb.Halt_HALT_UNSPECIFIED &&
		p.GetHalt() != pb.Halt_HALT_FORCED_OFF {
		return refuse(fleet.Conflict, "it is stopped or stopping; `sublet pin` chooses where it carries on")
	} else if s.moves.Unready(p) && s.Doc.Up(from) {
		return refuse(fleet.TryLater, "it is still starting")
	}
	if !s.Doc.Up(from) {
		return refuse(fleet.Conflict, "its member %s is down; `sublet why %s` says what happens next", from, name)
	}
	if refusal := s.view.Fits(s.view.Demand(unit), target); refusal != nil {
		return refuse(fleet.Conflict, "%s %s; %s", to, refusal.String(), refusal.Remedy())
	}
	if !s.moves.CanMove(from, to) {
		return refuse(fleet.TryLater, "%s or %s is already in %d moves", from, to, move.MaxMovesPerMember)
	}
	return nil
}

// Pin ties work to a member, or with none frees it.
func (s *Commands) Pin(caller string, req *pb.PinRequest) (*pb.WriteReply, error) {
	if name, _, ok := strings.Cut(req.GetName(), "/"); ok {
		return nil, fleet.Refuse(fleet.Invalid,
			"a pin holds for all of a program's replicas; name %.63s, or use `sublet move` for one", name)
	}
	program, err := s.Doc.Find.Work(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	name, member, result := program.GetName(), req.GetMember(), "unpinned"
	if r := s.Doc.Tasks.Get(fleet.ProgramID(program)).GetRunner(); r != nil {
		return nil, fleet.Refuse(fleet.Conflict, "%s is a runner, which never moves; give its pool %s a require",
			name, r.GetPool())
	}
	if member != "" {
		if err := s.checkPin(program, member); err != nil {
			return nil, err
		}
		result = "pinned"
	}
	if program.GetPin() == member {
		return commit.Effect(name, "unchanged", ""), nil
	}
	s.definitions.editWork(program, func(p *pb.Program) { p.Pin, p.PinnedByHand = member, member != "" })
	for _, p := range s.Doc.Replicas(fleet.ProgramID(program)) {
		s.placements.Backoff.ClearTargets(fleet.PlacementID(p))
	}
	note := ""
	if member != "" {
		note = "to " + member
	}
	s.Emit(&pb.Event{
		Kind: s.Doc.Kind(program) + "." + result, Keyspace: program.GetKeyspace(), Name: name, Member: member, Actor: caller,
	},
		"%s", strings.TrimSpace(name+" is "+result+" "+note))
	return commit.Effect(name, result, note), nil
}

func (s *Commands) checkPin(program *pb.Program, member string) error {
	if _, err := s.Doc.Find.Member(member); err != nil {
		return err
	}
	name := program.GetName()
	switch {
	case program.GetEverywhere():
		return fleet.Refuse(fleet.Conflict,
			"%s runs everywhere, so it cannot be pinned; use require to choose its members", name)
	case program.GetLockstep():
		return fleet.Refuse(fleet.Conflict, "%s is a group, with a member for each rank; use require to choose them", name)
	case program.GetColocateWith() != "":
		return fleet.Refuse(fleet.Conflict, "%s follows %s; pin that instead", name, program.GetColocateWith())
	}
	if refusal := s.view.Excluded(program, member); refusal != nil {
		return fleet.Refuse(fleet.Conflict, "%s %s; %s first", member, refusal.String(), refusal.Remedy())
	}
	for _, p := range s.Doc.Replicas(fleet.ProgramID(program)) {
		if rooted := s.Doc.Rooted(s.Doc.UnitOf(p)); rooted != "" && p.GetMember() != "" && p.GetMember() != member {
			return fleet.Refuse(fleet.Conflict, "%s is on %s, and %s has migrate: never; change that and apply it again",
				name, p.GetMember(), rooted)
		}
	}
	return nil
}

// Cordon closes, drains or opens a member.
func (s *Commands) Cordon(caller string, req *pb.CordonRequest) (*pb.WriteReply, error) {
	member, err := s.Doc.Find.Member(req.GetMember())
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
	case member.GetCordoned() == cordoned && member.GetDraining() == draining &&
		(cordoned || len(member.GetFailing()) == 0):
		return commit.Effect(member.GetName(), "unchanged", ""), nil
	}
	s.Doc.Members.Edit(member, func(m *pb.Member) {
		if m.Cordoned, m.Draining = cordoned, draining; draining {
			m.Strays = nil
		} else if !cordoned {
			m.Failing = nil
		}
	})
	s.Emit(&pb.Event{Kind: "member." + result, Member: member.GetName(), Actor: caller}, "%s is %s",
		member.GetName(), result)
	return commit.Effect(member.GetName(), result, ""), nil
}

// Set changes settings, all or none.
func (s *Commands) Set(caller string, req *pb.SetRequest) (*pb.WriteReply, error) {
	before := s.Doc.Settings()
	if formula := strings.TrimSpace(req.GetValues()["formula"]); formula != "" {
		if err := queue.CheckFormula(formula); err != nil {
			return nil, fleet.Refuse(fleet.Invalid, "setting formula: %s", commit.Clip(err.Error()))
		}
	}
	if err := s.Doc.Set(req.GetValues()); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	s.rebalancer.Wake()
	reply := &pb.WriteReply{}
	for _, name := range slices.Sorted(maps.Keys(req.GetValues())) {
		was, now := cmp.Or(before.Text(name), "none"), cmp.Or(s.Doc.Settings().Text(name), "none")
		result, note := "unchanged", now
		if was != now {
			result, note = "set", "to "+now
			s.Emit(&pb.Event{Kind: "settings.changed", Name: name, Actor: caller}, "%s is now %s (it was %s)", name, now, was)
		}
		reply.Effects = append(reply.Effects, &pb.Effect{Name: name, Result: result, Note: note})
	}
	return reply, nil
}
