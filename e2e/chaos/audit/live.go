package audit

import (
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/e2e/chaos/journal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// longestStill outlasts any run of faults that keeps work from being placed again.
const longestStill = 3 * time.Minute

// Live checks exclusive work that moves as a process, whose notes do not say where it is. Each record must follow the
// one before. Two copies at once would break that at every record, and only a setback that the fleet has told of may
// break it once. Nor may a live move start the command again, or leave it frozen.
func Live(notes []journal.Note, events []*pb.Event) (v Verdict) {
	byName := map[string][]journal.Note{}
	for _, n := range notes {
		byName[n.Name] = append(byName[n.Name], n)
	}
	for name, notes := range byName {
		setbacks := 0
		for _, e := range events {
			switch move := e.GetMove(); {
			case e.GetName() != name:
			case e.GetKind() == "placement.replaced" || e.GetKind() == "placement.requeued":
				// A member that was asleep may run it for a moment when it wakes.
				setbacks += 3
			case e.GetKind() == "placement.unsaved",
				e.GetKind() == "move.reverted" && move.GetStep() >= pb.MoveStep_MOVE_STEP_SWITCH:
				setbacks++
			case e.GetKind() == "move.done" && move.GetHow() == pb.How_HOW_PROCESS:
				v.Moves++
				v.checkNoStart(notes, move)
			}
		}
		for i, n := range notes[1:] {
			if still := n.At.Sub(notes[i].At); still > longestStill {
				v.Violations = append(v.Violations, fmt.Sprintf("%s stood still for %s, after %s", name, still, notes[i]))
			}
		}
		if breaks := v.follow(notes); len(breaks) > setbacks {
			v.Violations = append(v.Violations, fmt.Sprintf("%s went back or ran twice %d times, and events account for %d: %v",
				name, len(breaks), setbacks, breaks))
		}
	}
	return v
}

func (v *Verdict) checkNoStart(notes []journal.Note, move *pb.Move) {
	switched := move.GetSteps()[len(move.GetSteps())-1].GetAt().AsTime()
	// A restore that a power cut ends has no gap, and its guest may be started anew before the move is judged.
	if i := slices.IndexFunc(notes, func(n journal.Note) bool {
		return n.What == journal.Began && n.At.After(switched) && n.At.Before(move.GetEndedAt().AsTime())
	}); i > 0 && notes[i-1].At.Before(switched) && move.GetGapMs() > 0 {
		v.Violations = append(v.Violations, fmt.Sprintf("%s was live, and started the command: %s", move.GetId(), notes[i]))
	}
}

// follow returns the notes that do not carry on from the one before.
func (v *Verdict) follow(notes []journal.Note) (breaks []journal.Note) {
	saved, unsure := journal.Empty, journal.Empty
	for _, n := range notes {
		var follows bool
		switch n.What {
		case journal.Began:
			v.Starts++
			follows, saved = n.Head == saved || n.Head == unsure, n.Head
		case journal.Saving:
			follows, saved.Count = n.Count == saved.Count+1, n.Count-1
		case journal.Saved:
			v.Saved++
			follows, saved = n.Head == unsure, n.Head
		default:
			v.Violations = append(v.Violations, fmt.Sprintf("a guest noted what it never should: %s", n))
			continue
		}
		if unsure = n.Head; !follows {
			breaks = append(breaks, n)
		}
	}
	return breaks
}
