package dispatch

import (
	"math"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/move"
	"github.com/sublet/sublet/internal/core/placement"
	"github.com/sublet/sublet/internal/core/quota"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/core/work"
	"github.com/sublet/sublet/internal/histogram"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Dispatcher goes through the queue.
type Dispatcher struct {
	*commit.Commit
	view       sched.View
	planner    *sched.Planner
	placements *placement.Lifecycle
	moves      *move.Moves
	bounds     *quota.Bounds
	work       *work.Work
	queue      *Queue

	// Waits are from submission to first start.
	Waits *pb.Histogram
	// worstPriority is among the tasks that run, as it was at most a second ago.
	worstPriority uint32
}

// NewDispatcher has reserved nothing.
func NewDispatcher(c *commit.Commit, view sched.View, planner *sched.Planner, placements *placement.Lifecycle,
	moves *move.Moves, bounds *quota.Bounds, work *work.Work, queue *Queue,
) *Dispatcher {
	return &Dispatcher{
		Commit: c, view: view, planner: planner, placements: placements, moves: moves, bounds: bounds, work: work,
		queue: queue, Waits: histogram.Long(),
	}
}

// A pass tries this many tasks that a reservation keeps out, and looks for victims for this many.
const maxBackfillTries, maxPreemptors = 1000, 16

// pass is one walk through the queue.
type pass struct {
	*Dispatcher
	running queue.Running
	// hopeless holds the groups that fit no member, and roomless the needs for which none has room.
	hopeless fleet.Set
	roomless map[bareNeeds]bool
	holds    map[string]*hold

	reserved, pruned bool

	tries, preemptors int
	// deal is how many more subtasks may start before users are ranked again.
	deal int
	// singled counts, for each group of like tasks, those that a booked reclaim has kept out.
	singled map[string]int
}

// maxSingled keeps a long line of tasks that a booked reclaim keeps out from using up the tries of all behind it.
const maxSingled = 32

type bareNeeds struct {
	fleet.Bookings
	gpuBytes uint64
	model    string
}

// Dispatch starts subtasks in the queue's order. The first task that has to wait gets a reservation,
// and later ones fill in around it.
//
// Room that comes free all at once is dealt out among the users who wait, and not all given to whoever is a little
// behind. Each deal is twice the last, which keeps the passes few.
func (s *Dispatcher) Dispatch() {
	for deal := 1; ; deal *= 2 {
		if !s.queue.Shares.rank() {
			deal = math.MaxInt
		}
		if s.walk(deal) {
			return
		}
	}
}

// walk reports whether it came to its end before it had started so many subtasks.
func (s *Dispatcher) walk(deal int) bool {
	p := &pass{
		Dispatcher: s, running: s.queue.Running(), hopeless: fleet.Set{}, roomless: map[bareNeeds]bool{},
		holds: map[string]*hold{}, singled: map[string]int{}, deal: deal,
	}
	for turn := range s.queue.Walk() {
		if !s.HasRoom() {
			s.Agenda.RoomFreed = true
			return true
		}
		if p.offer(turn); p.deal <= 0 {
			return false
		}
		if p.reserved && !s.Doc.Settings().Backfill || p.tries >= maxBackfillTries {
			break
		}
		// From here on, a task for which no member has room can neither start nor make any.
		if p.reserved && !p.pruned && !p.mayPreempt(turn.Work) {
			p.pruned = true
			turn.SkipAll(func(e *queue.Entry) bool { return p.isRoomless(e.Needs) })
		}
	}
	if !p.reserved {
		*s.view.Reservation = sched.Reservation{}
	}
	return true
}

func (p *pass) offer(turn *queue.Turn) {
	t := p.Doc.Tasks.Get(turn.ID)
	if !fleet.WantsRoom(t) || p.queue.overLimit(t) || AtLimit(t, 0) {
		return
	}
	most, _ := p.queue.Allow(&turn.Ticket, p.running)
	if most < fleet.RanksOf(t) || p.bounds.HeldBack(t) {
		turn.SkipLike()
		return
	}
	// What a task has placed already, or has found out, bears on where the rest may go.
	typical := p.Doc.Placed(turn.ID) == 0 && len(t.GetUnfit()) == 0 && !t.GetWork().GetLockstep() && !p.HoldsOut(t)
	fitted, keptOut := false, false
	if !p.isRoomless(turn.Needs) && (!typical || !p.hopeless.Has(turn.Group)) {
		fitted, keptOut = p.start(t, turn, min(most, max(p.deal, fleet.RanksOf(t))))
	}
	if fitted {
		return
	}
	p.makeRoom(p.Doc.Tasks.Get(turn.ID))
	switch {
	case keptOut:
		// A shorter one of the same needs may yet be let in.
		p.tries++
	case typical && p.singled[turn.Group] < maxSingled && !p.isRoomless(turn.Needs) && p.view.SinglesOut(t):
		p.singled[turn.Group]++
	case typical:
		p.hopeless.Add(turn.Group)
		turn.SkipLike()
	case p.isRoomless(turn.Needs) && p.reserved:
		turn.SkipLike()
	}
}

func (p *pass) isRoomless(needs *pb.Needs) bool {
	key := bareNeeds{fleet.Book(needs), needs.GetGpuMemoryBytes(), needs.GetGpuModel()}
	roomless, known := p.roomless[key]
	if !known {
		roomless = p.planner.Roomless(needs)
		p.roomless[key] = roomless
	}
	return roomless
}

// start first uses room that delays nobody, and only then fills in where it may have to be stopped.
func (p *pass) start(t *pb.Task, turn *queue.Turn, most int) (fitted, keptOut bool) {
	spec, filling := p.Doc.Specs.Get(t.GetWork().GetSpec()), false
	admit := func(member string) bool {
		h := p.holds[member]
		ok := h == nil || p.harmless(h, spec) || filling && h.takesFiller(spec)
		keptOut = keptOut || !ok
		return ok
	}
	started, fitted := p.startSubtasks(t, most, admit)
	p.markFillers(turn.ID, started, filling)
	if !fitted && keptOut && fleet.MobilityOf(spec).Resumable && most-len(started) >= fleet.RanksOf(t) {
		var fillers []uint32
		filling = true
		fillers, fitted = p.startSubtasks(p.Doc.Tasks.Get(turn.ID), most-len(started), admit)
		p.markFillers(turn.ID, fillers, filling)
		started = append(started, fillers...)
	}
	if p.deal -= len(started); len(started) > 0 {
		p.running = p.queue.Running()
	}
	return fitted, keptOut
}
