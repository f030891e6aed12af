package explain

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/dispatch"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// estimateNotes says when a task that waits for room is likely to get some, if that can be foreseen.
func (s *Explainer) estimateNotes(t *pb.Task) []string {
	at := s.dispatcher.EstimatedStart(t)
	wait := at.AsTime().Sub(s.Now.Wall)
	// Of one that there seems to be room for, the other notes say what holds it.
	if at == nil || wait < time.Second {
		return nil
	}
	if wait = wait.Round(time.Second); wait > 2*time.Minute {
		wait = wait.Round(time.Minute)
	}
	return []string{"it is expected to start in about " + units.Duration(wait)}
}

// explainRank covers a rank that is not simply starting or running. For the rest it returns "".
func (s *Explainer) explainRank(p *pb.Placement) (now, change string) {
	work := s.Doc.Program(p)
	g, member := s.Doc.Group(work), p.GetMember()
	switch {
	case p.GetMove() != "" || fleet.Retired(p) || fleet.Halting(s.Doc.Task(p)) || p.GetHalt() == pb.Halt_HALT_PAUSED:
		return "", ""
	case member != "" && !s.Doc.Up(member) && !slices.Contains(g.GetGivenUp(), member):
		return member + " is down, and the group needs every rank",
			member + " returning; or `sublet reform " + work.GetName() + "`, after which " + s.placements.Origin(p)
	case fleet.Started(p):
		return "", ""
	case s.Doc.Forming(work):
		return "it has its member, and waits for other ranks to reach theirs", "their moves; `sublet moves` shows them"
	}
	ranks := s.Doc.Ranks(work)
	if t := s.Doc.Task(p); t != nil {
		ranks = s.work.Records.TaskRanks(t)
	}
	now = "it waits with its group"
	if g.GetWhy() != "" {
		now += ", which stopped as " + g.GetWhy()
	}
	if slices.ContainsFunc(ranks, func(p *pb.Placement) bool { return !s.work.Groups.AtRest(p, g) }) {
		return now, "every rank being known to have stopped"
	}
	if _, why := s.work.Groups.Seat(ranks, g, func(string) bool { return true }); why != "" {
		return now + "; " + why, "room on enough members at once"
	}
	return now, "its turn"
}

// explainRetry covers a retry whose back-off is over, and that holds out for another member.
func (s *Explainer) explainRetry(t *pb.Task, p *pb.Placement) (now, change string) {
	wait, timing := s.placements.Backoff.Left(fleet.PlacementID(p))
	failed := p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING
	if !failed || !timing || wait > 0 || t.GetWork().GetLockstep() {
		return "", ""
	}
	_, awaited := s.work.Subtasks.RetryTarget(t, p)
	if awaited == "" {
		return "", ""
	}
	left := units.Seconds(wait + s.Doc.Settings().PreferFor)
	return fmt.Sprintf("it %s, and waits for room on another member for its retry", p.GetLastExit()),
		fmt.Sprintf("room on %s; or in %s it is tried where it has already failed", awaited, left)
}

func (s *Explainer) whyTask(t *pb.Task, index *uint32, placements []*pb.Placement) *pb.Explanation {
	name := t.GetWork().GetName()
	now, change := s.ExplainTask(t)
	why := &pb.Explanation{Name: name, Notes: []string{now}}
	if change != "" {
		why.Notes = append(why.Notes, "to change that: "+change)
	}
	why.Notes = append(why.Notes, s.estimateNotes(t)...)
	pending := fleet.In(fleet.Current(t), fleet.SubPending)
	hold, _ := s.queue.ExplainHold(t)
	held := hold != "" || fleet.WantsRoom(t) && !t.GetWork().GetLockstep() && s.dispatcher.KeptOut(t) != ""
	switch {
	case index != nil && len(placements) == 0:
		note := fmt.Sprintf("subtask %d is %s",
			*index, cmp.Or(fleet.Word(fleet.StateOf(t.GetSubtasks(), *index)), "not in its current step"))
		if r := s.Doc.Results.Of(t, *index); r != nil {
			note += "; on " + r.GetMember() + " it " + r.GetDetail()
		}
		why.Notes = append(why.Notes, note)
	case len(placements) == 0 && fleet.WantsRoom(t) && !held:
		placements = []*pb.Placement{s.work.Records.NewSubtask(t, pending[0])}
	}
	for _, r := range s.work.Records.StepResults(t) {
		if index == nil || *index == r.GetIndex() {
			label := s.Doc.Label(fleet.NewReplica(t.GetWork(), r.GetIndex()))
			why.Notes = append(why.Notes, interruptionNotes(label, r.GetInterruptions())...)
		}
	}
	return s.explainAll(why, placements)
}

// ExplainTask says what a task as a whole is doing or waiting for, and what would change that.
func (s *Explainer) ExplainTask(t *pb.Task) (now, change string) {
	name, current := t.GetWork().GetName(), fleet.Current(t)
	switch state := t.GetState(); {
	case t.GetWork().GetDeleting():
		return "it is being deleted", ""
	case state == fleet.Succeed:
		return "it has succeeded", ""
	case fleet.Ended(t):
		change = "`sublet retry " + name + "` runs what did not succeed, and with --ship on the code as it is now"
		if _, first := s.work.Tasks.Hopeless(t); first != "" {
			change = first + "; then " + change
		}
		return "it has ended: " + t.GetError().GetText() + reason.Aside(t.GetRevertError()), change
	case state == fleet.Awaiting:
		return "it awaits resolution: " + t.GetError().GetText(),
			"`sublet retry " + name + "` or `sublet cancel " + name + "`"
	case state == fleet.Paused:
		return "it is paused", "`sublet resume " + name + "`"
	case state == fleet.Pausing:
		return "it is paused once these subtasks have stopped: " + fleet.In(current, fleet.SubRunning).String(), ""
	case state == fleet.Reverting && t.GetStage() != fleet.RevertStage:
		return "it ends once its subtasks have stopped: " + t.GetError().GetText(), ""
	case fleet.Depends(t) && state != fleet.Reverting:
		return s.work.Tasks.ExplainDependency(t)
	case s.work.Records.Stranded(t) > 0:
		return units.Count(s.work.Records.Stranded(t), "subtask") + " had to stop, and no member has room to carry on in", ""
	case len(current.GetPending()) == 0 && len(current.GetPaused()) > 0:
		paused := fleet.In(current, fleet.SubPaused)
		return fmt.Sprintf("%s/%s is paused", name, paused), "`sublet resume " + name + "`"
	case len(current.GetPending()) == 0:
		return "none of its subtasks is in the queue", ""
	case dispatch.AtLimit(t, 0) && dispatch.AtOnce(t) == fleet.MaxStretches:
		return fmt.Sprintf("%d more wait, since no task runs more than %d at once",
			fleet.In(current, fleet.SubPending).Len(), dispatch.AtOnce(t)), "splitting it into several tasks"
	case dispatch.AtLimit(t, 0):
		return fmt.Sprintf("%d more wait, since it runs %d at once",
			fleet.In(current, fleet.SubPending).Len(), t.GetAtOnce()), "`sublet modify " + name + " --at-once N`"
	}
	return s.explainQueued(t)
}

func (s *Explainer) explainQueued(t *pb.Task) (now, change string) {
	if now, change = s.queue.ExplainHold(t); now != "" {
		return now, change
	}
	reserved, remedy := s.dispatcher.ExplainReservation(t)
	if remedy != "" {
		return reserved, remedy
	}
	now, change = s.explainRoom(t)
	return reserved + now, change
}

func (s *Explainer) explainRoom(t *pb.Task) (now, change string) {
	current := fleet.Current(t)
	if t.GetWork().GetLockstep() {
		return s.explainRank(s.work.Records.TaskRanks(t)[current.GetPending()[0]])
	}
	if s.dispatcher.HoldsOut(t) {
		return s.explainHoldingOut()
	}
	next := s.Doc.Placements.Get(fleet.ReplicaID(fleet.TaskID(t), current.GetPending()[0]))
	if fleet.Resting(next) {
		return "it waits for room to carry on in", ""
	}
	who := "it"
	if waiting := fleet.In(current, fleet.SubPending).Len(); waiting > 1 {
		who = fmt.Sprintf("%d subtasks wait, and the next", waiting)
	}
	return s.explainWait(who, fleet.Unit{s.work.Records.NewSubtask(t, current.GetPending()[0])})
}

func (s *Explainer) explainHoldingOut() (now, change string) {
	return "it holds out for a member that it prefers",
		"room there, or the end of prefer_for, which is " + units.Duration(s.Doc.Settings().PreferFor)
}

// explainSubtask covers what only a subtask can be doing. For the rest it returns "".
func (s *Explainer) explainSubtask(t *pb.Task, p *pb.Placement) (now, change string) {
	member, r := p.GetMember(), s.members.ReportOf(p)
	switch {
	case member == "" && s.dispatcher.HoldsOut(t):
		return s.explainHoldingOut()
	case p.GetMove() != "" || member == "" || fleet.Retired(p):
		return "", ""
	case fleet.Resting(p) && p.GetHalt() == pb.Halt_HALT_PAUSED:
		return "it is paused, and its directory is kept on " + member, "`sublet resume " + p.GetProgram() + "`"
	case !s.Doc.Up(member) && (p.GetHalt() == pb.Halt_HALT_CANCELLED || fleet.MobilityOf(s.Doc.Spec(p)).Once):
		return member + " is down, and it may still be running there", fmt.Sprintf("%s returning; "+
			"or in %s it is given up, and not run again", member, s.left(member, s.placements.GiveUpAfter(fleet.Unit{p})))
	case !s.Doc.Up(member):
		return "", ""
	case fleet.Resting(p):
		why, remedy := s.whyNowhere(fleet.Unit{p})
		if p.GetHalt() == pb.Halt_HALT_QUEUED && p.GetLastEnd() == pb.End_END_PREEMPTED {
			now = p.GetLastExit() + ", and "
		}
		return "it " + now + "waits for room, with its directory kept on " + member + "; elsewhere, " + why,
			"room on " + member + ", or " + remedy
	case p.GetHalt() != pb.Halt_HALT_UNSPECIFIED && (p.GetHalt() != pb.Halt_HALT_FORCED_OFF || s.Doc.Collected(p)):
		return "it " + cmp.Or(r.GetDetail(), "has been asked to save and stop"), "its stopping, or its grace running out"
	case p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING:
		return fmt.Sprintf("it %s, and waits for retry %d of %d", p.GetLastExit(), p.GetFailures()+1,
			s.work.Subtasks.RetriesOf(t)), "`sublet logs " + s.Doc.Label(p) + "` may show the cause"
	case p.GetHalt() == pb.Halt_HALT_UNSPECIFIED && s.members.ShownState(p) != pb.PlacementState_PLACEMENT_STATE_RUNNING ||
		!r.Ended() && r.GetDetail() != "":
		return "it " + cmp.Or(r.GetDetail(), "is starting"), ""
	}
	return "", ""
}
