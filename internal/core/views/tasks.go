package views

import (
	"slices"

	"github.com/sublet/sublet/internal/redact"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/core/work"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const poolPageBytes = 64 << 10

// Pools lists a page of pools with their runners, and the secrets that they name, still sealed.
func (s *Views) Pools(after string) (list *pb.PoolList, secrets map[string]*pb.Secret) {
	list, secrets = &pb.PoolList{Incarnation: s.Doc.Head.GetIncarnation()}, map[string]*pb.Secret{}
	size := 0
	for _, pool := range s.Doc.Pools.All() {
		if fleet.PoolID(pool) <= after {
			continue
		}
		if size > poolPageBytes {
			list.Next = fleet.PoolID(list.GetPools()[len(list.GetPools())-1].GetPool())
			break
		}
		entry, command := &pb.PoolEntry{Pool: proto.CloneOf(pool)}, pool.GetSpec().GetCommand()
		entry.Pool.Spec = &pb.Spec{Needs: pool.GetSpec().GetNeeds(), Command: command[:min(len(command), 1)]}
		for _, t := range s.Doc.Tasks.Runners(fleet.PoolID(pool)) {
			entry.Runners = append(entry.Runners, s.runnerView(t, len(entry.GetRunners()) < fleet.DetailedRows))
		}
		for _, name := range []string{pool.GetCredential(), pool.GetWebhookSecret()} {
			id := fleet.Qualify(pool.GetWork().GetKeyspace(), name)
			secrets[id] = s.Doc.Secrets.Get(id)
			size += len(secrets[id].GetSealed())
		}
		list.Pools, size = append(list.Pools, entry), size+proto.Size(entry)
	}
	return list, secrets
}

func (s *Views) runnerView(t *pb.Task, explained bool) *pb.RunnerView {
	p := s.Doc.Placements.Get(fleet.ReplicaID(fleet.TaskID(t), 0))
	view := &pb.RunnerView{
		Name: t.GetWork().GetName(), Runner: t.GetRunner(), Member: p.GetMember(),
		State: pb.RunnerState_RUNNER_STATE_STARTING, Detail: s.members.ReportOf(p).GetDetail(),
		CreatedAt: t.GetWork().GetCreatedAt(), StartedAt: t.GetStartedAt(), EndedAt: t.GetEndedAt(),
	}
	switch {
	case fleet.Ended(t):
		view.State, view.Detail, view.Member =
			pb.RunnerState_RUNNER_STATE_ENDED, t.GetError().GetText(), s.Doc.Results.Of(t, 0).GetMember()
		view.Succeeded, view.Stopped = t.GetState() == fleet.Succeed, t.GetError().GetCancelled()
		view.Interrupted = !view.GetSucceeded() && !view.GetStopped() && t.GetRunner().GetInterrupted()
	case fleet.Halting(t) || t.GetWork().GetDeleting():
		view.State = pb.RunnerState_RUNNER_STATE_STOPPING
	case p.GetMember() == "":
		if view.State = pb.RunnerState_RUNNER_STATE_WAITING; explained {
			view.Detail, _ = s.explainer.ExplainTask(t)
		}
	case s.members.ReportOf(p).GetPhase() >= pb.Phase_PHASE_ALIVE ||
		p.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING:
		view.State = pb.RunnerState_RUNNER_STATE_RUNNING
	}
	view.Detail = commit.ClipTo(view.GetDetail(), work.MaxRunnerDetail)
	return view
}

func (s *Views) taskView(t *pb.Task, placements []*pb.Placement, running queue.Running) *pb.WorkView {
	step, subtasks := s.Doc.Step(t), t.GetSubtasks()
	count := func(state pb.SubtaskState) uint32 { return fleet.In(subtasks, state).Len() }
	summary := &pb.TaskSummary{
		Words: reason.TaskState(t), Ended: fleet.Ended(t), Step: t.GetStep(), Steps: t.GetSteps(), StepName: step.GetName(),
		Stage: t.GetStage(),
		Total: fleet.Total(subtasks), Pending: count(fleet.SubPending), Running: count(fleet.SubRunning),
		Succeed: count(fleet.SubSucceed),
		Failed:  count(fleet.SubFailed), Canceled: count(fleet.SubCanceled), Paused: count(fleet.SubPaused),
		Error: t.GetError(), Single: t.GetSteps() == 1 && !fleet.Fans(step), Serial: t.GetWork().GetSerial(),
		Id:         t.GetId(),
		QueueStage: s.queue.ShownStage(t, running),
	}
	if t.GetStage() == fleet.WorkStage {
		stranded := s.work.Records.Stranded(t)
		summary.Running, summary.Pending = summary.GetRunning()-stranded, summary.GetPending()+stranded
	}
	view := &pb.WorkView{
		Name: t.GetWork().GetName(), Keyspace: t.GetWork().GetKeyspace(), Kind: reason.TaskKind(t),
		State: fleet.Word(t.GetState()), Result: reason.TaskResult(t),
		Summary: summary, Placements: s.placementViews(t.GetWork(), placements[:min(len(placements), definition.MaxListed)]),
	}
	summary.Launched = summary.GetSucceed() > 0 || t.GetStep() > 1 || t.GetError().GetExited() ||
		slices.ContainsFunc(placements, func(p *pb.Placement) bool {
			return s.members.ShownState(p) == pb.PlacementState_PLACEMENT_STATE_RUNNING
		})
	if !fleet.Ended(t) || subtasks == nil || fleet.Total(subtasks) > fleet.NarrowStep {
		return view
	}
	// A small task still says where it ran.
	for _, r := range s.work.Records.StepResults(t) {
		view.Placements = append(view.Placements, &pb.PlacementView{
			Index: r.GetIndex(), Member: r.GetMember(), State: pb.PlacementState_PLACEMENT_STATE_STOPPED,
			Attempt: r.GetAttempt(), Current: true, LastExit: r.GetDetail(),
			Interruptions: fleet.LatestOnly(r.GetInterruptions()),
		})
	}
	return view
}

func (s *Views) taskDetail(t *pb.Task, index *uint32, placements []*pb.Placement) *pb.WorkDetail {
	view := s.taskView(t, placements, s.queue.Running())
	detail := &pb.WorkDetail{
		Name: view.GetName(), Keyspace: view.GetKeyspace(), Kind: view.GetKind(), State: view.GetState(),
		Result: view.GetResult(), Placements: view.GetPlacements(),
		Program: t.GetWork(), Spec: s.Doc.Specs.Get(t.GetWork().GetSpec()), Summary: view.GetSummary(), Task: t,
		Recipe: s.Doc.Recipe(t), Results: s.work.Records.StepResults(t),
	}
	if meta := detail.GetRecipe().GetMeta(); fleet.Ended(t) && redact.JSON(meta) != meta {
		detail.Recipe, detail.Spec = proto.CloneOf(detail.GetRecipe()), proto.CloneOf(detail.GetSpec())
		detail.Recipe.Meta = redact.JSON(meta)
		detail.Spec.Batch.Meta = detail.GetRecipe().GetMeta()
	}
	for i, p := range placements[:min(len(placements), fleet.DetailedRows)] {
		detail.Placements[i].Interruptions = p.GetInterruptions()
	}
	if index != nil {
		detail.Placements = slices.DeleteFunc(detail.Placements,
			func(p *pb.PlacementView) bool { return p.GetIndex() != *index })
		if detail.Results = nil; s.Doc.Results.Of(t, *index) != nil {
			detail.Results = []*pb.Result{s.Doc.Results.Of(t, *index)}
		}
	}
	return detail
}

// Progress is the little that someone who follows a task asks for again and again.
func (s *Views) Progress(req *pb.NameRequest) (*pb.WorkView, error) {
	t, err := s.Doc.Find.Task(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	const shown = 8
	placements := s.Doc.Replicas(fleet.TaskID(t))
	view := s.taskView(t, placements[:min(len(placements), shown)], s.queue.Running())
	switch {
	case len(placements) == 0 || placements[0].GetMember() == "" ||
		view.GetSummary().GetRunning() == 0 && s.work.Records.Stranded(t) > 0:
		view.Summary.Waiting, _ = s.explainer.ExplainTask(t)
	case !s.Doc.Up(placements[0].GetMember()):
		view.Summary.Waiting = placements[0].GetMember() + " is down; `sublet why " + view.GetName() +
			"` says what happens next"
	case placements[0].GetParked() != "":
		view.Summary.Waiting = "it is parked, as " + placements[0].GetParked()
	case !s.members.ReportOf(placements[0]).Ended() && s.members.ReportOf(placements[0]).GetDetail() != "":
		view.Summary.Waiting = "on " + placements[0].GetMember() + ", it " + s.members.ReportOf(placements[0]).GetDetail()
	}
	if fleet.Ended(t) {
		view.Summary.Waiting = ""
	}
	return view, nil
}

// Results lists a page of a task's results, for its keyspace's users and for members that run a part of it.
func (s *Views) Results(caller string, req *pb.ResultsRequest) (*pb.ResultPage, error) {
	runsIt := s.grants.Ordered(caller,
		func(o *pb.Order) bool { return o.GetKeyspace() == req.GetKeyspace() && o.GetName() == req.GetName() })
	if err := s.Doc.Rights(caller).NeedKeyspace(req.GetKeyspace()); err != nil && !runsIt {
		return nil, err
	}
	t, err := s.Doc.Find.Task(req.GetKeyspace(), req.GetName())
	if err != nil {
		return nil, err
	}
	ids, next := fleet.Page(s.Doc.Results.PagesOf(fleet.TaskID(t)), req.GetAfter(),
		func(id string) int { return 1 + proto.Size(s.Doc.Results.Get(id))/1000 })
	list := &pb.ResultPage{Next: next}
	for _, id := range ids {
		stored := s.Doc.Results.Get(id)
		if before := req.GetBeforeStep(); before > 0 && stored.GetStep() >= before {
			list.Next = ""
			break
		}
		for _, r := range stored.GetResults() {
			r = proto.CloneOf(r)
			r.Step, list.Results = s.Doc.Recipe(t).GetSteps()[stored.GetStep()-1].GetName(), append(list.Results, r)
		}
	}
	return list, nil
}
