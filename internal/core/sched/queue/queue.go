package queue

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/pluginhost"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Entry is an active task.
type Entry struct {
	Ticket
	// Group is equal for tasks that fit the same members.
	Group string
	Stage Stage
	// HeldBy names a plugin that keeps it out of Sched, and Waits says what for. Asked is set if that is only an answer
	// which is on its way.
	HeldBy, Waits string
	Asked         bool
	terms         []float64
	term          float64
	lane          *lane
}

type laneKey struct {
	Association
	keyspace, group string
}

func (e *Entry) laneKey() laneKey { return laneKey{e.Association, e.Work.GetKeyspace(), e.Group} }

// lane holds one association's tasks in one keyspace that need the same, in order.
// What stops its first from starting stops them all.
type lane struct {
	entries  []*Entry
	standing *standing
}

type standing struct {
	hours float64
	lanes int
}

// Queue knows every active task, and orders those in the stage Sched.
type Queue struct {
	plugins   []Plugin
	entries   map[string]*Entry
	lanes     map[laneKey]*lane
	standings map[Association]*standing
	waiting   int
	// stale tasks must be Put again before the order is of use. It is of use while others are only due.
	stale []string
	due   pluginhost.Line
}

// New returns an empty queue. With no plugins, its order is by priority and creation.
func New(plugins ...Plugin) *Queue {
	return &Queue{
		plugins: plugins, entries: map[string]*Entry{}, lanes: map[laneKey]*lane{}, standings: map[Association]*standing{},
	}
}

// Len counts the tasks in Sched.
func (q *Queue) Len() int { return q.waiting }

// Get returns nil for a task that is not active.
func (q *Queue) Get(id string) *Entry { return q.entries[id] }

// All lists the active tasks in no order.
func (q *Queue) All() iter.Seq[*Entry] { return maps.Values(q.entries) }

// Validate asks every plugin about a submission.
func (q *Queue) Validate(t *Ticket) error {
	for _, p := range q.plugins {
		if err := p.Validate(&t.Task); err != nil {
			return err
		}
	}
	return nil
}

// Allow says how many more of a task's subtasks the limits let start, and why no more.
func (q *Queue) Allow(t *Ticket, running Running) (most int, why string) {
	for _, p := range q.plugins {
		if l, ok := p.Plugin.(limits); ok {
			return l.Allow(&t.Task, running)
		}
	}
	return fleet.MaxSubtasks, ""
}

// Plugins returns them in the order in which they are asked.
func (q *Queue) Plugins() []Plugin { return q.plugins }

// Contended reports whether tasks of several associations wait.
func (q *Queue) Contended() bool { return len(q.standings) > 1 }

func inLane(a, b *Entry) int {
	return cmp.Or(cmp.Compare(a.Work.GetPriority(), b.Work.GetPriority()), cmp.Compare(b.term, a.term),
		cmp.Compare(a.Number, b.Number))
}

// Put moves a task to a stage, and returns the one that it is then in: Sched becomes Depend while a plugin has a
// dependency for it, and Priority while one has no answer.
func (q *Queue) Put(t Ticket, group string, stage Stage) Stage {
	if old := q.entries[t.ID]; old != nil {
		q.leave(old)
		// It leaves as what it was, which may have been another association's.
		if old.Association != t.Association {
			q.enter(old, old.Stage, Inactive)
		}
	}
	e, from := &Entry{Ticket: t, Group: group, Stage: stage}, cmp.Or(q.entries[t.ID], &Entry{}).Stage
	if delete(q.entries, t.ID); stage != Inactive {
		q.entries[t.ID] = e
	}
	if stage == Sched {
		q.weigh(e)
	}
	if e.Stage == Sched {
		q.join(e)
	}
	q.enter(e, from, e.Stage)
	return e.Stage
}

func (q *Queue) enter(e *Entry, from, to Stage) {
	if e.Stage = to; from == to {
		return
	}
	for _, p := range q.plugins {
		p.Enter(&e.Task, from, to)
	}
}

func (q *Queue) weigh(e *Entry) {
	var dependencies []string
	for _, p := range q.plugins {
		// Only a site's plugins can fail in this, and their failures are dealt with before they reach the queue.
		if listed, _ := p.Dependencies(&e.Task); !e.Reverting {
			for _, d := range listed {
				e.HeldBy = cmp.Or(e.HeldBy, p.Name)
				dependencies = append(dependencies, fmt.Sprintf("%s (%s plugin): %s", d.Name, p.Name, d.Why))
			}
		}
	}
	if len(dependencies) > 0 {
		e.Stage, e.Waits = Depend, strings.Join(dependencies, "; and for ")
		return
	}
	for _, p := range q.plugins {
		hours, err := p.Precedence(&e.Task)
		if e.terms, e.term = append(e.terms, hours), e.term+hours; err != nil {
			e.Stage, e.HeldBy, e.Asked = Priority, p.Name, errors.Is(err, Asked)
			e.Waits = fmt.Sprintf("the %s plugin, as %v", p.Name, err)
			return
		}
	}
}

func (q *Queue) join(e *Entry) {
	key := e.laneKey()
	if q.lanes[key] == nil {
		if q.standings[e.Association] == nil {
			q.standings[e.Association] = &standing{hours: q.standing(e.Association)}
		}
		q.lanes[key] = &lane{standing: q.standings[e.Association]}
		q.standings[e.Association].lanes++
	}
	e.lane = q.lanes[key]
	at, _ := slices.BinarySearchFunc(e.lane.entries, e, inLane)
	e.lane.entries, q.waiting = slices.Insert(e.lane.entries, at, e), q.waiting+1
}

func (q *Queue) leave(e *Entry) {
	l := e.lane
	if l == nil {
		return
	}
	at, _ := slices.BinarySearchFunc(l.entries, e, inLane)
	if l.entries, q.waiting = slices.Delete(l.entries, at, at+1), q.waiting-1; len(l.entries) > 0 {
		return
	}
	delete(q.lanes, e.laneKey())
	if l.standing.lanes--; l.standing.lanes == 0 {
		delete(q.standings, e.Association)
	}
}

func (q *Queue) standing(a Association) (hours float64) {
	for _, p := range q.plugins {
		hours += p.Standing(a)
	}
	return hours
}

// Tick gives the plugins the time, and does what they ask.
func (q *Queue) Tick(now time.Time) {
	for _, p := range q.plugins {
		q.Recompute(p.Tick(now))
	}
}

// Recompute works out associations' terms at once. Tasks are left for Next to hand out.
func (q *Queue) Recompute(r plugin.Recompute) {
	if r.Standings {
		for a, s := range q.standings {
			s.hours = q.standing(a)
		}
	}
	if r.All {
		r.Tasks = q.byAge()
	}
	for _, id := range r.Tasks {
		q.due.Add(id)
	}
}

func (q *Queue) byAge() (ids []string) {
	for _, e := range slices.SortedFunc(q.All(), func(a, b *Entry) int { return cmp.Compare(a.Number, b.Number) }) {
		ids = append(ids, e.ID)
	}
	return ids
}

// Spoil makes the order useless until every task has been Put again.
func (q *Queue) Spoil() {
	// Some that are stale already may not be entries yet.
	unplayed := slices.DeleteFunc(q.stale, func(id string) bool { return q.entries[id] != nil })
	q.stale = append(q.byAge(), unplayed...)
	q.Recompute(plugin.Recompute{Standings: true})
}

// Ordered reports whether the order is of use.
func (q *Queue) Ordered() bool { return len(q.stale) == 0 }

// Settled reports whether no task is to be Put again.
func (q *Queue) Settled() bool { return len(q.stale)+q.due.Len() == 0 }

// Next takes the first of the tasks that are to be Put again.
func (q *Queue) Next() (id string) {
	if len(q.stale) == 0 {
		return q.due.Next()
	}
	id, q.stale = q.stale[0], q.stale[1:]
	return id
}

// Replace returns a queue with other plugins, to which all of this one's tasks are to be Put.
func (q *Queue) Replace(plugins ...Plugin) *Queue {
	q.Spoil()
	next := New(plugins...)
	next.stale = q.stale
	return next
}

// Factors gives each plugin's part of a precedence, as it stands now.
func (q *Queue) Factors(e *Entry, now time.Time) (factors []*pb.Factor) {
	for i, hours := range e.terms {
		p := q.plugins[i]
		if a, ok := p.Plugin.(age); ok {
			hours += a.drift(now)
		}
		if _, weightless := p.Plugin.(limits); !weightless {
			factors = append(factors, &pb.Factor{Plugin: p.Name, Hours: hours + p.Standing(e.Association)})
		}
	}
	return factors
}
