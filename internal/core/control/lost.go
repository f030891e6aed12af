package control

import (
	"fmt"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// leaseRunsOut is the silence after which an exclusive guest on a member is surely dead. It is zero for any other.
func (s *State) leaseRunsOut(member string, p *pb.Placement) time.Duration {
	spec := s.doc.Spec(p)
	if !spec.GetExclusive() && p.GetEarlierGrace() == nil {
		return 0
	}
	lease := s.doc.Members.Get(member).GetLease().AsDuration() + max(spec.GetStop().GetGrace().AsDuration(), p.GetEarlierGrace().AsDuration())
	// Two machines' clocks may run at slightly different speeds.
	return lease + lease/100 + LeaseSlack
}

// patience is how long a member must be silent before these placements may run elsewhere.
func (s *State) patience(member string, placements []*pb.Placement) time.Duration {
	settings := s.doc.Settings()
	wait := settings.Replace
	for _, p := range placements {
		if s.doc.Mobility(p).KeepsFiles || s.blackout {
			wait = max(wait, settings.LostAfter)
		}
		wait = max(wait, s.leaseRunsOut(member, p))
	}
	return wait
}

// manySilent reports whether most members have just fallen silent, which is likelier to be the network than the machines.
func (s *State) manySilent() bool {
	settings := s.doc.Settings()
	var recent, silent int
	for _, name := range s.doc.Members.IDs() {
		// One that was down before the last grace began is no news.
		if !s.doc.Up(name) && s.contact(name).heardAt <= s.gracedAt {
			continue
		}
		// Those cut off together were last heard up to a beat apart, so this counts them before they are down.
		if silence := s.silence(name); silence < settings.LostAfter {
			if recent++; silence >= max(settings.Replace-fleet.BeatEvery*3/2, fleet.BeatEvery*5/4) || !s.doc.Up(name) {
				silent++
			}
		}
	}
	return silent >= 2 && silent*2 > recent
}

// recoverLost gives up on a unit's member, once that is safe and there is somewhere else to go.
// Until both hold the unit stays assigned, and simply carries on if its member returns.
func (s *State) recoverLost(unit fleet.Unit) {
	member := unit.Head().GetMember()
	if s.doc.Rooted(unit) != "" && s.isMember(member) || !s.overdue(unit) {
		return
	}
	best, ok := s.choices(unit).Best()
	if !ok {
		return
	}
	for _, p := range unit {
		reason := fmt.Sprintf("placed anew on %s after %s was silent for %s; %s", best.Member, member, units.Seconds(s.silence(member)), s.origin(p))
		s.emitFor(s.placeOn(s.noteLost(p), best.Member, nil, reason), "replaced", "is %s", reason)
	}
}

// origin says what a placement would resume from without its directory.
func (s *State) origin(p *pb.Placement) string {
	spec, snapshot := s.doc.Specs.Get(s.doc.Program(p).GetSpec()), latestSnapshot(p)
	start := "it starts in an empty directory"
	if spec.GetShip() != "" {
		start = "it starts from its shipped code"
	}
	switch {
	case !fleet.MobilityOf(spec).Carries:
		return start
	case snapshot == nil:
		return "there is no snapshot, so " + start
	}
	return "it resumes from the snapshot of " + snapshot.GetTakenAt().AsTime().Format("2006-01-02 15:04:05 MST")
}
