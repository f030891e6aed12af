package queue

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Entry is an active task.
type Entry struct {
	Ticket
	// Group is equal for tasks that fit the same members.
	Group string
	Stage Stage
	// Waits says, in the stage Priority, which plugin has no answer and why.
	Waits string
	terms []float64
	term  float64
	lane  *lane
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
	stale     []string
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
		if err := p.Validate(t); err != nil {
			return err
		}
	}
	return nil
}

// Allow is the least that any plugin allows.
func (q *Queue) Allow(t *Ticket, running Running) (most int, why string) {
	most = fleet.MaxSubtasks
	for _, p := range q.plugins {
		if n, reason := p.Allow(t, running); n < most {
			most, why = n, reason
		}
	}
	return most, why
}

func inLane(a, b *Entry) int {
	return cmp.Or(cmp.Compare(a.Work.GetPriority(), b.Work.GetPriority()), cmp.Compare(b.term, a.term),
		cmp.Compare(a.Number, b.Number))
}

// Put moves a task to a stage, and returns the one that it is then in: Sched becomes Priority while a plugin has
// no answer.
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
		p.Enter(&e.Ticket, from, to)
	}
}

func (q *Queue) weigh(e *Entry) {
	for _, p := range q.plugins {
		hours, unavailable := p.Precedence(&e.Ticket)
		if e.terms, e.term = append(e.terms, hours), e.term+hours; unavailable != "" {
			e.Stage, e.Waits = Priority, "the "+p.Name()+" plugin, as "+unavailable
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

// Receive gives outside data to the plugins, and does what they ask.
func (q *Queue) Receive(data proto.Message) {
	for _, p := range q.plugins {
		q.Recompute(p.Receive(data))
	}
}

// Recompute works out accounts' terms at once. Tasks are left for Stale to hand out.
func (q *Queue) Recompute(r Recompute) {
	if r.AllAccounts {
		r.Accounts = slices.Collect(maps.Keys(q.standings))
	}
	for _, a := range r.Accounts {
		if s := q.standings[a]; s != nil {
			s.hours = q.standing(a)
		}
	}
	if r.Tasks {
		// Some that are stale already may not be entries yet.
		unplayed := slices.DeleteFunc(q.stale, func(id string) bool { return q.entries[id] != nil })
		q.stale = nil
		for _, e := range slices.SortedFunc(q.All(), func(a, b *Entry) int { return cmp.Compare(a.Number, b.Number) }) {
			q.stale = append(q.stale, e.ID)
		}
		q.stale = append(q.stale, unplayed...)
	}
}

// Stale takes the oldest of the tasks that are to be Put again, or returns "".
func (q *Queue) Stale() (id string) {
	if len(q.stale) > 0 {
		id, q.stale = q.stale[0], q.stale[1:]
	}
	return id
}

// Replace returns a queue with other plugins, to which all of this one's tasks are to be Put.
func (q *Queue) Replace(plugins ...Plugin) *Queue {
	q.Recompute(Recompute{Tasks: true})
	next := New(plugins...)
	next.stale = q.stale
	return next
}

// Factors gives each plugin's part of a precedence, as it stands now.
func (q *Queue) Factors(e *Entry, now time.Time) (factors []*pb.Factor) {
	for i, hours := range e.terms {
		p := q.plugins[i]
		if a, ok := p.(age); ok {
			hours += a.drift(now)
		}
		if _, weightless := p.(limits); !weightless {
			factors = append(factors, &pb.Factor{Plugin: p.Name(), Hours: hours + p.Standing(e.Association)})
		}
	}
	return factors
}
