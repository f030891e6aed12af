package control

import (
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A pass tries this many tasks that a reservation keeps out, and looks for victims for this many.
const maxBackfillTries, maxPreemptors = 1000, 16

// pass is one walk through the queue.
type pass struct {
	*State
	running queue.Running
	// hopeless holds the groups that fit no member, and roomless the needs for which none has room.
	hopeless fleet.Set
	roomless map[bareNeeds]bool
	holds    map[string]*hold

	reserved, pruned bool

	tries, preemptors int
}

type bareNeeds struct {
	fleet.Bookings
	gpuBytes uint64
	model    string
}

// stir says that room may have come free.
func (s *State) stir() { s.stirred = true }

// dispatch starts subtasks in the queue's order. The first task that has to wait gets a reservation, and later ones fill in around it.
func (s *State) dispatch() {
	p := &pass{State: s, running: s.running(), hopeless: fleet.Set{}, roomless: map[bareNeeds]bool{}, holds: map[string]*hold{}}
	for turn := range s.queue.Walk() {
		if !s.room() {
			s.stir()
			return
		}
		if p.offer(turn); p.reserved && !s.doc.Settings().Backfill || p.tries >= maxBackfillTries {
			break
		}
		// From here on, a task for which no member has room can neither start nor make any.
		if p.reserved && !p.pruned && !p.mayPreempt(turn.Work) {
			p.pruned = true
			turn.SkipAll(func(e *queue.Entry) bool { return p.isRoomless(e.Needs) })
		}
	}
	if !p.reserved {
		s.reservation = reservation{}
	}
}

func (p *pass) offer(turn *queue.Turn) {
	t := p.doc.Tasks.Get(turn.ID)
	if !wantsRoom(t) || p.overLimit(t) || atLimit(t, 0) {
		return
	}
	most, _ := p.queue.Allow(&turn.Ticket, p.running)
	if most < ranksOf(t) || p.heldBack(t) {
		turn.SkipLike()
		return
	}
	// What a task has placed already, or has found out, bears on where the rest may go.
	typical := p.doc.Placed(turn.ID) == 0 && len(t.GetUnfit()) == 0 && !t.GetWork().GetLockstep() && !p.holdsOut(t)
	fitted, keptOut := false, false
	if !p.isRoomless(turn.Needs) && (!typical || !p.hopeless.Has(turn.Group)) {
		fitted, keptOut = p.start(t, turn, most)
	}
	if fitted {
		return
	}
	p.makeRoom(p.doc.Tasks.Get(turn.ID))
	switch {
	case keptOut:
		// A shorter one of the same needs may yet be let in.
		p.tries++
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
	spec, filling := p.doc.Specs.Get(t.GetWork().GetSpec()), false
	admit := func(member string) bool {
		h := p.holds[member]
		ok := h == nil || p.harmless(h, spec) || filling && h.takesFiller(spec)
		keptOut = keptOut || !ok
		return ok
	}
	started, fitted := p.startSubtasks(t, most, admit)
	p.markFillers(turn.ID, started, filling)
	if !fitted && keptOut && fleet.MobilityOf(spec).Resumable && most-len(started) >= ranksOf(t) {
		var fillers []uint32
		filling = true
		fillers, fitted = p.startSubtasks(p.doc.Tasks.Get(turn.ID), most-len(started), admit)
		p.markFillers(turn.ID, fillers, filling)
		started = append(started, fillers...)
	}
	if len(started) > 0 {
		p.running = p.State.running()
	}
	return fitted, keptOut
}
