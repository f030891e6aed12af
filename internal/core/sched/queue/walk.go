package queue

import (
	"cmp"
	"container/heap"
	"iter"
	"slices"
)

// Turn is a task's turn in a walk.
type Turn struct {
	*Entry
	rest []*Entry
	skip func(*Entry) bool
	// These are copied from the entry, since following its pointers is most of what a walk would cost.
	priority   uint32
	precedence float64
	number     uint64
}

func (t *Turn) advance() {
	t.Entry, t.rest = t.rest[0], t.rest[1:]
	t.priority, t.precedence, t.number = t.Work.GetPriority(), t.term+t.lane.standing.hours, t.Number
}

// SkipAll leaves out the later tasks of every association that skip passes.
// It must answer alike for tasks that need the same.
func (t *Turn) SkipAll(skip func(*Entry) bool) { t.skip = skip }

// SkipLike leaves out the same association's later tasks that need the same.
func (t *Turn) SkipLike() { t.rest = nil }

type turns []*Turn

func (h turns) Len() int      { return len(h) }
func (h turns) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h turns) Less(i, j int) bool {
	a, b := h[i], h[j]
	return cmp.Or(cmp.Compare(a.priority, b.priority), cmp.Compare(b.precedence, a.precedence),
		cmp.Compare(a.number, b.number)) < 0
}
func (h *turns) Push(t any) { *h = append(*h, t.(*Turn)) } //nolint:forcetypeassert // Only Walk pushes.
func (h *turns) Pop() any   { *h = (*h)[:len(*h)-1]; return nil }

// Walk gives the tasks in Sched in order. The queue must not be changed meanwhile.
func (q *Queue) Walk() iter.Seq[*Turn] {
	return func(yield func(*Turn) bool) {
		next := make(turns, 0, len(q.lanes))
		for _, l := range q.lanes {
			turn := &Turn{rest: l.entries}
			turn.advance()
			next = append(next, turn)
		}
		for heap.Init(&next); len(next) > 0 && yield(next[0]); {
			turn := next[0]
			if len(turn.rest) > 0 {
				turn.advance()
				heap.Fix(&next, 0)
			} else {
				heap.Pop(&next)
			}
			if turn.skip != nil {
				next = slices.DeleteFunc(next, func(t *Turn) bool { return turn.skip(t.Entry) })
				turn.skip = nil
				heap.Init(&next)
			}
		}
	}
}
