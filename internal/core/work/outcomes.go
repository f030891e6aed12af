package work

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// revertRetries are the least that on_revert gets.
	// Without a bound, one that always fails would keep its task from ever ending.
	revertRetries = 2
	// maxUnfit bounds the members that are tried for a command or a path that they turn out to lack.
	maxUnfit = 100
	// detailedFailures is how many of a step's failures have an event, and a result even without files.
	detailedFailures = 1000
)

// takeOutcome deals with a subtask that has come to an end. It returns false for one that is left to rest,
// and be tried again later.
func (s *Subtasks) takeOutcome(t *pb.Task, p *pb.Placement, r liveness.Report) bool {
	outcome, detail := r.GetOutcome(), commit.Clip(r.GetDetail())
	// An outcome is seen again for as long as a retry waits, and what was asked to stop says nothing of its member.
	// A command that has chosen the same code for itself has not asked to run again.
	asked := t.GetRetryOn() != 0 && outcome.GetExitCode() == t.GetRetryOn() && !outcome.GetExited()
	again := p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING
	if p.GetHalt() == pb.Halt_HALT_UNSPECIFIED && !again && !asked {
		s.uses.learnFromEnd(p, outcome)
		s.health.Judge(t, p, outcome)
	}
	switch {
	case p.GetHalt() == pb.Halt_HALT_CANCELLED:
		s.conclude(t, p, outcome, detail)
	case p.GetHalt() == pb.Halt_HALT_SPOILT:
		s.conclude(t, p, outcome, p.GetLastExit()+notIdempotent)
	case p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED && !s.Doc.Collected(p):
		return false
	case outcome.GetSucceeded():
		s.conclude(t, p, outcome, detail)
	case outcome.GetUnstarted() && !p.GetDirectory().GetEstablished():
		s.tryElsewhere(t, p, r)
	case r.GetInterrupted():
		s.conclude(t, p, outcome, detail+notIdempotent)
	case p.GetFailures() >= s.RetriesOf(t) || s.Doc.Collected(p) || t.GetRetryOn() != 0 && !asked:
		s.conclude(t, p, outcome, detail)
	case p.GetHalt() != pb.Halt_HALT_UNSPECIFIED:
		return false
	default:
		s.retry(t, p, r)
	}
	return true
}

// RetriesOf is how often each subtask of the present stage may be tried again.
func (s *Subtasks) RetriesOf(t *pb.Task) uint32 {
	if t.GetStage() == fleet.RevertStage {
		return max(t.GetRetries(), revertRetries)
	}
	return t.GetRetries()
}

// tryElsewhere takes a subtask back from a member that never started it.
// Once no member is left to try, the task cannot run.
func (s *Subtasks) tryElsewhere(t *pb.Task, p *pb.Placement, r liveness.Report) {
	member, detail := p.GetMember(), commit.Clip(r.GetDetail())
	if r.GetGoal() == pb.Goal_GOAL_RUN {
		_, known := t.GetUnfit()[member]
		t = s.Doc.Tasks.Edit(t, func(t *pb.Task) {
			if t.Unfit == nil {
				t.Unfit = map[string]string{}
			}
			t.Unfit[member] = detail
		})
		up := slices.DeleteFunc(s.Doc.Members.All(), func(m *pb.Member) bool { return !s.Doc.Up(m.GetName()) })
		// A setup that has never worked is likelier to be wrong itself than to have met the wrong member.
		badSetup := r.GetOutcome().GetSetupFailed() && t.GetStep() == 1 && len(t.GetSubtasks().GetSucceed()) == 0
		if badSetup || len(t.GetUnfit()) > maxUnfit || s.view.NeverFits(t.GetWork(), t, s.Doc.Spec(p), up) != "" {
			s.conclude(t, p, r.GetOutcome(), detail)
			return
		}
		if !known {
			s.EmitFor(p, "requeued", "on %s %s; other members are tried", member, detail)
		}
	}
	s.takeBack(t, s.placements.NoteExit(p, pb.End_END_UNSTARTED, detail))
}

// takeBack parts a subtask from a member on which it never began. If it was forced off, as for want of disk, it
// goes straight to another with room: the queue would choose the same one again, whose cores stand idle.
func (s *Subtasks) takeBack(t *pb.Task, p *pb.Placement) {
	s.members.Release(p.GetMember(), p.GetDirectory())
	unit := fleet.Unit{p}
	forcedOff := p.GetHalt() == pb.Halt_HALT_FORCED_OFF
	if forcedOff && t.GetRunner() == nil && !t.GetWork().GetLockstep() {
		if best, ok := s.unreserved(t, unit).Best(); ok {
			reason := fmt.Sprintf("placed on %s, as %s",
				best.Member, cmp.Or(p.GetParked(), "it could not start on "+p.GetMember()))
			s.EmitRoutine(s.placements.Place(p, best.Member, nil, reason), "replaced", "is %s", reason)
			return
		}
	}
	s.requeue(t, p)
}

// conclude is the end of a subtask, a plan or an on_revert.
func (s *Subtasks) conclude(t *pb.Task, p *pb.Placement, outcome *pb.Outcome, detail string) {
	from, to := fleet.StateOf(fleet.Current(t), p.GetIndex()), fleet.SubFailed
	if t.GetStage() == fleet.PlanStage && outcome.GetSucceeded() && !soundPlan(outcome) {
		outcome, detail = &pb.Outcome{ExitCode: exitFailure}, "gave lines or a meta that cannot be used"
	}
	switch {
	case outcome.GetSucceeded() && from == fleet.SubRunning:
		to = fleet.SubSucceed
	case p.GetHalt() == pb.Halt_HALT_CANCELLED || from == fleet.SubPaused || from == fleet.SubCanceled:
		to = fleet.SubCanceled
	}
	if t.GetRunner() != nil && (s.members.ReportOf(p).GetInterrupted() || !s.Doc.Up(p.GetMember()) ||
		s.members.ReportOf(p).GetLost()) {
		t = s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.Runner.Interrupted = true })
	}
	if from != to {
		t = s.records.Shift(t, fleet.One(p.GetIndex()), from, to)
	}
	what := s.describeEnd(t, p, detail)
	if to == fleet.SubFailed && fleet.In(fleet.Current(t), to).Len() <= detailedFailures || fleet.Narrow(t) {
		s.Emit(&pb.Event{
			Kind: "subtask." + fleet.Word(to), Keyspace: p.GetKeyspace(), Name: p.GetProgram(), Member: p.GetMember(),
			Index: p.GetIndex(),
		}, "%s", what)
	}
	if outcome.GetExited() && t.GetStage() == fleet.WorkStage && t.GetRunner() == nil {
		s.runs.Ran(t.GetWork().GetUser(), s.Doc.Spec(p).GetBatch().GetTime().AsDuration(),
			p.GetRanFor().AsDuration()+s.RanFor(p))
	}
	// A directory that may hold the only copy of some files is left to be kept for a day.
	onlyCopy := outcome.GetUnstored() || outcome.GetSpared() || outcome.GetUnstarted() && p.GetDirectory().GetEstablished()
	if !onlyCopy || t.GetRunner() != nil && p.GetMember() != "" {
		s.members.Release(p.GetMember(), p.GetDirectory())
	}
	s.placements.Remove(p)
	switch {
	case t.GetStage() == fleet.WorkStage:
		s.record(t, p, to, outcome, detail)
	case t.GetStage() == fleet.PlanStage && to == fleet.SubSucceed:
		s.takePlan(t, outcome)
	case t.GetStage() == fleet.RevertStage && to == fleet.SubFailed:
		s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.RevertError = commit.Clip(what) })
		return
	}
	// One that was cancelled by its index must not hide a real failure of another.
	asked := fleet.Ranges(t.GetCancelledByIndex()).Has(p.GetIndex())
	if to == fleet.SubFailed || to == fleet.SubCanceled && t.GetError() == nil && !asked {
		s.records.fault(t, &pb.TaskError{
			Text: what, ExitCode: max(outcome.GetExitCode(), exitFailure), Exited: outcome.GetExited(),
			Unrunnable: outcome.GetUnstarted(),
		})
	}
}

func (s *Subtasks) describeEnd(t *pb.Task, p *pb.Placement, detail string) string {
	who := s.Doc.Label(p)
	switch {
	case t.GetStage() == fleet.PlanStage:
		who = "the plan of step " + s.Doc.Step(t).GetName()
	case t.GetStage() == fleet.RevertStage:
		who = "on_revert"
	case t.GetSteps() > 1:
		who += " (step " + s.Doc.Step(t).GetName() + ")"
	}
	if p.GetMember() == "" {
		return who + " " + detail
	}
	return fmt.Sprintf("on %s, %s %s", p.GetMember(), who, detail)
}

func (s *Subtasks) record(t *pb.Task, p *pb.Placement, state pb.SubtaskState, outcome *pb.Outcome, detail string) {
	result := &pb.Result{
		Index: p.GetIndex(), State: state, Member: p.GetMember(), Attempt: p.GetAttempt(), ExitCode: outcome.GetExitCode(),
		Detail: detail,
	}
	result.Shipment = uint32(len(s.Doc.Recipe(t).GetEarlierShips()))
	switch {
	case fleet.IsManifest(outcome.GetOutput()):
		result.Output = outcome.GetOutput()
	case outcome.GetUnstarted() || outcome.GetUnstored():
		// With its directory out of reach, the latest that there is of it stands in.
		result.Output = fleet.LatestSnapshot(p).GetManifest()
		if last := s.Doc.Results.Of(t, p.GetIndex()); result.GetOutput() == "" {
			result.Output, result.Changes, result.Resume = last.GetOutput(), last.GetChanges(), last.GetResume()
			result.Shipment = last.GetShipment()
		}
	}
	if fleet.IsManifest(outcome.GetChanges()) {
		result.Changes = outcome.GetChanges()
	}
	if result.Interruptions = p.GetInterruptions(); fleet.IsManifest(outcome.GetResume()) {
		result.Resume = outcome.GetResume()
	}
	result.Consumed = fleet.AddConsumed(p.GetConsumed(), s.members.ReportOf(p).GetConsumed())
	if proto.Size(outcome.GetMetrics()) <= 2*definition.MaxMetricsBytes {
		result.Metrics = outcome.GetMetrics()
	}
	trial := result.GetMetrics() != nil || len(s.Doc.Step(t).GetGrid()) > 0
	if len(fleet.ManifestsOf(result)) == 0 && !fleet.Narrow(t) && !trial &&
		(state != fleet.SubFailed || fleet.In(t.GetSubtasks(), state).Len() > detailedFailures) {
		result = nil
	}
	s.Doc.Results.Set(t, p.GetIndex(), result)
}

// soundPlan checks again what the member should have.
func soundPlan(outcome *pb.Outcome) bool {
	return outcome.GetItems() <= fleet.MaxSubtasks && (outcome.GetItems() == 0 || fleet.IsManifest(outcome.GetOutput())) &&
		(outcome.GetMeta() == "" || definition.CheckMeta(outcome.GetMeta()) == nil)
}

// takePlan stores a step's subtasks and its new meta in the same commit as the plan's end.
func (s *Subtasks) takePlan(t *pb.Task, outcome *pb.Outcome) {
	if outcome.GetMeta() != "" {
		s.Doc.Recipes.Edit(s.Doc.Recipe(t), func(r *pb.Recipe) { r.Meta = outcome.GetMeta() })
	}
	t = s.Doc.Tasks.Edit(t, func(t *pb.Task) {
		if t.Subtasks = (&pb.Subtasks{Pending: fleet.Span(0, outcome.GetItems())}); outcome.GetItems() > 0 {
			t.Items = outcome.GetOutput()
		}
		s.records.EnterStage(t, fleet.WorkStage)
	})
	s.EmitWork(t.GetWork(), "task.planned", "", "has %s in its step %s",
		units.Count(outcome.GetItems(), "subtask"), s.Doc.Step(t).GetName())
}
