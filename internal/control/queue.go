package control

import (
	"slices"

	"github.com/sublet/sublet/internal/fleet"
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

// enqueue keeps a task's place in step with its record.
func (s *State) enqueue(id string) {
	q, t := &s.queue, s.doc.Tasks.Get(id)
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
		pending := fleet.In(fleet.Current(t), fleet.SubPending)
		s.planner.Observe(s.doc.Specs.Get(work.GetSpec()).GetNeeds(), int(min(pending.Len(), narrowStep)))
		e := &entry{id, t, s.planner.Strategy(work).Group(s.view.Demand(fleet.Unit{s.newSubtask(t, pending[0])}))}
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
		if !s.startSubtasks(t, func(string) bool { return true }) && alone && len(t.GetUnfit()) == 0 && !t.GetWork().GetLockstep() && !s.holdsOut(t) {
			hopeless.Add(e.needs)
		}
	}
}
