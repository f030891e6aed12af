package commit

import (
	"cmp"
	"maps"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Agenda is the work that needs a look for a reason that the document does not show.
type Agenda struct {
	// Due programs and tasks are looked at next. Unsettled ones wait for time or for room, so every sweep looks at them.
	Due, Unsettled fleet.Set
	// RoomFreed is set when room may have come free since the queue was last gone through.
	RoomFreed bool
	revisits  fleet.Set
}

// Revisit has the next sweep look at a placement again.
func (a *Agenda) Revisit(p *pb.Placement) { a.revisits.Add(fleet.PlacementID(p)) }

// Take returns what is due or has changed, and with waiting all that waits for time or for room too.
func (a *Agenda) Take(doc *fleet.Document, waiting bool) (programs []*pb.Program, tasks []string) {
	if waiting {
		maps.Copy(a.Due, a.Unsettled)
		for id := range a.revisits {
			if p := doc.Placements.Get(id); p != nil {
				doc.Touch(p)
			}
		}
		clear(a.revisits)
	}
	for _, id := range doc.TouchedPrograms() {
		a.Due.Add(id)
	}
	for _, id := range a.Due.Take() {
		delete(a.Unsettled, id)
		if program := doc.Programs.Get(id); program != nil {
			programs = append(programs, program)
		} else if doc.Tasks.Get(id) != nil {
			tasks = append(tasks, id)
		}
	}
	slices.SortStableFunc(programs, func(a, b *pb.Program) int { return cmp.Compare(a.GetPriority(), b.GetPriority()) })
	return programs, tasks
}
