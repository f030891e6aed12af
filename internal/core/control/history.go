package control

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A task that has ended stays in the document, where no pass looks at it. Whether a key is free, what `after` waits for
// and what a retry starts from are then decided in the same commit as everything else.
//
// It goes before its time only if it is expendable, and only for its own keyspace's excess.

// searchAtMostEvery keeps a steady stream of tasks that come of age from costing a search each.
const searchAtMostEvery = time.Minute

// ending is one end of a task. A task that has since been retried or deleted leaves a stale one.
type ending struct {
	id string
	at time.Time
}

// history is what is about to leave it.
type history struct {
	expiring []ending
	// searchAt is when the next task may be too old.
	searchAt time.Time
}

func (s *State) loadHistory() {
	ended := slices.DeleteFunc(s.doc.Tasks.All(), func(t *pb.Task) bool {
		return t.GetState() != fleet.Succeed || t.GetLastStartAt() == nil || t.GetSteps() != 1 ||
			fleet.Total(t.GetSubtasks()) != 1
	})
	slices.SortStableFunc(ended, func(a, b *pb.Task) int { return a.GetEndedAt().AsTime().Compare(b.GetEndedAt().AsTime()) })
	for _, t := range ended {
		ran := t.GetEndedAt().AsTime().Sub(t.GetLastStartAt().AsTime())
		s.runs.Ran(t.GetWork().GetUser(), s.doc.Recipe(t).GetTime().AsDuration(), ran)
	}
}

// takeFetched makes a task expendable. Repeating it changes nothing, so it needs no event and no receipt.
func (s *State) takeFetched(req *pb.FetchedRequest) *pb.WriteReply {
	t := s.doc.Tasks.Get(fleet.Qualify(req.GetKeyspace(), req.GetName()))
	if fleet.Ended(t) && proto.Equal(t.GetEndedAt(), req.GetEndedAt()) {
		s.doc.Tasks.Edit(t, func(t *pb.Task) { t.Fetched = true })
		clear(s.bounds.advice)
	}
	return &pb.WriteReply{}
}

// oldest returns those of a keyspace's tasks that pass, in the order in which they ended.
func (s *State) oldest(keyspace string, pass func(*fleet.TaskWeight) bool) (tasks []*fleet.TaskWeight) {
	for w := range s.doc.TaskWeights(keyspace) {
		if pass(w) {
			tasks = append(tasks, w)
		}
	}
	slices.SortFunc(tasks, func(a, b *fleet.TaskWeight) int {
		return cmp.Or(a.EndedAt.Compare(b.EndedAt), cmp.Compare(a.Name, b.Name))
	})
	return tasks
}

func isExpendable(w *fleet.TaskWeight) bool { return w.Holding().Expendable > 0 }

func (s *State) expireSoon(keyspace string, tasks ...*fleet.TaskWeight) {
	for _, w := range tasks {
		s.history.expiring = append(s.history.expiring, ending{fleet.Qualify(keyspace, w.Name), w.EndedAt})
	}
}

// findExpired chooses the tasks that are to go: those that are too old, or else each keyspace's excess.
func (s *State) findExpired() {
	if len(s.history.expiring) == 0 && !s.now.Wall.Before(s.history.searchAt) {
		s.findTooOld()
	}
	if len(s.history.expiring) == 0 {
		s.findExcess()
	}
}

func (s *State) findTooOld() {
	cutOff, first := s.now.Wall.Add(-fleet.KeepHistoryFor), s.now.Wall
	for _, keyspace := range slices.Sorted(maps.Keys(maps.Collect(s.doc.Holdings()))) {
		s.expireSoon(keyspace, s.oldest(keyspace, func(w *fleet.TaskWeight) bool {
			ended, tooOld := isExpendable(w) || w.Holding().Unfetched > 0, !w.EndedAt.After(cutOff)
			if ended && !tooOld && w.EndedAt.Before(first) {
				first = w.EndedAt
			}
			return ended && tooOld
		})...)
	}
	s.history.searchAt = s.now.Wall.Add(max(first.Sub(cutOff), searchAtMostEvery))
}

func (s *State) findExcess() {
	caps := s.doc.Settings().Caps
	// The latest stays, so that whoever follows it sees how it ended.
	most := max(s.share(expendable, caps.History, "", 0), 1)
	mostBytes := s.share(expendableBytes, caps.HistoryBytes, "", 0)
	over := func(h fleet.Holding) bool { return h.Expendable > most || h.ExpendableBytes > mostBytes }
	var keyspaces []string
	for keyspace, h := range s.doc.Holdings() {
		if over(h) {
			keyspaces = append(keyspaces, keyspace)
		}
	}
	slices.Sort(keyspaces)
	for _, keyspace := range keyspaces {
		left, _ := s.doc.Holding(keyspace)
		for tasks := s.oldest(keyspace, isExpendable); over(left); tasks = tasks[1:] {
			s.expireSoon(keyspace, tasks[0])
			left.Expendable--
			left.ExpendableBytes -= tasks[0].Holding().ExpendableBytes
		}
	}
}

// shedFiles lets go the older half of a keyspace's expendable tasks that have anything in the store. Only the store
// knows what that has freed, and it asks again if it was too little.
func (s *State) shedFiles(keyspace string) {
	tasks := s.oldest(keyspace, func(w *fleet.TaskWeight) bool {
		ship := s.doc.Recipes.Get(fleet.Qualify(keyspace, w.Name)).GetSpec().GetShip()
		return isExpendable(w) && (w.WithFiles > 0 || ship != "")
	})
	s.expireSoon(keyspace, tasks[:(len(tasks)+1)/2]...)
}

// expire deletes what has been chosen, with at most half of a commit, which leaves the rest for everyone's new work.
func (s *State) expire() {
	h := &s.history
	for ; len(h.expiring) > 0 && s.room() && s.doc.Pending() < maxPendingKeys/2; h.expiring = h.expiring[1:] {
		if t := s.doc.Tasks.Get(h.expiring[0].id); fleet.Ended(t) && t.GetEndedAt().AsTime().Equal(h.expiring[0].at) {
			s.remove(s.doc.Tasks.Edit(t, func(t *pb.Task) { t.Work.Deleting = true }))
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
	clear(s.bounds.advice)
	s.emitTask(t, "deleted", "", "is gone, with its files")
	s.dropPool(fleet.Qualify(t.GetWork().GetKeyspace(), t.GetRunner().GetPool()))
}
