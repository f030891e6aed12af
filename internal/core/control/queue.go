package control

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// recomputedAtOnce keeps a change of plugins or accounts from holding up the leader.
	recomputedAtOnce = 500
	// storeSharesEvery spares the store a table that changes every second. A new leader gets a fresh one from the service.
	storeSharesEvery = time.Minute
)

func wantsRoom(t *pb.Task) bool {
	open := t.GetState() == fleet.Pending || t.GetState() == fleet.Running
	return t != nil && !t.GetWork().GetDeleting() && len(fleet.Current(t).GetPending()) > 0 &&
		(open && !depends(t) || t.GetState() == fleet.Reverting && t.GetStage() == fleet.RevertStage)
}

func depends(t *pb.Task) bool { return len(t.GetAfter()) > 0 || t.GetBegin() != nil }

func (s *State) ticket(t *pb.Task, work *pb.Program, spec *pb.Spec) queue.Ticket {
	return queue.Ticket{
		Association: queue.Association{User: work.GetUser(), Account: s.doc.AccountOf(work)}, ID: fleet.ProgramID(work), Number: t.GetId(), Work: work, Type: t.GetType(),
		Needs: spec.GetNeeds(), Time: spec.GetBatch().GetTime().AsDuration(), Since: cmp.Or(t.GetLastStartAt(), work.GetCreatedAt()).AsTime(), Started: t.GetStartedAt() != nil,
		Width: s.planner.Width(spec.GetNeeds()) * float64(max(work.GetReplicas(), 1)),
	}
}

func (s *State) stageOf(t *pb.Task) queue.Stage {
	switch {
	case wantsRoom(t):
		return queue.Sched
	case depends(t) && (t.GetState() == fleet.Pending || t.GetState() == fleet.Running) && !t.GetWork().GetDeleting():
		return queue.Depend
	case len(fleet.Current(t).GetRunning()) > 0:
		return queue.Run
	}
	return queue.Inactive
}

// enqueue keeps a task's place in step with its record. anew has its precedence worked out again even if that has not changed.
func (s *State) enqueue(id string, anew bool) {
	t, old := s.doc.Tasks.Get(id), s.queue.Get(id)
	stage, work := s.stageOf(t), t.GetWork()
	if stage == queue.Inactive {
		if old != nil {
			s.queue.Put(old.Ticket, "", stage)
		}
		return
	}
	spec, group := s.doc.Specs.Get(work.GetSpec()), ""
	alike := old != nil && old.Group != "" && old.Work.GetSpec() == work.GetSpec() && old.Work.GetPin() == work.GetPin()
	ticket := s.ticket(t, work, spec)
	switch pending := fleet.In(fleet.Current(t), fleet.SubPending); {
	case alike && !anew && old.Stage == stage && old.Since.Equal(ticket.Since) && old.Started == ticket.Started && old.Work.GetPriority() == work.GetPriority():
		return
	case alike:
		group = old.Group
	case stage == queue.Sched:
		s.planner.Observe(spec.GetNeeds(), int(min(pending.Len(), narrowStep)))
		group = s.planner.Strategy(work).Group(s.view.Demand(fleet.Unit{s.newSubtask(t, pending[0])}))
		// It must not be passed over with others that are held back.
		if t.GetStage() == fleet.RevertStage {
			group += " on_revert"
		}
	}
	s.noteStage(t, s.queue.Put(ticket, group, stage))
}

// noteStage tells of a task that has to wait before it may compete for room, and of the end of that. Most never do, and cost no event.
func (s *State) noteStage(t *pb.Task, stage queue.Stage) {
	held := ""
	if stage == queue.Depend || stage == queue.Priority {
		held = string(stage)
	}
	if held == t.GetHeldIn() {
		return
	}
	t = s.doc.Tasks.Edit(t, func(t *pb.Task) { t.HeldIn = held })
	text, _ := s.explainHold(t)
	s.emit(&pb.Event{Kind: "queue." + string(stage), Keyspace: t.GetWork().GetKeyspace(), Name: t.GetWork().GetName()},
		"%s is in the stage %s: %s", t.GetWork().GetName(), stage, cmp.Or(text, "it waits only for its turn"))
}

// tendQueue follows a change of plugins, and recomputes some of the tasks that are due. It reports whether the order is complete.
func (s *State) tendQueue() bool {
	if settings := s.doc.Settings().Queue; settings != s.queueSettings {
		s.queueSettings, s.queue = settings, s.queue.Replace(queue.Plugins(s.doc, &s.runs, s.now.Wall)...)
		s.queue.Receive(s.shares)
	}
	for range recomputedAtOnce {
		if !s.room() {
			return false
		}
		id := s.queue.Stale()
		if id == "" {
			return true
		}
		s.enqueue(id, true)
		s.stir()
	}
	return false
}

func (s *State) takeShares(req *pb.FairShares) *pb.WriteReply {
	s.shares = &pb.FairShares{Digest: req.GetDigest(), Values: req.GetValues()}
	s.queue.Receive(s.shares)
	s.storeShares()
	return &pb.WriteReply{}
}

func (s *State) storeShares() {
	if stored := s.doc.Shares.Get(fleet.SharesID); stored.GetDigest() != s.shares.GetDigest() && (stored == nil || s.now.Elapsed-s.sharesStoredAt >= storeSharesEvery) {
		s.sharesStoredAt = s.now.Elapsed
		s.doc.Shares.Put(s.shares)
	}
}

// running adds up what tasks have booked, when that is first asked for.
func (s *State) running() queue.Running {
	return sync.OnceValue(func() map[queue.Association]fleet.Bookings {
		booked := map[queue.Association]fleet.Bookings{}
		for t := range s.doc.PlacedTasks() {
			a := queue.Association{User: t.GetWork().GetUser(), Account: s.doc.AccountOf(t.GetWork())}
			for p := range s.doc.EachReplica(fleet.TaskID(t)) {
				if p.GetMember() != "" && (!fleet.Resting(p) || p.GetMove() != "") {
					booked[a] = booked[a].Plus(fleet.Book(s.doc.Spec(p).GetNeeds()))
				}
			}
		}
		return booked
	})
}

// explainHold says what keeps a task from competing for room, or returns "".
func (s *State) explainHold(t *pb.Task) (now, change string) {
	e := s.queue.Get(fleet.TaskID(t))
	switch {
	case e == nil:
	case e.Stage == queue.Depend:
		return s.explainDependency(t)
	case e.Stage == queue.Priority:
		return "it has no precedence yet, and waits for " + e.Waits, "an admin mending that"
	case e.Stage == queue.Sched && s.heldBack(t):
		return s.explainHeldBack(t)
	case e.Stage == queue.Sched && s.overLimit(t):
		return fmt.Sprintf("it waits, since max_tasks is %d and that many are under way", s.doc.Settings().MaxTasks), "one of those ending, or an admin raising max_tasks"
	case e.Stage == queue.Sched:
		if most, why := s.queue.Allow(&e.Ticket, s.running()); most < ranksOf(t) {
			return "it waits, since " + why, "some of that ending, or an admin raising the limit"
		}
	}
	return "", ""
}

func ranksOf(t *pb.Task) int { return int(max(t.GetWork().GetReplicas(), 1)) }
