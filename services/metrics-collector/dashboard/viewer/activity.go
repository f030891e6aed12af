package viewer

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// ActivityLasts is how far back the timeline goes.
	ActivityLasts = 24 * time.Hour
	// Past these, the oldest go.
	maxIntervals, maxMoves, maxLatest = 20_000, 1000, 50
)

// The kinds of interval, which are also classes in the style sheet.
const (
	Ran       = "ran"
	WasParked = "parked"
	WasBusy   = "busy"
	WasTaken  = "taken"
	WasDown   = "down"
)

// Subject is a placement or, with only a member and a state, that member's state.
type Subject struct {
	Keyspace, Name string
	Index          uint32
	// member is left out for a placement that has events of its own, since that is only ever in one place.
	member, state string
}

// Interval is a time for which a placement was on a member, or a member was in some state.
// It has no end while that lasts.
type Interval struct {
	Subject
	ID         int
	On, Kind   string
	Why        string
	Start, End time.Time
}

// Activity is what one user's events say has happened.
type Activity struct {
	// reading guards after, which is the last event read.
	reading sync.Mutex
	after   uint64
	started bool

	mu sync.Mutex
	// begins is the time of the first event read.
	begins time.Time
	open   map[Subject]*Interval
	closed []*Interval
	count  int
	// told is when an event last told of a member's state or of some work on a member,
	// and inferred when work was last seen there without one.
	told, inferred map[Subject]time.Time
	// stepped is when each task that has not ended last began a step.
	stepped map[Subject]time.Time
	moves   []*pb.Move
	events  []*pb.Event
}

func newActivity() *Activity {
	return &Activity{
		open: map[Subject]*Interval{}, told: map[Subject]time.Time{}, inferred: map[Subject]time.Time{},
		stepped: map[Subject]time.Time{},
	}
}

func (p *Activity) begin(s Subject, on, kind, why string, at time.Time) {
	if now := p.open[s]; now != nil && now.On == on && now.Kind == kind {
		return
	}
	p.finish(s, at)
	p.count++
	p.open[s] = &Interval{Subject: s, ID: p.count, On: on, Kind: kind, Why: why, Start: at}
}

func (p *Activity) finish(s Subject, at time.Time) {
	if now := p.open[s]; now != nil {
		now.End, p.closed = at, append(p.closed, now)
		delete(p.open, s)
	}
}

func (p *Activity) finishAll(at time.Time, which func(*Interval) bool) {
	for s, now := range p.open {
		if which(now) {
			p.finish(s, at)
		}
	}
}

func (p *Activity) place(s Subject, member, kind string, at time.Time) {
	here := Subject{Keyspace: s.Keyspace, Name: s.Name, member: member}
	p.told[here] = at
	p.finish(here, at)
	p.begin(s, member, kind, "", at)
}

func (p *Activity) leave(s Subject, member string, at time.Time) {
	if now := p.open[s]; now != nil && now.On == member {
		p.finish(s, at)
	}
}

func (p *Activity) take(e *pb.Event) {
	at := e.GetAt().AsTime()
	if p.begins.IsZero() {
		p.begins = at
	}
	work := Subject{Keyspace: e.GetKeyspace(), Name: e.GetName()}
	placement := Subject{Keyspace: e.GetKeyspace(), Name: e.GetName(), Index: e.GetIndex()}
	switch family, _, _ := strings.Cut(e.GetKind(), "."); e.GetKind() {
	case "placement.placed", "placement.running", "placement.resumed", "placement.replaced", "placement.unparked",
		"placement.interrupted":
		p.place(placement, e.GetMember(), Ran, at)
	case "placement.parked":
		p.place(placement, e.GetMember(), WasParked, at)
	case "placement.stopped", "placement.removed", "placement.requeued", "subtask.succeed", "subtask.failed",
		"subtask.canceled":
		p.leave(placement, e.GetMember(), at)
	case "task.running":
		p.stepped[work] = at
	case "task.succeed", "task.failed", "task.reverted", "task.paused", "task.deleted", "program.deleted":
		delete(p.stepped, work)
		p.finishAll(at, func(s *Interval) bool { return s.Keyspace == work.Keyspace && s.Name == work.Name })
	default:
		switch family {
		case "member":
			p.takeMember(e, at)
		case "move":
			p.takeMove(e, at)
		}
	}
	if !routine[e.GetKind()] {
		p.events = append(p.events[max(len(p.events)-maxLatest+1, 0):], e)
	}
}

// routine events would crowd out the news.
var routine = map[string]bool{
	"move.stopping": true, "move.switching": true, "placement.placed": true, "placement.removed": true,
	"subtask.succeed": true, "subtask.canceled": true,
	"task.submitted": true, "task.cancelling": true, "task.reverting": true, "task.pausing": true, "task.resuming": true,
	"task.modifying": true,
}

var (
	stateStarts = map[string]string{"member.busy": WasBusy, "member.withheld": WasTaken, "member.down": WasDown}
	stateEnds   = map[string]string{"member.free": WasBusy, "member.lent": WasTaken, "member.up": WasDown}
)

func (p *Activity) takeMember(e *pb.Event, at time.Time) {
	member, starts, ends := e.GetMember(), stateStarts[e.GetKind()], stateEnds[e.GetKind()]
	s := Subject{member: member, state: starts + ends}
	switch {
	case starts != "":
		p.begin(s, member, starts, e.GetText(), at)
	case ends != "":
		if p.told[s].IsZero() {
			p.begin(s, member, ends, "", p.begins)
		}
		p.finish(s, at)
	case e.GetKind() == "member.removed":
		p.finishAll(at, func(s *Interval) bool { return s.On == member })
	}
	p.told[s] = at
}

func (p *Activity) takeMove(e *pb.Event, at time.Time) {
	move := e.GetMove()
	i, known := slices.BinarySearchFunc(p.moves, move, fleet.CompareMoves)
	if known {
		p.moves[i] = move
	} else {
		p.moves = slices.Insert(p.moves, i, move)
	}
	for _, leg := range move.GetLegs() {
		var s Subject
		s.Keyspace, s.Name, s.Index = fleet.SplitReplicaID(leg.GetPlacement())
		switch switched := move.GetStep() >= pb.MoveStep_MOVE_STEP_SWITCH; {
		case e.GetKind() == "move.switching":
			p.place(s, move.GetTo(), Ran, at)
		case e.GetKind() != "move.reverted" || !switched:
		case move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME:
			p.finish(s, at)
		default:
			p.place(s, move.GetFrom(), Ran, at)
		}
	}
}

func (p *Activity) trim(now time.Time) {
	p.closed = slices.DeleteFunc(p.closed[max(len(p.closed)-maxIntervals, 0):],
		func(s *Interval) bool { return now.Sub(s.End) > ActivityLasts })
	p.moves = p.moves[max(len(p.moves)-maxMoves, 0):]
}

// Beginning is the time of the first event read.
func (p *Activity) Beginning() time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.begins
}

// Latest returns events, newest first.
func (p *Activity) Latest(n int) []*pb.Event {
	p.mu.Lock()
	defer p.mu.Unlock()
	events := slices.Clone(p.events[max(len(p.events)-n, 0):])
	slices.Reverse(events)
	return events
}

// Since returns copies of the intervals that reach past a time, by member and in order of their start, and all moves.
func (p *Activity) Since(from time.Time) (map[string][]Interval, []*pb.Move) {
	p.mu.Lock()
	defer p.mu.Unlock()
	byMember := map[string][]Interval{}
	for _, s := range slices.Concat(p.closed, slices.Collect(maps.Values(p.open))) {
		if s.End.IsZero() || s.End.After(from) {
			byMember[s.On] = append(byMember[s.On], *s)
		}
	}
	for _, intervals := range byMember {
		slices.SortFunc(intervals, func(a, b Interval) int {
			return cmp.Or(a.Start.Compare(b.Start), cmp.Compare(a.ID, b.ID))
		})
	}
	return byMember, slices.Clone(p.moves)
}
