package dashboard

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
	pastLasts = 24 * time.Hour
	// Past these, the oldest go.
	maxStretches, maxMoves, maxLatest = 20_000, 1000, 50
)

// The kinds of stretch, which are also classes in the style sheet.
const (
	ran       = "ran"
	wasParked = "parked"
	wasBusy   = "busy"
	wasTaken  = "taken"
	wasDown   = "down"
)

// subject is a placement or, with only a member and a spell, that member's state.
type subject struct {
	keyspace, name string
	index          uint32
	// member is left out for a placement that has events of its own, since that is only ever in one place.
	member, spell string
}

// stretch is a time for which a placement was on a member, or a member was in some state. It has no end while that lasts.
type stretch struct {
	subject
	id         int
	on, kind   string
	why        string
	start, end time.Time
}

// past is what one user's events say has happened.
type past struct {
	// reading guards after, which is the last event read.
	reading sync.Mutex
	after   uint64
	started bool

	mu sync.Mutex
	// begins is the time of the first event read.
	begins time.Time
	open   map[subject]*stretch
	closed []*stretch
	count  int
	// told is when an event last told of a member's spell or of some work on a member, and inferred when work was last seen there without one.
	told, inferred map[subject]time.Time
	// stepped is when each task that has not ended last began a step.
	stepped map[subject]time.Time
	moves   []*pb.Move
	events  []*pb.Event
}

func newPast() *past {
	return &past{open: map[subject]*stretch{}, told: map[subject]time.Time{}, inferred: map[subject]time.Time{}, stepped: map[subject]time.Time{}}
}

func (p *past) begin(s subject, on, kind, why string, at time.Time) {
	if now := p.open[s]; now != nil && now.on == on && now.kind == kind {
		return
	}
	p.finish(s, at)
	p.count++
	p.open[s] = &stretch{subject: s, id: p.count, on: on, kind: kind, why: why, start: at}
}

func (p *past) finish(s subject, at time.Time) {
	if now := p.open[s]; now != nil {
		now.end, p.closed = at, append(p.closed, now)
		delete(p.open, s)
	}
}

func (p *past) finishAll(at time.Time, which func(*stretch) bool) {
	for s, now := range p.open {
		if which(now) {
			p.finish(s, at)
		}
	}
}

func (p *past) place(s subject, member, kind string, at time.Time) {
	here := subject{keyspace: s.keyspace, name: s.name, member: member}
	p.told[here] = at
	p.finish(here, at)
	p.begin(s, member, kind, "", at)
}

func (p *past) leave(s subject, member string, at time.Time) {
	if now := p.open[s]; now != nil && now.on == member {
		p.finish(s, at)
	}
}

func (p *past) take(e *pb.Event) {
	at := e.GetAt().AsTime()
	if p.begins.IsZero() {
		p.begins = at
	}
	work := subject{keyspace: e.GetKeyspace(), name: e.GetName()}
	placement := subject{keyspace: e.GetKeyspace(), name: e.GetName(), index: e.GetIndex()}
	switch family, _, _ := strings.Cut(e.GetKind(), "."); e.GetKind() {
	case "placement.placed", "placement.running", "placement.resumed", "placement.replaced", "placement.unparked", "placement.interrupted":
		p.place(placement, e.GetMember(), ran, at)
	case "placement.parked":
		p.place(placement, e.GetMember(), wasParked, at)
	case "placement.stopped", "placement.removed", "placement.requeued", "subtask.succeed", "subtask.failed", "subtask.canceled":
		p.leave(placement, e.GetMember(), at)
	case "task.running":
		p.stepped[work] = at
	case "task.succeed", "task.failed", "task.reverted", "task.paused", "task.deleted", "program.deleted":
		delete(p.stepped, work)
		p.finishAll(at, func(s *stretch) bool { return s.keyspace == work.keyspace && s.name == work.name })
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
	"move.stopping": true, "move.switching": true, "placement.placed": true, "placement.removed": true, "subtask.succeed": true, "subtask.canceled": true,
	"task.submitted": true, "task.cancelling": true, "task.reverting": true, "task.pausing": true, "task.resuming": true, "task.modifying": true,
}

var (
	spellStarts = map[string]string{"member.busy": wasBusy, "member.withheld": wasTaken, "member.down": wasDown}
	spellEnds   = map[string]string{"member.free": wasBusy, "member.lent": wasTaken, "member.up": wasDown}
)

func (p *past) takeMember(e *pb.Event, at time.Time) {
	member, starts, ends := e.GetMember(), spellStarts[e.GetKind()], spellEnds[e.GetKind()]
	s := subject{member: member, spell: starts + ends}
	switch {
	case starts != "":
		p.begin(s, member, starts, e.GetText(), at)
	case ends != "":
		if p.told[s].IsZero() {
			p.begin(s, member, ends, "", p.begins)
		}
		p.finish(s, at)
	case e.GetKind() == "member.removed":
		p.finishAll(at, func(s *stretch) bool { return s.on == member })
	}
	p.told[s] = at
}

func (p *past) takeMove(e *pb.Event, at time.Time) {
	move := e.GetMove()
	i, known := slices.BinarySearchFunc(p.moves, move, fleet.CompareMoves)
	if known {
		p.moves[i] = move
	} else {
		p.moves = slices.Insert(p.moves, i, move)
	}
	for _, leg := range move.GetLegs() {
		var s subject
		s.keyspace, s.name, s.index = fleet.SplitReplicaID(leg.GetPlacement())
		switch switched := move.GetStep() >= pb.MoveStep_MOVE_STEP_SWITCH; {
		case e.GetKind() == "move.switching":
			p.place(s, move.GetTo(), ran, at)
		case e.GetKind() != "move.reverted" || !switched:
		case move.GetCause() == pb.MoveCause_MOVE_CAUSE_RESUME:
			p.finish(s, at)
		default:
			p.place(s, move.GetFrom(), ran, at)
		}
	}
}

func (p *past) trim(now time.Time) {
	p.closed = slices.DeleteFunc(p.closed[max(len(p.closed)-maxStretches, 0):], func(s *stretch) bool { return now.Sub(s.end) > pastLasts })
	p.moves = p.moves[max(len(p.moves)-maxMoves, 0):]
}

// latest returns events, newest first.
func (p *past) latest(n int) []*pb.Event {
	p.mu.Lock()
	defer p.mu.Unlock()
	events := slices.Clone(p.events[max(len(p.events)-n, 0):])
	slices.Reverse(events)
	return events
}

// since returns copies of the stretches that reach past a time, by member and in order of their start, and all moves.
func (p *past) since(from time.Time) (map[string][]stretch, []*pb.Move) {
	p.mu.Lock()
	defer p.mu.Unlock()
	byMember := map[string][]stretch{}
	for _, s := range slices.Concat(p.closed, slices.Collect(maps.Values(p.open))) {
		if s.end.IsZero() || s.end.After(from) {
			byMember[s.on] = append(byMember[s.on], *s)
		}
	}
	for _, stretches := range byMember {
		slices.SortFunc(stretches, func(a, b stretch) int { return cmp.Or(a.start.Compare(b.start), cmp.Compare(a.id, b.id)) })
	}
	return byMember, slices.Clone(p.moves)
}
