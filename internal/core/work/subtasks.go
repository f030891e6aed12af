package work

import (
	"cmp"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Subtasks takes the next step for each placement of a task.
type Subtasks struct {
	base
	records *Records
	groups  *Groups
	runners *Runners
	uses    *Uses
	health  *liveness.Health
	runs    *queue.History
	// squeezedAt has, by member, since when its revocable guests are in others' way.
	squeezedAt map[string]*time.Duration
}

// maxReseeds ends a subtask whose directory keeps being lost, as when its shipped code has left the store.
const maxReseeds = 3

// tend takes the next step for one placement of a task.
func (s *Subtasks) tend(t *pb.Task, p *pb.Placement) {
	if p.GetMove() != "" {
		return
	}
	r := s.members.ReportOf(p)
	p = s.placements.NoteLosses(s.steer(t, p), r)
	switch abandoned := fleet.StateOf(fleet.Current(t), p.GetIndex()) == fleet.SubCanceled; {
	case t.GetWork().GetLockstep() && s.tendRank(t, p, r):
	case fleet.Retired(p):
		s.placements.Retire(p)
	case p.GetMember() == "":
		if abandoned {
			s.conclude(t, p, unstored(ExitCancelled), "was cancelled while it waited")
		}
	case !s.Doc.Up(p.GetMember()):
		s.lost(t, p)
	case r.Ended() && r.GetOutcome() != nil && s.takeOutcome(t, p, r):
	case r.Ended() && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED:
		s.interrupted(t, p, r)
	default:
		s.watch(t, s.placements.Observe(p))
	}
}

// steer halts a placement as its task's state asks.
func (s *Subtasks) steer(t *pb.Task, p *pb.Placement) *pb.Placement {
	want := p.GetHalt()
	named := func(indexes fleet.Ranges) bool { return t.GetStage() == fleet.WorkStage && indexes.Has(p.GetIndex()) }
	switch pausing := t.GetState() == fleet.Pausing || t.GetState() == fleet.Paused || named(t.GetPausedByIndex()); {
	case t.GetWork().GetDeleting():
		want = pb.Halt_HALT_RETIRED
	case p.GetMember() == "":
	case t.GetState() == fleet.Reverting && t.GetStage() != fleet.RevertStage ||
		fleet.StateOf(fleet.Current(t), p.GetIndex()) == fleet.SubCanceled:
		want = pb.Halt_HALT_CANCELLED
	case named(t.GetCancelledByIndex()):
		want = pb.Halt_HALT_CANCELLED
	case want == pb.Halt_HALT_SPOILT:
	case pausing && fleet.MobilityOf(s.Doc.Spec(p)).Resumable:
		want = pb.Halt_HALT_PAUSED
	case !pausing && want == pb.Halt_HALT_PAUSED:
		want = pb.Halt_HALT_QUEUED
	}
	if want == p.GetHalt() {
		return p
	}
	return s.placements.Halt(p, want)
}

// watch looks after a subtask that has not come to its end.
func (s *Subtasks) watch(t *pb.Task, p *pb.Placement) {
	stopped, running := p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED,
		fleet.In(fleet.Current(t), fleet.SubRunning).Has(p.GetIndex())
	if s.Doc.Collected(p) {
		return
	}
	if p.GetSpec() != t.GetWork().GetSpec() {
		p = s.rebook(p)
	}
	switch {
	case stopped && !p.GetDirectory().GetEstablished():
		s.startOver(t, p)
	case fleet.Resting(p) && running && p.GetHalt() == pb.Halt_HALT_PAUSED:
		s.records.Shift(t, fleet.One(p.GetIndex()), fleet.SubRunning, fleet.SubPaused)
	case fleet.Resting(p) && running:
		s.records.Shift(t, fleet.One(p.GetIndex()), fleet.SubRunning, fleet.SubPending)
	case t.GetRunner() != nil:
		s.runners.tend(t, p)
	case t.GetWork().GetLockstep() || s.revoked(p) || s.parted(t, p):
	case p.GetHalt() == pb.Halt_HALT_UNSPECIFIED || p.GetHalt() == pb.Halt_HALT_FORCED_OFF:
		s.moves.Force(fleet.Unit{p})
	}
}

// startOver is for a subtask that was stopped before its directory was durable.
// If it had begun, that is left to be kept for a day.
func (s *Subtasks) startOver(t *pb.Task, p *pb.Placement) {
	r := s.members.ReportOf(p)
	switch {
	case r.Report == nil:
		s.Agenda.Revisit(p)
		return
	case !r.GetBegun():
		s.takeBack(t, p)
		return
	case fleet.MobilityOf(s.Doc.Spec(p)).Once:
		s.conclude(t, p, unstored(exitFailure), "was stopped before its directory had reached the disk"+notIdempotent)
		return
	}
	s.requeue(t, p)
}

// revoked stops a revocable subtask once others have wanted its CPU for owner_for. It reports whether it has.
func (s *Subtasks) revoked(p *pb.Placement) bool {
	if !s.Doc.Spec(p).GetNeeds().GetRevocable() || p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
		return false
	}
	s.Agenda.Revisit(p)
	member := p.GetMember()
	if s.view.Slack(s.Doc.Members.Get(p.GetMember())) >= 0 {
		delete(s.squeezedAt, member)
		return false
	}
	s.squeezedAt[member] = cmp.Or(s.squeezedAt[member], new(s.Now.Elapsed))
	if s.Now.Elapsed-*s.squeezedAt[member] < s.Doc.Settings().OwnerFor {
		return false
	}
	s.EmitRoutine(s.placements.Halt(p, pb.Halt_HALT_QUEUED), "revoked",
		"stops, since the CPU that it borrowed on %s is wanted back", p.GetMember())
	return true
}

// parted stops a subtask whose anchor is stopping or has left. It reports whether it has.
func (s *Subtasks) parted(t *pb.Task, p *pb.Placement) bool {
	name := t.GetWork().GetColocateWith()
	if name == "" || p.GetHalt() != pb.Halt_HALT_UNSPECIFIED && p.GetHalt() != pb.Halt_HALT_FORCED_OFF ||
		!s.Doc.CanFollow(p) {
		return false
	}
	anchor := s.Doc.AnchorOn(t.GetWork(), p.GetMember())
	if fleet.Started(anchor) && s.Doc.Moves.Get(anchor.GetMove()).GetStep() <= pb.MoveStep_MOVE_STEP_WARM {
		return false
	}
	s.EmitRoutine(s.placements.Halt(p, pb.Halt_HALT_QUEUED), "stopping",
		"stops, to carry on beside %s once that runs again", name)
	return true
}

// rebook gives a subtask its modified spec. One that cannot grow where it is stops, and competes for room again.
func (s *Subtasks) rebook(p *pb.Placement) *pb.Placement {
	switch {
	case s.view.Misfit(fleet.Unit{p}) == nil || fleet.Resting(p):
		s.Agenda.RoomFreed = true
		return s.placements.Update(p)
	case p.GetHalt() != pb.Halt_HALT_PAUSED && p.GetHalt() != pb.Halt_HALT_QUEUED &&
		fleet.MobilityOf(s.Doc.Spec(p)).Resumable:
		p = s.placements.Halt(p, pb.Halt_HALT_QUEUED)
		s.EmitFor(p, "stopping", "stops, since %s has no room for what it now needs", p.GetMember())
	default:
		s.Agenda.Revisit(p)
	}
	return p
}

const notIdempotent = "; it is not idempotent, so it is not run again"

// requeue parts a subtask from its member.
func (s *Subtasks) requeue(t *pb.Task, p *pb.Placement) {
	if fleet.In(fleet.Current(t), fleet.SubRunning).Has(p.GetIndex()) {
		s.records.Shift(t, fleet.One(p.GetIndex()), fleet.SubRunning, fleet.SubPending)
	}
	s.placements.Requeue(p)
}

// interrupted starts again what sublet, or a restart of its machine, has cut short. That spends no retry.
func (s *Subtasks) interrupted(t *pb.Task, p *pb.Placement, r liveness.Report) {
	if p = s.placements.Interrupt(p, r); fleet.MobilityOf(s.Doc.Spec(p)).Once ||
		r.GetLost() && p.GetReseeds() > maxReseeds {
		s.conclude(t, p, &pb.Outcome{ExitCode: exitFailure}, p.GetLastExit())
	} else {
		s.placements.Recover(p, r)
	}
}

// lost is for a subtask, rank or runner whose member is down.
func (s *Subtasks) lost(t *pb.Task, p *pb.Placement) {
	member, cancelled, paused := p.GetMember(), p.GetHalt() == pb.Halt_HALT_CANCELLED, p.GetHalt() == pb.Halt_HALT_PAUSED
	if fleet.Resting(p) && paused && s.Doc.IsMember(member) {
		s.watch(t, p)
		return
	}
	// Until it is given up for lost, the service would count on it for the next job.
	if t.GetRunner() != nil && !t.GetRunner().GetBusy() && !cancelled {
		s.runners.Yield(t, member+" is down", false)
		t = s.Doc.Tasks.Get(fleet.TaskID(t))
	}
	if !s.placements.Overdue(fleet.Unit{p}) {
		return
	}
	silent := member + " was silent for " + units.Seconds(s.members.Silence(member))
	rank := t.GetWork().GetLockstep() && !fleet.Halting(t) && !paused
	switch _, elsewhere := s.view.Choices(fleet.Unit{p}).Best(); {
	case cancelled:
		s.conclude(t, p, unstored(ExitCancelled), "was cancelled while "+silent)
	case fleet.MobilityOf(s.Doc.Spec(p)).Once:
		s.conclude(t, s.placements.Lose(p), unstored(exitFailure), "was lost, as "+silent+notIdempotent)
	case !elsewhere && !paused && s.Doc.IsMember(member):
		// Until there is somewhere else to go it stays assigned, and simply carries on if its member returns.
	case rank:
		s.groups.disband(t.GetWork(), member+" was lost", "")
		s.requeue(t, s.placements.Lose(p))
	default:
		p = s.placements.Lose(p)
		s.EmitFor(p, "requeued", "is queued again, as %s; %s", silent, s.placements.Origin(p))
		s.requeue(t, s.placements.NoteExit(p, pb.End_END_UNSPECIFIED, "was lost, as "+silent))
	}
}

// unstored is the outcome of a subtask whose member has given none.
func unstored(exitCode uint32) *pb.Outcome { return &pb.Outcome{ExitCode: exitCode, Unstored: true} }
