// Package dispatch keeps waiting tasks in order, and gives them room: by starting, reserving or preempting.
package dispatch

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/core/work"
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
	// Shares is the latest table, which may be newer than the stored one.
	Shares *pb.FairShares
	// AccountsChanged has the order worked out again, once for a whole request.
	AccountsChanged bool
	settings        fleet.QueueSettings
	sharesStoredAt  time.Duration
}

// NewQueue is empty until each task has been given to Enqueue.
func NewQueue(c *commit.Commit, view sched.View, planner *sched.Planner, bounds *quota.Bounds, work *work.Work) *Queue {
	s := &Queue{
		Commit: c, view: view, planner: planner, bounds: bounds, work: work, Shares: c.Doc.Shares.Get(fleet.SharesID),
		settings: c.Doc.Settings().Queue,
	}
	s.Queue = queue.New(queue.Plugins(c.Doc, work.Runs, c.Now.Wall)...)
	s.Receive(s.Shares)
	return s
}

const (
	// recomputedAtOnce keeps a change of plugins or accounts from holding up the leader.
	recomputedAtOnce = 500
	// storeSharesEvery spares the store a table that changes every second. A new leader gets a fresh one from the service.
	storeSharesEvery = time.Minute
)

// Ticket is what the queue's plugins are told of a task.
func (s *Queue) Ticket(t *pb.Task, work *pb.Program, spec *pb.Spec) queue.Ticket {
	return queue.Ticket{
		Association: queue.Association{User: work.GetUser(), Account: s.Doc.Accounts.Charged(work)},
		ID:          fleet.ProgramID(work), Number: t.GetId(), Work: work, Type: t.GetType(),
		Needs: spec.GetNeeds(), Time: spec.GetBatch().GetTime().AsDuration(),
		Since: cmp.Or(t.GetLastStartAt(), work.GetCreatedAt()).AsTime(), Started: t.GetStartedAt() != nil,
		Width: s.planner.Width(spec.GetNeeds()) * float64(max(work.GetReplicas(), 1)),
	}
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
		return
	}
	spec, group := s.Doc.Specs.Get(work.GetSpec()), ""
	alike := old != nil && old.Group != "" && old.Work.GetSpec() == work.GetSpec() && old.Work.GetPin() == work.GetPin()
	ticket := s.Ticket(t, work, spec)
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
	s.noteStage(t, s.Put(ticket, group, stage))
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

// Tend follows a change of plugins, and recomputes some of the tasks that are due.
// It reports whether the order is complete.
func (s *Queue) Tend() bool {
	if s.AccountsChanged {
		s.AccountsChanged = false
		s.Recompute(queue.Recompute{AllAccounts: true, Tasks: true})
	}
	if settings := s.Doc.Settings().Queue; settings != s.settings {
		s.settings, s.Queue = settings, s.Replace(queue.Plugins(s.Doc, s.work.Runs, s.Now.Wall)...)
		s.Receive(s.Shares)
	}
	for range recomputedAtOnce {
		if !s.HasRoom() {
			return false
		}
		id := s.Stale()
		if id == "" {
			return true
		}
		s.Enqueue(id, true)
		s.Agenda.RoomFreed = true
	}
	return false
}

// TakeShares takes a table of fair shares from the priority service.
func (s *Queue) TakeShares(req *pb.FairShares) *pb.WriteReply {
	s.Shares = &pb.FairShares{Digest: req.GetDigest(), Values: req.GetValues()}
	s.Receive(s.Shares)
	s.StoreShares()
	return &pb.WriteReply{}
}

// StoreShares puts the latest table in the document, if it is time to.
func (s *Queue) StoreShares() {
	if stored := s.Doc.Shares.Get(fleet.SharesID); stored.GetDigest() != s.Shares.GetDigest() &&
		(stored == nil || s.Now.Elapsed-s.sharesStoredAt >= storeSharesEvery) {
		s.sharesStoredAt = s.Now.Elapsed
		s.Doc.Shares.Put(s.Shares)
	}
}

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
	case e.Stage == queue.Depend:
		return s.work.Tasks.ExplainDependency(t)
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

// overLimit reports whether max_tasks keeps a task from its first start.
func (s *Queue) overLimit(t *pb.Task) bool {
	_, admitted := s.Doc.Tasks.Counts()
	most := s.Doc.Settings().MaxTasks
	return t.GetStartedAt() == nil && most > 0 && admitted >= most
}
