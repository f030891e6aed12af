package work

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/sched/queue"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// History removes the tasks that have ended, when their time comes.
type History struct {
	*commit.Commit
	tasks    *Tasks
	bounds   *quota.Bounds
	expiring []ending
	// searchAt is when the next task may be too old.
	searchAt time.Time
}

// A task that has ended stays in the document, where no pass looks at it. Whether a key is free, what `after` waits for
// and what a retry starts from are then decided in the same commit as everything else.
//
// It goes only if it is expendable, and before its time only for its own keyspace's excess. Those whose files were
// never fetched are bounded by refusing their keyspace new work.

// searchAtMostEvery keeps a steady stream of tasks that come of age from costing a search each.
const searchAtMostEvery = time.Minute

// ending is one end of a task. A task that has since been retried or deleted leaves a stale one.
type ending struct {
	id string
	at time.Time
}

func (s *History) recall(runs *queue.History) {
	ended := slices.DeleteFunc(s.Doc.Tasks.All(), func(t *pb.Task) bool {
		return t.GetState() != fleet.Succeed || t.GetLastStartAt() == nil || t.GetSteps() != 1 ||
			fleet.Total(t.GetSubtasks()) != 1
	})
	slices.SortStableFunc(ended, func(a, b *pb.Task) int {
		return a.GetEndedAt().AsTime().Compare(b.GetEndedAt().AsTime())
	})
	for _, t := range ended {
		ran := t.GetEndedAt().AsTime().Sub(t.GetLastStartAt().AsTime())
		runs.Ran(t.GetWork().GetUser(), s.Doc.Recipe(t).GetTime().AsDuration(), ran)
	}
}

// TakeFetched makes a task expendable. Repeating it changes nothing, so it needs no event and no receipt.
func (s *History) TakeFetched(req *pb.FetchedRequest) *pb.WriteReply {
	t := s.Doc.Tasks.Get(fleet.Qualify(req.GetKeyspace(), req.GetName()))
	if fleet.Ended(t) && !t.GetFetched() && proto.Equal(t.GetEndedAt(), req.GetEndedAt()) {
		s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.Fetched, t.FetchedAt = true, s.Timestamp() })
		s.bounds.ForgetAdvice()
	}
	return &pb.WriteReply{}
}

// oldest returns those of a keyspace's tasks that pass, in the order in which they ended.
func (s *History) oldest(keyspace string, pass func(*fleet.TaskWeight) bool) (tasks []*fleet.TaskWeight) {
	for w := range s.Doc.Holdings.Tasks(keyspace) {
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

func (s *History) expireSoon(keyspace string, tasks ...*fleet.TaskWeight) {
	for _, w := range tasks {
		s.expiring = append(s.expiring, ending{fleet.Qualify(keyspace, w.Name), w.EndedAt})
	}
}

// FindExpired chooses the tasks that are to go: those that are too old, or else each keyspace's excess.
func (s *History) FindExpired() {
	if len(s.expiring) == 0 && !s.Now.Wall.Before(s.searchAt) {
		s.findTooOld()
	}
	if len(s.expiring) == 0 {
		s.findExcess()
	}
}

func (s *History) findTooOld() {
	cutOff, first := s.Now.Wall.Add(-fleet.KeepHistoryFor), s.Now.Wall
	for _, keyspace := range slices.Sorted(maps.Keys(maps.Collect(s.Doc.Holdings.All()))) {
		s.expireSoon(keyspace, s.oldest(keyspace, func(w *fleet.TaskWeight) bool {
			expendable, tooOld := isExpendable(w), !w.AgesFrom.After(cutOff)
			if expendable && !tooOld && w.AgesFrom.Before(first) {
				first = w.AgesFrom
			}
			return expendable && tooOld
		})...)
	}
	s.searchAt = s.Now.Wall.Add(max(first.Sub(cutOff), searchAtMostEvery))
}

func (s *History) findExcess() {
	most, mostBytes := s.bounds.ExpendableShare()
	over := func(h fleet.Holding) bool { return h.Expendable > most || h.ExpendableBytes > mostBytes }
	var keyspaces []string
	for keyspace, h := range s.Doc.Holdings.All() {
		if over(h) {
			keyspaces = append(keyspaces, keyspace)
		}
	}
	slices.Sort(keyspaces)
	for _, keyspace := range keyspaces {
		left, _ := s.Doc.Holdings.Of(keyspace)
		for tasks := s.oldest(keyspace, isExpendable); over(left); tasks = tasks[1:] {
			s.expireSoon(keyspace, tasks[0])
			left.Expendable--
			left.ExpendableBytes -= tasks[0].Holding().ExpendableBytes
		}
	}
}

// ShedFiles lets go the older half of a keyspace's expendable tasks that have anything in the store. Only the store
// knows what that has freed, and it asks again if it was too little.
func (s *History) ShedFiles(keyspace string) {
	tasks := s.oldest(keyspace, func(w *fleet.TaskWeight) bool {
		ship := s.Doc.Recipes.Get(fleet.Qualify(keyspace, w.Name)).GetSpec().GetShip()
		return isExpendable(w) && (w.WithFiles > 0 || ship != "")
	})
	s.expireSoon(keyspace, tasks[:(len(tasks)+1)/2]...)
}

// Expire deletes what has been chosen, with at most half of a commit, which leaves the rest for everyone's new work.
func (s *History) Expire() {
	for ; len(s.expiring) > 0 && s.HasRoom() && s.HalfEmpty(); s.expiring = s.expiring[1:] {
		if t := s.Doc.Tasks.Get(s.expiring[0].id); fleet.Ended(t) && t.GetEndedAt().AsTime().Equal(s.expiring[0].at) {
			s.tasks.remove(s.Doc.Tasks.Edit(t, func(t *pb.Task) { t.Work.Deleting = true }))
		}
	}
}
