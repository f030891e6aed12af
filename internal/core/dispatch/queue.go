// Package dispatch keeps waiting tasks in order, and gives them room: by starting, reserving or preempting.
package dispatch

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/plugins"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/core/usage"
	"github.com/sublet/sublet/internal/core/work"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Queue keeps the order of waiting tasks in step with their records and the settings.
type Queue struct {
	*commit.Commit
	view    sched.View
	planner *sched.Planner
	bounds  *quota.Bounds
	work    *work.Work

	*queue.Queue
	Shares *Shares
	// Site holds the site's own plugins.
	Site *plugins.Set
	// AccountsChanged has the order worked out again, once for a whole request.
	AccountsChanged bool
	settings        fleet.QueueSettings
}

// NewQueue is empty until each task has been given to Enqueue.
func NewQueue(c *commit.Commit, view sched.View, planner *sched.Planner, meter *usage.Meter, bounds *quota.Bounds,
	work *work.Work,
) *Queue {
	s := &Queue{
		Commit: c, view: view, planner: planner, bounds: bounds, work: work, Queue: queue.New(),
		Shares: &Shares{Commit: c, meter: meter, Table: c.Doc.Shares.Get(fleet.SharesID), currentAt: c.Now.Elapsed},
		Site:   plugins.NewSet(c, work),
	}
	s.replacePlugins()
	return s
}

func (s *Queue) replacePlugins() {
	s.settings, s.Site.Changed = s.Doc.Settings().Queue, false
	s.Queue = s.Replace(append(queue.Plugins(s.Doc, s.Now.Wall), s.Site.Plugins()...)...)
	s.Shares.supply(s.Queue)
}

// recomputedAtOnce keeps a change of plugins or accounts from holding up the leader.
const recomputedAtOnce = 500

// ValidateStep asks the plugins about one step of a task that is being submitted or modified.
func (s *Queue) ValidateStep(t *pb.Task, work *pb.Program, recipe *pb.Recipe, step *pb.Step) error {
	spec := definition.StepSpec(recipe, step)
	spec.Command, spec.Batch = step.GetCommand(), &pb.Batch{Time: cmp.Or(step.GetTime(), recipe.GetTime())}
	return s.Validate(new(s.ticket(t, work, spec)))
}

// ticket is what the queue's plugins are told of a task.
func (s *Queue) ticket(t *pb.Task, work *pb.Program, spec *pb.Spec) queue.Ticket {
	needs, limit, ranks := spec.GetNeeds(), spec.GetBatch().GetTime().AsDuration(), int(max(work.GetReplicas(), 1))
	// One that is being validated has not been stored yet.
	submitted := s.Now.Wall
	if work.GetCreatedAt() != nil {
		submitted = work.GetCreatedAt().AsTime()
	}
	since := submitted
	if t.GetLastStartAt() != nil {
		since = t.GetLastStartAt().AsTime()
	}
	return queue.Ticket{Work: work, Needs: needs, Reverting: t.GetStage() == fleet.RevertStage, Task: plugin.Task{
		Association: queue.Association{User: work.GetUser(), Account: s.Doc.Accounts.Charged(work)},
		ID:          fleet.ProgramID(work), Number: t.GetId(), Keyspace: work.GetKeyspace(), Name: work.GetName(),
		Kind: t.GetType(), Labels: work.GetLabels(), Command: spec.GetCommand(), Priority: int(work.GetPriority()),
		CPU: float64(needs.GetCpuMillis()) / 1000, MemoryGiB: float64(needs.GetMemoryBytes()) / units.GiB,
		GPUs: int(needs.GetGpus()), Ranks: ranks, Width: s.planner.Width(needs) * float64(ranks),
		Time: limit, Predicted: s.work.Runs.Predict(work.GetUser(), limit),
		Submitted: submitted, Since: since, Started: t.GetStartedAt() != nil,
	}}
}

func (s *Queue) stageOf(t *pb.Task) queue.Stage {
	switch {
	case fleet.WantsRoom(t):
		return queue.Sched
	case fleet.Depends(t) && (t.GetState() == fleet.Pending || t.GetState() == fleet.Running) &&
		!t.GetWork().GetDeleting():
		return queue.Depend
	case len(fleet.Current(t).GetRunning()) > 0:
		return queue.Run
	}
	return queue.Inactive
}

// Enqueue keeps a task's place in step with its record.
// anew has its precedence worked out again even if that has not changed.
func (s *Queue) Enqueue(id string, anew bool) {
	t, old := s.Doc.Tasks.Get(id), s.Get(id)
	stage, work := s.stageOf(t), t.GetWork()
	if stage == queue.Inactive {
		if old != nil {
			s.Put(old.Ticket, "", stage)
		}
		s.Site.Leave(id)
		return
	}
	spec, group := s.Doc.Specs.Get(work.GetSpec()), ""
	alike := old != nil && old.Group != "" && old.Work.GetSpec() == work.GetSpec() && old.Work.GetPin() == work.GetPin()
	ticket := s.ticket(t, work, spec)
	switch pending := fleet.In(fleet.Current(t), fleet.SubPending); {
	case alike && !anew && old.Stage == stage && old.Since.Equal(ticket.Since) && old.Started == ticket.Started &&
		old.Work.GetPriority() == work.GetPriority():
		return
	case alike:
		group = old.Group
	case stage == queue.Sched:
		s.planner.Observe(spec.GetNeeds(), int(min(pending.Len(), fleet.NarrowStep)))
		group = s.planner.Strategy(work).Group(s.view.Demand(fleet.Unit{s.work.Records.NewSubtask(t, pending[0])}))
		// It must not be passed over with others that are held back.
		if t.GetStage() == fleet.RevertStage {
			group += " on_revert"
		}
	}
	if stage = s.Put(ticket, group, stage); !s.Get(id).Asked {
		s.noteStage(t, stage)
	}
}

// noteStage tells of a task that has to wait before it may compete for room, and of the end of that.
// Most never do, and cost no event.
func (s *Queue) noteStage(t *pb.Task, stage queue.Stage) {
	held := ""
	if stage == queue.Depend || stage == queue.Priority {
		held = string(stage)
	}
	if held == t.GetHeldIn() {
		return
	}
	t = s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.HeldIn = held })
	text, _ := s.ExplainHold(t)
	s.EmitWork(t.GetWork(), "queue."+string(stage), "", "is in the stage %s: %s",
		stage, cmp.Or(text, "it waits only for its turn"))
}

// Tend follows a change of plugins, has them answer, and recomputes some of the tasks that are due.
func (s *Queue) Tend() {
	if s.AccountsChanged {
		s.AccountsChanged = false
		s.Spoil()
	}
	if s.Site.Changed || s.Doc.Settings().Queue != s.settings {
		s.replacePlugins()
	}
	s.Site.Tend()
	s.Tick(s.Now.Wall)
	for n := 0; n < recomputedAtOnce && s.HasRoom() && !s.Settled(); n++ {
		s.Enqueue(s.Next(), true)
		s.Agenda.RoomFreed = true
	}
	s.Site.Replaying = !s.Ordered()
}

// Done reports whether another step would have nothing to recompute.
func (s *Queue) Done() bool { return s.Settled() && !s.Site.Busy() }

// Running adds up what tasks have booked, when that is first asked for.
func (s *Queue) Running() queue.Running {
	return sync.OnceValue(func() map[queue.Association]fleet.Bookings {
		booked := map[queue.Association]fleet.Bookings{}
		for t := range s.Doc.PlacedTasks() {
			a := queue.Association{User: t.GetWork().GetUser(), Account: s.Doc.Accounts.Charged(t.GetWork())}
			for p := range s.Doc.EachReplica(fleet.TaskID(t)) {
				if p.GetMember() != "" && (!fleet.Resting(p) || p.GetMove() != "") {
					booked[a] = booked[a].Plus(fleet.Book(s.Doc.Spec(p).GetNeeds()))
				}
			}
		}
		return booked
	})
}

// ExplainHold says what keeps a task from competing for room, or returns "".
func (s *Queue) ExplainHold(t *pb.Task) (now, change string) {
	e := s.Get(fleet.TaskID(t))
	switch {
	case e == nil:
	case e.Stage == queue.Depend && e.HeldBy != "":
		return "it waits for " + e.Waits, "the plugin lifting that, or an admin changing the plugin"
	case e.Stage == queue.Depend:
		return s.work.Tasks.ExplainDependency(t)
	case e.Asked:
		return "it waits for an answer from the " + e.HeldBy + " plugin",
			"that answer; a plugin that gives none in " + units.Duration(plugins.Patience) + " is set aside"
	case e.Stage == queue.Priority:
		return "it has no precedence yet, and waits for " + e.Waits, "an admin mending that"
	case e.Stage == queue.Sched && s.bounds.HeldBack(t):
		return s.bounds.ExplainHeldBack(t)
	case e.Stage == queue.Sched && s.overLimit(t):
		return fmt.Sprintf("it waits, since max_tasks is %d and that many are under way", s.Doc.Settings().MaxTasks),
			"one of those ending, or an admin raising max_tasks"
	case e.Stage == queue.Sched:
		if most, why := s.Allow(&e.Ticket, s.Running()); most < fleet.RanksOf(t) {
			return "it waits, since " + why, "some of that ending, or an admin raising the limit"
		}
	}
	return "", ""
}

// ShownStage counts a task that a limit holds as one that depends, as Flux does.
func (s *Queue) ShownStage(t *pb.Task, running queue.Running) string {
	e := s.Get(fleet.TaskID(t))
	if e == nil || e.Stage == queue.Run {
		return ""
	}
	most, _ := s.Allow(&e.Ticket, running)
	if e.Stage == queue.Sched && (most < fleet.RanksOf(t) || s.overLimit(t) || s.bounds.HeldBack(t)) {
		return string(queue.Depend)
	}
	return string(e.Stage)
}

// overLimit reports whether max_tasks keeps a task from its first start, or its first since a resume or retry.
func (s *Queue) overLimit(t *pb.Task) bool {
	_, admitted := s.Doc.Tasks.Counts()
	most := s.Doc.Settings().MaxTasks
	return most > 0 && admitted >= most && fleet.NeedsAdmission(t)
}
