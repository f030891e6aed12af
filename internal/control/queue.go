package control

import (
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// queue holds the tasks that have subtasks to start, in order of rank.
type queue struct {
	entries []*entry
	byID    map[string]*entry
}

type entry struct {
	id string
	// task is the record as it was when it was queued, which is enough for its rank.
	task *pb.Task
	// needs is equal for tasks that fit the same members, so that one search that fails answers for them all.
	needs string
}

func compareEntries(a, b *entry) int { return fleet.CompareRank(a.task, b.task) }

func wantsRoom(t *pb.Task) bool {
	open := t.GetState() == fleet.Pending || t.GetState() == fleet.Running
	return t != nil && !t.GetWork().GetDeleting() && len(fleet.Current(t).GetPending()) > 0 &&
		(open && len(t.GetAfter()) == 0 || t.GetState() == fleet.Reverting && t.GetStage() == fleet.RevertStage)
}

// update is given nil for a task that is gone.
func (q *queue) update(id string, t *pb.Task, doc *fleet.Document) {
	old, work := q.byID[id], t.GetWork()
	if old != nil {
		if wantsRoom(t) && fleet.CompareRank(old.task, t) == 0 && old.task.GetWork().GetSpec() == work.GetSpec() && old.task.GetWork().GetPin() == work.GetPin() {
			return
		}
		at, _ := slices.BinarySearchFunc(q.entries, old, compareEntries)
		q.entries = slices.Delete(q.entries, at, at+1)
		delete(q.byID, id)
	}
	if wantsRoom(t) {
		needs := doc.Specs.Get(work.GetSpec()).GetNeeds()
		booking := fmt.Sprint(fleet.Book(needs), needs.GetGpuMemoryBytes())
		e := &entry{id, t, fmt.Sprintf("%v %q", booking, [][]string{{work.GetUser(), work.GetPin(), t.GetScope(), needs.GetGpuModel()}, work.GetRequire(), work.GetAvoid()})}
		at, _ := slices.BinarySearchFunc(q.entries, e, compareEntries)
		q.entries, q.byID[id] = slices.Insert(q.entries, at, e), e
	}
}

// stir says that room may have come free.
func (s *State) stir() { s.stirred = true }

// dispatch starts subtasks in order of rank. A task that does not fit holds up no other.
func (s *State) dispatch() {
	hopeless := fleet.Set{}
	for _, e := range s.queue.entries {
		if !s.room() {
			s.stir()
			return
		}
		t := s.doc.Tasks.Get(e.id)
		if !wantsRoom(t) || s.overLimit(t) {
			continue
		}
		// What a task has placed already bears on where the rest may go.
		alone := s.doc.Placed(e.id) == 0
		if alone && hopeless.Has(e.needs) {
			continue
		}
		if !s.startSubtasks(t) && alone && len(t.GetUnfit()) == 0 && t.GetPerMember() == 0 && t.GetMaxMembers() == 0 {
			hopeless.Add(e.needs)
		}
	}
}

// overLimit reports whether max_tasks keeps a task from its first start.
func (s *State) overLimit(t *pb.Task) bool {
	_, admitted := s.doc.TaskCounts()
	most := s.doc.Settings().MaxTasks
	return t.GetStartedAt() == nil && most > 0 && admitted >= most
}

func atLimit(t *pb.Task, starting uint32) bool {
	return t.GetStage() == fleet.WorkStage && t.GetAtOnce() > 0 && fleet.In(t.GetSubtasks(), fleet.SubRunning).Len()+starting >= t.GetAtOnce()
}

// startSubtasks returns false if it ran out of members.
func (s *State) startSubtasks(t *pb.Task) (fitted bool) {
	var started fleet.Ranges
	var demand *sched.Demand
	id, fitted := fleet.TaskID(t), true
	for index := range fleet.In(fleet.Current(t), fleet.SubPending).All() {
		if atLimit(t, started.Len()) || !s.room() {
			break
		}
		p := s.doc.Placements.Get(fleet.ReplicaID(id, index))
		if p.GetMember() != "" {
			if demand = nil; s.wake(p) {
				started = started.With(fleet.One(index))
			}
			continue
		}
		if p == nil {
			p = s.newSubtask(t, index)
		}
		if demand == nil {
			demand = new(s.view.Demand(fleet.Unit{p}))
		}
		if fitted = s.placeSubtask(p, *demand); !fitted {
			break
		}
		started = started.With(fleet.One(index))
	}
	if len(started) == 0 {
		return fitted
	}
	if t = s.shift(t, started, fleet.SubPending, fleet.SubRunning); t.GetStartedAt() == nil {
		t = s.doc.Tasks.Edit(t, func(t *pb.Task) { t.StartedAt = s.timestamp() })
	}
	if t.GetState() == fleet.Pending && t.GetStage() == fleet.WorkStage {
		s.turn(t, fleet.Stepped, "", "%s", s.describeStep(t))
	}
	return fitted
}

// newSubtask counts attempts on from a retried subtask's last, where that is known.
func (s *State) newSubtask(t *pb.Task, index uint32) *pb.Placement {
	p := newReplica(t.GetWork(), index)
	if p.Attempt = t.GetRetried(); t.GetStage() == fleet.WorkStage && t.GetRetried() > 0 {
		p.Attempt = max(p.GetAttempt(), s.doc.Result(t, index).GetAttempt())
	}
	return p
}

func (s *State) placeSubtask(p *pb.Placement, demand sched.Demand) bool {
	pin := demand.Programs[0].GetPin()
	ranking := s.view.Rank(demand).Only(pin)
	best, ok := ranking.Best()
	if !ok {
		return false
	}
	why := "it is pinned to " + pin
	if pin == "" {
		why = ranking.WhyBest()
	}
	if p.GetLastExit() != "" && len(demand.Task.GetUnfit()) == 0 {
		why += "; before, it " + p.GetLastExit() + ", and " + s.origin(p)
	}
	s.doc.Placements.Put(p)
	s.settle(p, best.Member, why)
	demand.Placed(best.Member)
	return true
}

// wake has a resting subtask carry on: where its directory is, or else by a move.
func (s *State) wake(p *pb.Placement) bool {
	unit, here := fleet.Unit{p}, p.GetMember()
	if !fleet.Resting(p) || p.GetMove() != "" || !s.doc.Up(here) || p.GetSpec() != s.doc.Program(p).GetSpec() {
		return false
	}
	refusal, pin := s.view.Fits(s.view.Demand(unit), s.doc.Members.Get(here)), s.doc.Program(p).GetPin()
	if refusal == nil && (pin == "" || pin == here) {
		s.emitRoutine(s.restart(p), "resumed", "resumes on %s", here)
		return true
	}
	best, ok := s.forcedTargets(unit).Where(func(c sched.Candidate) bool { return s.canMove(here, c.Member) }).Best()
	if why := "it carries on, and is pinned to " + pin; ok {
		if refusal != nil {
			why = "it carries on, and " + here + " " + refusal.Detail
		}
		s.startMove(unit, best.Member, pb.MoveCause_MOVE_CAUSE_RESUME, why, "")
	}
	return ok
}
