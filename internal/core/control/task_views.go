package control

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// result is "" until a task has ended.
func result(t *pb.Task) string {
	switch {
	case !fleet.Ended(t):
		return ""
	case t.GetState() == fleet.Succeed:
		return "ok"
	case t.GetError().GetCancelled():
		return "cancelled"
	}
	return "error"
}

// words is how a task stands, for people.
func (s *State) words(t *pb.Task) string {
	switch {
	case t.GetWork().GetDeleting():
		return "deleting"
	case !fleet.Ended(t):
		return fleet.Word(t.GetState())
	case t.GetState() == fleet.Succeed:
		return "ok"
	}
	return s.errorWords(t)
}

func (s *State) errorWords(t *pb.Task) string {
	switch err := t.GetError(); {
	case err.GetCancelled():
		return "cancelled"
	case err.GetExited():
		return fmt.Sprintf("error (exit %d)", err.GetExitCode())
	case err.GetUnrunnable():
		return "error (could not run)"
	}
	return "error"
}

func (s *State) taskView(t *pb.Task, placements []*pb.Placement, running queue.Running) *pb.WorkView {
	step, subtasks := s.doc.Step(t), t.GetSubtasks()
	count := func(state pb.SubtaskState) uint32 { return fleet.In(subtasks, state).Len() }
	summary := &pb.TaskSummary{
		Words: s.words(t), Ended: fleet.Ended(t), Step: t.GetStep(), Steps: t.GetSteps(), StepName: step.GetName(), Stage: t.GetStage(),
		Total: fleet.Total(subtasks), Pending: count(fleet.SubPending), Running: count(fleet.SubRunning), Succeed: count(fleet.SubSucceed),
		Failed: count(fleet.SubFailed), Canceled: count(fleet.SubCanceled), Paused: count(fleet.SubPaused),
		Error: t.GetError(), Single: t.GetSteps() == 1 && !fleet.Fans(step), Serial: t.GetWork().GetSerial(), QueueStage: s.shownStage(t, running),
	}
	if t.GetStage() == fleet.WorkStage {
		stranded := s.stranded(t)
		summary.Running, summary.Pending = summary.GetRunning()-stranded, summary.GetPending()+stranded
	}
	view := &pb.WorkView{
		Name: t.GetWork().GetName(), Keyspace: t.GetWork().GetKeyspace(), Kind: kindOf(t), State: fleet.Word(t.GetState()), Result: result(t),
		Summary: summary, Placements: s.placementViews(t.GetWork(), placements[:min(len(placements), fleet.MaxListed)]),
	}
	summary.Launched = summary.GetSucceed() > 0 || t.GetStep() > 1 || t.GetError().GetExited() ||
		slices.ContainsFunc(placements, func(p *pb.Placement) bool { return s.shownState(p) == pb.PlacementState_PLACEMENT_STATE_RUNNING })
	if !fleet.Ended(t) || subtasks == nil || fleet.Total(subtasks) > narrowStep {
		return view
	}
	// A small task still says where it ran.
	for _, r := range s.stepResults(t) {
		view.Placements = append(view.Placements, &pb.PlacementView{
			Index: r.GetIndex(), Member: r.GetMember(), State: pb.PlacementState_PLACEMENT_STATE_STOPPED, Attempt: r.GetAttempt(), Current: true, LastExit: r.GetDetail(),
			Interruptions: latestOnly(r.GetInterruptions()),
		})
	}
	return view
}

func kindOf(t *pb.Task) string {
	if t.GetRunner() != nil {
		return "runner"
	}
	return "task"
}

// stranded counts the subtasks that were forced off and have nowhere to go. To the state machine they are running, and to people they wait.
func (s *State) stranded(t *pb.Task) (n uint32) {
	running := fleet.In(fleet.Current(t), fleet.SubRunning)
	for _, p := range s.doc.Replicas(fleet.TaskID(t)) {
		if isStranded(p) && running.Has(p.GetIndex()) {
			n++
		}
	}
	return n
}

func isStranded(p *pb.Placement) bool {
	stopped := p.GetState() == pb.PlacementState_PLACEMENT_STATE_STOPPED
	return p.GetHalt() == pb.Halt_HALT_FORCED_OFF && stopped && p.GetMove() == ""
}

// stepResults returns some results of the current step, failures first.
func (s *State) stepResults(t *pb.Task) (results []*pb.Result) {
	for _, state := range []pb.SubtaskState{fleet.SubFailed, fleet.SubCanceled, fleet.SubSucceed} {
		looked := 0
		for index := range fleet.In(t.GetSubtasks(), state).All() {
			if looked++; looked > narrowStep {
				break
			}
			if r := s.doc.Result(t, index); r != nil {
				results = append(results, r)
			}
		}
	}
	return results[:min(len(results), narrowStep)]
}

// findSubtasks resolves NAME or NAME/INDEX, and returns nil if NAME is no task's.
func (s *State) findSubtasks(keyspace, text string) (t *pb.Task, index *uint32, placements []*pb.Placement, err error) {
	name, index, err := fleet.ParseReplica(text)
	if err != nil {
		return nil, nil, nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	id := fleet.Qualify(keyspace, name)
	if t = s.doc.Tasks.Get(id); t == nil {
		return nil, nil, nil, nil
	}
	if index == nil {
		return t, nil, s.doc.Replicas(id), nil
	}
	if p := s.doc.Placements.Get(fleet.ReplicaID(id, *index)); p != nil {
		return t, index, []*pb.Placement{p}, nil
	}
	// Another step may have it.
	if t.GetSteps() == 1 && t.GetSubtasks() != nil && fleet.StateOf(t.GetSubtasks(), *index) == pb.SubtaskState_SUBTASK_STATE_UNSPECIFIED {
		err = fleet.Refuse(fleet.NotFound, "%s has no subtask %d; `sublet show %s` lists them", name, *index, name)
	}
	return t, index, nil, err
}

func (s *State) taskDetail(t *pb.Task, index *uint32, placements []*pb.Placement) *pb.WorkDetail {
	view := s.taskView(t, placements, s.running())
	detail := &pb.WorkDetail{
		Name: view.GetName(), Keyspace: view.GetKeyspace(), Kind: view.GetKind(), State: view.GetState(), Result: view.GetResult(), Placements: view.GetPlacements(),
		Program: t.GetWork(), Spec: s.doc.Specs.Get(t.GetWork().GetSpec()), Summary: view.GetSummary(), Task: t, Recipe: s.doc.Recipe(t), Results: s.stepResults(t),
	}
	for i, p := range placements[:min(len(placements), detailedRows)] {
		detail.Placements[i].Interruptions = p.GetInterruptions()
	}
	if index != nil {
		detail.Placements = slices.DeleteFunc(detail.Placements, func(p *pb.PlacementView) bool { return p.GetIndex() != *index })
		if detail.Results = nil; s.doc.Result(t, *index) != nil {
			detail.Results = []*pb.Result{s.doc.Result(t, *index)}
		}
	}
	return detail
}

// Progress is the little that someone who follows a task asks for again and again.
func (s *State) Progress(req *pb.NameRequest) (*pb.WorkView, error) {
	t, err := s.findTask(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	const shown = 8
	placements := s.doc.Replicas(fleet.TaskID(t))
	view := s.taskView(t, placements[:min(len(placements), shown)], s.running())
	switch {
	case len(placements) == 0 || placements[0].GetMember() == "" || view.GetSummary().GetRunning() == 0 && s.stranded(t) > 0:
		view.Summary.Waiting, _ = s.explainTask(t)
	case !s.doc.Up(placements[0].GetMember()):
		view.Summary.Waiting = placements[0].GetMember() + " is down; `sublet why " + view.GetName() + "` says what happens next"
	case placements[0].GetParked() != "":
		view.Summary.Waiting = "it is parked, as " + placements[0].GetParked()
	case !s.reportOf(placements[0]).ended() && s.reportOf(placements[0]).GetDetail() != "":
		view.Summary.Waiting = "on " + placements[0].GetMember() + ", it " + s.reportOf(placements[0]).GetDetail()
	}
	if fleet.Ended(t) {
		view.Summary.Waiting = ""
	}
	return view, nil
}

// Results lists a page of a task's results, for its keyspace's users and for members that run a part of it.
func (s *State) Results(caller string, req *pb.ResultsRequest) (*pb.ResultPage, error) {
	runsIt := s.ordered(caller, func(o *pb.Order) bool { return o.GetKeyspace() == req.GetKeyspace() && o.GetName() == req.GetName() })
	if err := s.doc.Rights(caller).NeedKeyspace(req.GetKeyspace()); err != nil && !runsIt {
		return nil, err
	}
	t, err := s.findTask(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	ids, next := page(s.doc.PagesOf(fleet.TaskID(t)), req.GetAfter(), func(id string) int { return 1 + proto.Size(s.doc.Results.Get(id))/1000 })
	list := &pb.ResultPage{Next: next}
	for _, id := range ids {
		stored := s.doc.Results.Get(id)
		if before := req.GetBeforeStep(); before > 0 && stored.GetStep() >= before {
			list.Next = ""
			break
		}
		for _, r := range stored.GetResults() {
			r = proto.CloneOf(r)
			r.Step, list.Results = s.doc.Recipe(t).GetSteps()[stored.GetStep()-1].GetName(), append(list.Results, r)
		}
	}
	return list, nil
}

func (s *State) whyTask(t *pb.Task, index *uint32, placements []*pb.Placement) *pb.Explanation {
	name := t.GetWork().GetName()
	now, change := s.explainTask(t)
	why := &pb.Explanation{Name: name, Notes: []string{now}}
	if change != "" {
		why.Notes = append(why.Notes, "to change that: "+change)
	}
	why.Notes = append(why.Notes, s.estimateNotes(t)...)
	pending := fleet.In(fleet.Current(t), fleet.SubPending)
	hold, _ := s.explainHold(t)
	held := hold != "" || wantsRoom(t) && !t.GetWork().GetLockstep() && s.keptOut(t) != ""
	switch {
	case index != nil && len(placements) == 0:
		note := fmt.Sprintf("subtask %d is %s", *index, cmp.Or(fleet.Word(fleet.StateOf(t.GetSubtasks(), *index)), "not in its current step"))
		if r := s.doc.Result(t, *index); r != nil {
			note += "; on " + r.GetMember() + " it " + r.GetDetail()
		}
		why.Notes = append(why.Notes, note)
	case len(placements) == 0 && wantsRoom(t) && !held:
		placements = []*pb.Placement{s.newSubtask(t, pending[0])}
	}
	for _, r := range s.stepResults(t) {
		if index == nil || *index == r.GetIndex() {
			label := s.doc.Label(newReplica(t.GetWork(), r.GetIndex()))
			why.Notes = append(why.Notes, interruptionNotes(label, r.GetInterruptions())...)
		}
	}
	return s.explainAll(why, placements)
}

// explainTask says what a task as a whole is doing or waiting for, and what would change that.
func (s *State) explainTask(t *pb.Task) (now, change string) {
	name, current := t.GetWork().GetName(), fleet.Current(t)
	switch state := t.GetState(); {
	case t.GetWork().GetDeleting():
		return "it is being deleted", ""
	case state == fleet.Succeed:
		return "it has succeeded", ""
	case fleet.Ended(t):
		change = "`sublet retry " + name + "` runs what did not succeed"
		if _, first := s.hopeless(t); first != "" {
			change = first + "; then " + change
		}
		return "it has ended: " + t.GetError().GetText() + aside(t.GetRevertError()), change
	case state == fleet.Awaiting:
		return "it awaits resolution: " + t.GetError().GetText(), "`sublet retry " + name + "` or `sublet cancel " + name + "`"
	case state == fleet.Paused:
		return "it is paused", "`sublet resume " + name + "`"
	case state == fleet.Pausing:
		return "it is paused once these subtasks have stopped: " + fleet.In(current, fleet.SubRunning).String(), ""
	case state == fleet.Reverting && t.GetStage() != fleet.RevertStage:
		return "it ends once its subtasks have stopped: " + t.GetError().GetText(), ""
	case depends(t) && state != fleet.Reverting:
		return s.explainDependency(t)
	case s.stranded(t) > 0:
		return units.Count(s.stranded(t), "subtask") + " had to stop, and no member has room to carry on in", ""
	case len(current.GetPending()) == 0:
		return "all that it has left in this step is running", ""
	case atLimit(t, 0) && atOnce(t) == fleet.MaxStretches:
		return fmt.Sprintf("%d more wait, since no task runs more than %d at once", fleet.In(current, fleet.SubPending).Len(), atOnce(t)), "splitting it into several tasks"
	case atLimit(t, 0):
		return fmt.Sprintf("%d more wait, since it runs %d at once", fleet.In(current, fleet.SubPending).Len(), t.GetAtOnce()), "`sublet modify " + name + " --at-once N`"
	}
	return s.explainQueued(t)
}

func (s *State) explainQueued(t *pb.Task) (now, change string) {
	if now, change = s.explainHold(t); now != "" {
		return now, change
	}
	reserved, remedy := s.explainReservation(t)
	if remedy != "" {
		return reserved, remedy
	}
	now, change = s.explainRoom(t)
	return reserved + now, change
}

func (s *State) explainRoom(t *pb.Task) (now, change string) {
	current := fleet.Current(t)
	if t.GetWork().GetLockstep() {
		return s.explainRank(s.taskRanks(t)[current.GetPending()[0]])
	}
	if s.holdsOut(t) {
		return "it holds out for a member that it prefers", "room there, or the end of prefer_for, which is " + units.Duration(s.doc.Settings().PreferFor)
	}
	next := s.doc.Placements.Get(fleet.ReplicaID(fleet.TaskID(t), current.GetPending()[0]))
	if fleet.Resting(next) {
		return "it waits for room to carry on in", ""
	}
	now, change = s.explainWait(fleet.Unit{s.newSubtask(t, current.GetPending()[0])})
	if waiting := fleet.In(current, fleet.SubPending).Len(); waiting > 1 {
		now = fmt.Sprintf("%d subtasks wait, and the next %s", waiting, strings.TrimPrefix(now, "it "))
	}
	return now, change
}

// explainSubtask covers what only a subtask can be doing. For the rest it returns "".
func (s *State) explainSubtask(t *pb.Task, p *pb.Placement) (now, change string) {
	member, r := p.GetMember(), s.reportOf(p)
	switch {
	case p.GetMove() != "" || member == "" || fleet.Retired(p):
		return "", ""
	case fleet.Resting(p) && p.GetHalt() == pb.Halt_HALT_PAUSED:
		return "it is paused, and its directory is kept on " + member, "`sublet resume " + p.GetProgram() + "`"
	case !s.doc.Up(member) && (p.GetHalt() == pb.Halt_HALT_CANCELLED || fleet.MobilityOf(s.doc.Spec(p)).Once):
		return member + " is down, and it may still be running there", fmt.Sprintf("%s returning; or in %s it is given up, and not run again", member, s.left(member, s.giveUpAfter(fleet.Unit{p})))
	case !s.doc.Up(member):
		return "", ""
	case fleet.Resting(p):
		why, remedy := s.whyNowhere(fleet.Unit{p})
		if p.GetHalt() == pb.Halt_HALT_QUEUED && strings.HasPrefix(p.GetLastExit(), wasPreempted) {
			now = p.GetLastExit() + ", and "
		}
		return "it " + now + "waits for room, with its directory kept on " + member + "; elsewhere, " + why, "room on " + member + ", or " + remedy
	case p.GetHalt() != pb.Halt_HALT_UNSPECIFIED && (p.GetHalt() != pb.Halt_HALT_FORCED_OFF || s.collected(p)):
		return "it " + cmp.Or(r.GetDetail(), "has been asked to save and stop"), "its stopping, or its grace running out"
	case p.GetState() == pb.PlacementState_PLACEMENT_STATE_RESTARTING:
		return fmt.Sprintf("it %s, and waits for retry %d of %d", p.GetLastExit(), p.GetFailures()+1, s.retriesOf(t)), "`sublet logs " + s.doc.Label(p) + "` may show the cause"
	case p.GetHalt() == pb.Halt_HALT_UNSPECIFIED && s.shownState(p) != pb.PlacementState_PLACEMENT_STATE_RUNNING || !r.ended() && r.GetDetail() != "":
		return "it " + cmp.Or(r.GetDetail(), "is starting"), ""
	}
	return "", ""
}
