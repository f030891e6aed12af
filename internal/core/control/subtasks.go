package control

import (
	"cmp"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxReseeds ends a subtask whose directory keeps being lost, as when its shipped code has left the store.
const maxReseeds = 3

// tendSubtask takes the next step for one placement of a task.
func (s *State) tendSubtask(t *pb.Task, p *pb.Placement) {
	if p.GetMove() != "" {
		return
	}
	r := s.reportOf(p)
	p = s.noteLosses(s.steer(t, p), r)
	switch abandoned := fleet.StateOf(fleet.Current(t), p.GetIndex()) == fleet.SubCanceled; {
	case t.GetWork().GetLockstep() && s.tendRank(t, p, r):
	case fleet.Retired(p):
		s.finishRetiring(p)
	case p.GetMember() == "":
		if abandoned {
			s.conclude(t, p, unstored(exitCancelled), "was cancelled while it waited")
		}
	case !s.doc.Up(p.GetMember()):
		s.subtaskLost(t, p)
	case r.ended() && r.GetOutcome() != nil && s.takeOutcome(t, p, r):
	case r.ended() && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED:
		s.subtaskInterrupted(t, p, r)
	default:
		s.watch(t, s.observe(p))
	}
}

// steer halts a placement as its task's state asks.
func (s *State) steer(t *pb.Task, p *pb.Placement) *pb.Placement {
	want := p.GetHalt()
	switch pausing := t.GetState() == fleet.Pausing || t.GetState() == fleet.Paused; {
	case t.GetWork().GetDeleting():
		want = pb.Halt_HALT_RETIRED
	case p.GetMember() == "":
	case t.GetState() == fleet.Reverting && t.GetStage() != fleet.RevertStage || fleet.StateOf(fleet.Current(t), p.GetIndex()) == fleet.SubCanceled:
		want = pb.Halt_HALT_CANCELLED
	case want == pb.Halt_HALT_SPOILT:
	case pausing && fleet.MobilityOf(s.doc.Spec(p)).Resumable:
		want = pb.Halt_HALT_PAUSED
	case !pausing && want == pb.Halt_HALT_PAUSED:
		want = pb.Halt_HALT_QUEUED
	}
	if want == p.GetHalt() {
		return p
	}
	return s.halt(p, want)
}

// collected reports whether a halt is a subtask's end.
func (s *State) collected(p *pb.Placement) bool {
	return p.GetHalt() == pb.Halt_HALT_CANCELLED || p.GetHalt() == pb.Halt_HALT_SPOILT || p.GetHalt() == pb.Halt_HALT_FORCED_OFF && !fleet.MobilityOf(s.doc.Spec(p)).Resumable
}

// addRunTime leaves out what has to be repeated, which must not count against a time limit.
func addRunTime(p *pb.Placement, r report) {
	ran := max(r.GetRanFor().AsDuration(), 0) - max(r.interruption().GetLost().AsDuration(), 0)
	p.RanFor = durationpb.New(max(p.GetRanFor().AsDuration()+ran, 0))
}

// watch looks after a subtask that has not come to its end.
func (s *State) watch(t *pb.Task, p *pb.Placement) {
	stopped, running := p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED, fleet.In(fleet.Current(t), fleet.SubRunning).Has(p.GetIndex())
	if s.collected(p) {
		return
	}
	if p.GetSpec() != t.GetWork().GetSpec() {
		p = s.rebook(p)
	}
	switch {
	case stopped && !p.GetDirectory().GetEstablished():
		s.startOver(t, p)
	case fleet.Resting(p) && running && p.GetHalt() == pb.Halt_HALT_PAUSED:
		s.shift(t, fleet.One(p.GetIndex()), fleet.SubRunning, fleet.SubPaused)
	case fleet.Resting(p) && running:
		s.shift(t, fleet.One(p.GetIndex()), fleet.SubRunning, fleet.SubPending)
	case t.GetRunner() != nil:
		s.tendRunner(t, p)
	case t.GetWork().GetLockstep() || s.revoked(p):
	case p.GetHalt() == pb.Halt_HALT_UNSPECIFIED || p.GetHalt() == pb.Halt_HALT_FORCED_OFF:
		s.force(fleet.Unit{p})
	}
}

// startOver is for a subtask that was stopped before its directory was durable. If it had begun, that is left to be kept for a day.
func (s *State) startOver(t *pb.Task, p *pb.Placement) {
	r := s.reportOf(p)
	switch {
	case r.Report == nil:
		s.revisit(p)
		return
	case !r.GetBegun():
		s.takeBack(t, p)
		return
	case fleet.MobilityOf(s.doc.Spec(p)).Once:
		s.conclude(t, p, unstored(exitFailure), "was stopped before its directory had reached the disk"+notIdempotent)
		return
	}
	s.requeue(t, p)
}

// revoked stops a revocable subtask once others have wanted its CPU for owner_for. It reports whether it has.
func (s *State) revoked(p *pb.Placement) bool {
	if !s.doc.Spec(p).GetNeeds().GetRevocable() || p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
		return false
	}
	s.revisit(p)
	c := s.contact(p.GetMember())
	if s.view.Slack(s.doc.Members.Get(p.GetMember())) >= 0 {
		c.squeezedAt = nil
		return false
	}
	if c.squeezedAt = cmp.Or(c.squeezedAt, new(s.now.Elapsed)); s.now.Elapsed-*c.squeezedAt < s.doc.Settings().OwnerFor {
		return false
	}
	s.emitRoutine(s.halt(p, pb.Halt_HALT_QUEUED), "revoked", "stops, since the CPU that it borrowed on %s is wanted back", p.GetMember())
	return true
}

// rebook gives a subtask its modified spec. One that cannot grow where it is stops, and competes for room again.
func (s *State) rebook(p *pb.Placement) *pb.Placement {
	switch {
	case s.view.Misfit(fleet.Unit{p}) == nil || fleet.Resting(p):
		s.stir()
		return s.update(p)
	case p.GetHalt() != pb.Halt_HALT_PAUSED && p.GetHalt() != pb.Halt_HALT_QUEUED && fleet.MobilityOf(s.doc.Spec(p)).Resumable:
		p = s.halt(p, pb.Halt_HALT_QUEUED)
		s.emitFor(p, "stopping", "stops, since %s has no room for what it now needs", p.GetMember())
	default:
		s.revisit(p)
	}
	return p
}

const notIdempotent = "; it is not idempotent, so it is not run again"

// narrowStep is the most subtasks of which every start and success is an event, and every result is kept.
const narrowStep = 64

func narrow(t *pb.Task) bool { return fleet.Total(fleet.Current(t)) <= narrowStep }

// emitRoutine keeps a sweep from pushing everything else out of the event stream.
func (s *State) emitRoutine(p *pb.Placement, kind, format string, args ...any) {
	if t := s.doc.Task(p); t == nil || narrow(t) {
		s.emitFor(p, kind, format, args...)
	}
}

// requeue parts a subtask from its member.
func (s *State) requeue(t *pb.Task, p *pb.Placement) {
	if fleet.In(fleet.Current(t), fleet.SubRunning).Has(p.GetIndex()) {
		s.shift(t, fleet.One(p.GetIndex()), fleet.SubRunning, fleet.SubPending)
	}
	s.leaveMember(p)
}

// subtaskInterrupted starts again what sublet, or a restart of its machine, has cut short. That spends no retry.
func (s *State) subtaskInterrupted(t *pb.Task, p *pb.Placement, r report) {
	if p = s.interrupt(p, r); fleet.MobilityOf(s.doc.Spec(p)).Once || r.GetLost() && p.GetReseeds() > maxReseeds {
		s.conclude(t, p, &pb.Outcome{ExitCode: exitFailure}, p.GetLastExit())
	} else {
		s.recoverEnded(p, r)
	}
}

// subtaskLost is for a subtask, rank or runner whose member is down.
func (s *State) subtaskLost(t *pb.Task, p *pb.Placement) {
	member, cancelled, paused := p.GetMember(), p.GetHalt() == pb.Halt_HALT_CANCELLED, p.GetHalt() == pb.Halt_HALT_PAUSED
	if fleet.Resting(p) && paused && s.isMember(member) {
		s.watch(t, p)
		return
	}
	// Until it is given up for lost, the service would count on it for the next job.
	if t.GetRunner() != nil && !t.GetRunner().GetBusy() && !cancelled {
		s.yield(t, member+" is down", false)
		t = s.doc.Tasks.Get(fleet.TaskID(t))
	}
	if !s.overdue(fleet.Unit{p}) {
		return
	}
	silent := member + " was silent for " + units.Seconds(s.silence(member))
	rank := t.GetWork().GetLockstep() && !halting(t) && !paused
	switch _, elsewhere := s.choices(fleet.Unit{p}).Best(); {
	case cancelled:
		s.conclude(t, p, unstored(exitCancelled), "was cancelled while "+silent)
	case fleet.MobilityOf(s.doc.Spec(p)).Once:
		s.conclude(t, s.noteLost(p), unstored(exitFailure), "was lost, as "+silent+notIdempotent)
	case rank && len(t.GetSubtasks().GetSucceed()) > 0:
		s.conclude(t, p, unstored(exitFailure), "was lost after another rank had ended")
	case !elsewhere && !paused && s.isMember(member):
		// Until there is somewhere else to go it stays assigned, and simply carries on if its member returns.
	case rank:
		s.disband(t.GetWork(), member+" was lost", "")
		s.requeue(t, s.noteLost(p))
	default:
		p = s.noteLost(p)
		s.emitFor(p, "requeued", "is queued again, as %s; %s", silent, s.origin(p))
		s.requeue(t, s.noteExit(p, "was lost, as "+silent))
	}
}

// unstored is the outcome of a subtask whose member has given none.
func unstored(exitCode uint32) *pb.Outcome { return &pb.Outcome{ExitCode: exitCode, Unstored: true} }
