package usage

import (
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A charge takes seconds to come back in the priority service's table. By the table alone, whoever is a little behind
// would get all the room that comes free meanwhile, and then be well ahead. So the leader adds what the table lacks.

const (
	// lookAhead counts what has been given room as running this much longer, so that a start counts at once.
	lookAhead = 2 * time.Second
	// keptRounds bounds the rounds that are kept apart. Older ones are added together.
	keptRounds = 32
)

// sentRound is the weighted usage in the charges that were published at one time.
type sentRound struct {
	at   time.Time
	used map[fairshare.Association]float64
}

func (s *Meter) weigh(into map[fairshare.Association]float64, charges map[payer]*pb.Charge) {
	w := s.Doc.Settings().Usage
	for who, c := range charges {
		into[fairshare.Association{User: who.user, Account: who.account}] +=
			c.GetCoreSeconds()*w.Core + c.GetGpuSeconds()*w.GPU + c.GetMemoryGibSeconds()*w.MemoryGiB
	}
}

func (s *Meter) noteSent(charges map[payer]*pb.Charge) {
	round := sentRound{s.Now.Wall, map[fairshare.Association]float64{}}
	s.weigh(round.used, charges)
	if s.sent = append(s.sent, round); len(s.sent) > keptRounds {
		for a, used := range s.sent[0].used {
			s.sent[1].used[a] += used
		}
		s.sent = s.sent[1:]
	}
}

// Counted forgets the charges that the service has counted.
func (s *Meter) Counted(until time.Time) {
	s.sent = slices.DeleteFunc(s.sent, func(r sentRound) bool { return !r.at.After(until) })
}

// Uncounted is the weighted usage that the service has yet to count, up to a moment ahead. It looks at every placement.
func (s *Meter) Uncounted() map[fairshare.Association]float64 {
	used, unbilled := map[fairshare.Association]float64{}, map[payer]*pb.Charge{}
	for _, round := range s.sent {
		for a, amount := range round.used {
			used[a] += amount
		}
	}
	for _, p := range s.Doc.Placements.All() {
		if s.billable(p) && !fleet.Resting(p) {
			s.billTo(unbilled, p, s.unbilled(p)+lookAhead)
		}
	}
	s.weigh(used, s.charges)
	s.weigh(used, unbilled)
	return used
}
