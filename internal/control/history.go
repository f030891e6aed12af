package control

import (
	"slices"
	"time"

	"github.com/sublet/sublet/internal/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A task that has ended stays in the document, where no pass looks at it. Whether a key is free, what `after` waits for and
// what a retry starts from are then decided in the same commit as everything else.
const (
	keepHistoryFor    = 14 * 24 * time.Hour
	maxHistory        = 10_000
	maxHistoryResults = 250_000
)

// ending is one end of a task. A task that has since been retried or deleted leaves a stale one.
type ending struct {
	id string
	at time.Time
}

func (s *State) loadHistory() {
	for _, t := range s.doc.Tasks.All() {
		if fleet.Ended(t) {
			s.history = append(s.history, ending{fleet.TaskID(t), t.GetEndedAt().AsTime()})
		}
	}
	slices.SortStableFunc(s.history, func(a, b ending) int { return a.at.Compare(b.at) })
	for _, ended := range s.history {
		if t := s.doc.Tasks.Get(ended.id); t.GetState() == fleet.Succeed && t.GetLastStartAt() != nil && t.GetSteps() == 1 && fleet.Total(t.GetSubtasks()) == 1 {
			s.runs.Ran(t.GetWork().GetUser(), s.doc.Recipe(t).GetTime().AsDuration(), ended.at.Sub(t.GetLastStartAt().AsTime()))
		}
	}
}

// expire deletes the oldest tasks in history. The newest always stays, however large, so that its files can be fetched.
func (s *State) expire() {
	for ; len(s.history) > 0 && s.room(); s.history = s.history[1:] {
		oldest := s.history[0]
		t := s.doc.Tasks.Get(oldest.id)
		if !fleet.Ended(t) || !t.GetEndedAt().AsTime().Equal(oldest.at) {
			continue
		}
		active, _ := s.doc.TaskCounts()
		crowded := s.doc.Tasks.Len()-active > maxHistory || s.doc.ResultCount() > maxHistoryResults && len(s.history) > 1
		if !crowded && s.now.Wall.Sub(oldest.at) < keepHistoryFor && !t.GetWork().GetDeleting() {
			return
		}
		if s.remove(s.doc.Tasks.Edit(t, func(t *pb.Task) { t.Work.Deleting = true })); s.doc.Tasks.Get(oldest.id) != nil {
			return
		}
	}
}

// remove takes a deleted task away once nothing of it runs, over as many commits as its results need.
func (s *State) remove(t *pb.Task) {
	id := fleet.TaskID(t)
	if s.doc.Placed(id) > 0 {
		return
	}
	for _, page := range s.doc.PagesOf(id) {
		if !s.room() {
			return
		}
		s.doc.Results.Delete(page)
	}
	s.doc.Recipes.Delete(id)
	s.doc.Tasks.Delete(id)
	s.forgetGroup(id)
	s.emitTask(t, "deleted", "", "is gone, with its files")
	s.dropPool(fleet.Qualify(t.GetWork().GetKeyspace(), t.GetRunner().GetPool()))
}
