package liveness

import (
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// LeaseRunsOut is the silence after which an exclusive guest on a member is surely dead. It is zero for any other.
func (s *Tracker) LeaseRunsOut(member string, p *pb.Placement) time.Duration {
	spec := s.Doc.Spec(p)
	if !spec.GetExclusive() && p.GetEarlierGrace() == nil {
		return 0
	}
	lease := s.Doc.Members.Get(member).GetLease().AsDuration() + max(spec.GetStop().GetGrace().AsDuration(),
		p.GetEarlierGrace().AsDuration())
	// Two machines' clocks may run at slightly different speeds.
	return lease + lease/100 + LeaseSlack
}

// Patience is how long a member must be silent before these placements may run elsewhere.
func (s *Tracker) Patience(member string, placements []*pb.Placement) time.Duration {
	settings := s.Doc.Settings()
	wait := settings.Replace
	for _, p := range placements {
		if s.Doc.Mobility(p).KeepsFiles || s.blackout {
			wait = max(wait, settings.LostAfter)
		}
		wait = max(wait, s.LeaseRunsOut(member, p))
	}
	return wait
}

// manySilent reports whether most members have just fallen silent,
// which is likelier to be the network than the machines.
func (s *Tracker) manySilent() bool {
	settings := s.Doc.Settings()
	var recent, silent int
	for _, name := range s.Doc.Members.IDs() {
		// One that was down before the last grace began is no news.
		if !s.Doc.Up(name) && s.contact(name).heardAt <= s.gracedAt {
			continue
		}
		// Those cut off together were last heard up to a beat apart, so this counts them before they are down.
		if silence := s.Silence(name); silence < settings.LostAfter {
			if recent++; silence >= max(settings.Replace-fleet.BeatEvery*3/2, fleet.BeatEvery*5/4) || !s.Doc.Up(name) {
				silent++
			}
		}
	}
	return silent >= 2 && silent*2 > recent
}

// Silence says little about one member while others show that the way to the leader is slow.
const (
	// The way counts as congested while one member in a hundred, and at least leastLate, have lately missed a beat or are
	// yet to return.
	leastLate, oneLateIn = 10, 100
	// congestedPatience multiplies `replace` then. It is finite, so that a slow network cannot hide a dead member.
	congestedPatience = 4
)

// Listened is how long this leader has been able to hear its members.
func (s *Tracker) Listened() time.Duration { return s.Now.Elapsed - s.unheard }

// Regrace forgives the silence that the leader did not witness, and `replace` more for finding the way back. The rest
// stands, or a leader that is always slow would never notice a death. A beat that arrived while it was busy shows that
// it could hear at that time.
func (s *Tracker) Regrace(lastStep time.Duration, beats []time.Duration) (forgiven Forgive) {
	heard := func(at time.Duration) {
		s.unheard, lastStep = s.unheard+max(at-lastStep-fleet.BeatEvery, 0), max(lastStep, at)
	}
	for _, at := range beats {
		heard(min(at, s.Now.Elapsed))
	}
	heard(s.Now.Elapsed)
	grace := s.Doc.Settings().Replace
	forgiven = func(since, listened time.Duration) time.Duration {
		return max(since, s.Now.Elapsed-max(s.Listened()-listened-grace, 0))
	}
	s.gracedAt = s.Now.Elapsed
	for member, c := range s.contacts {
		c.heardAt, c.awaited = forgiven(c.heardAt, c.listened), s.Doc.Up(member)
	}
	return forgiven
}

// noteReturn is called with each beat. A member whose beat is on time was never away, however slow the leader is.
func (s *Tracker) noteReturn(c *contact, arrived time.Duration) {
	silent := max(arrived-c.heardAt, s.Listened()-(s.Now.Elapsed-arrived)-c.listened)
	if silent >= 2*fleet.BeatEvery {
		c.lateAt = new(s.Now.Elapsed)
	}
	if c.awaited && silent > fleet.BeatEvery*5/4 {
		s.returnedAt = new(s.Now.Elapsed)
	}
	c.awaited, c.listened = false, s.Listened()
}

// returning reports that members are still finding their way back after an outage. Thousands take a while to connect,
// and slow down those that have. Those of a small fleet are all back within a beat, so there it delays nothing.
func (s *Tracker) returning(downAfter time.Duration) bool {
	return s.returnedAt != nil && s.Now.Elapsed-*s.returnedAt < downAfter-fleet.BeatEvery
}

// downAfter is the silence that marks a member down.
func (s *Tracker) downAfter() time.Duration {
	replace, late := s.Doc.Settings().Replace, 0
	for member, c := range s.contacts {
		if c.awaited && s.Doc.Up(member) || c.lateAt != nil && s.Now.Elapsed-*c.lateAt < congestedPatience*replace {
			late++
		}
	}
	if late >= max(leastLate, len(s.contacts)/oneLateIn) {
		return congestedPatience * replace
	}
	return replace
}

// Forgive gives the time from which a silence now counts. listened is what Listened gave when it began.
type Forgive func(since, listened time.Duration) time.Duration
