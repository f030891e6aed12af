package control

import (
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// An agent parks a guest by itself. What is left to the leader is to take it elsewhere if the owner stays.

// noteParking copies into the document what members say of a unit's parking, and returns the unit as it then is.
func (s *State) noteParking(unit fleet.Unit) fleet.Unit {
	for i, p := range unit {
		r := s.reportOf(p)
		why := clip(r.GetYield().GetWhy())
		if why != "" {
			s.revisit(p)
		}
		if r.Report == nil || why == p.GetParked() {
			continue
		}
		s.charge(p)
		switch unit[i] = s.edit(p, func(p *pb.Placement) { p.Parked = why }); {
		case why == "" && p.GetHalt() == pb.Halt_HALT_UNSPECIFIED && !r.ended():
			s.emitRoutine(p, "unparked", "carries on where it is, on %s", p.GetMember())
		case p.GetParked() == "" && r.GetPhase() == pb.Phase_PHASE_ALIVE:
			s.emitRoutine(p, "parked", "is parked, as %s", why)
		}
	}
	return unit
}

// noteOwner tells when an owner takes back a member or a first card of it, and when all is lent again.
func (s *State) noteOwner(member *pb.Member, facts *pb.Facts) {
	name := member.GetName()
	switch before, now := fleet.Taken(name, member.GetFacts()), fleet.Taken(name, facts); {
	case before == "" && now != "":
		s.emit(&pb.Event{Kind: "member.withheld", Member: name}, "%s", now)
	case before != "" && now == "":
		s.emit(&pb.Event{Kind: "member.lent", Member: name}, "%s is lent again", name)
	}
}

// ousted says why a unit has to make way for its member's owner, or returns "".
func (s *State) ousted(unit fleet.Unit) string {
	settings := s.doc.Settings()
	for _, p := range unit {
		yield := s.reportOf(p).GetYield()
		// One that could not wake to save is given longer, in case the owner leaves and nothing need be lost.
		wait := settings.OwnerFor
		if yield.GetStuck() {
			wait = max(wait, settings.ParkFor)
		}
		if yield != nil && (yield.GetSince().AsDuration() >= wait || p.GetHalt() == pb.Halt_HALT_FORCED_OFF) {
			return clip(yield.GetWhy())
		}
	}
	if slices.ContainsFunc(unit, func(p *pb.Placement) bool { return p.GetHalt() == pb.Halt_HALT_FORCED_OFF }) {
		if shut := s.view.Shut(unit); shut != nil {
			return unit.Head().GetMember() + " " + shut.Detail
		}
	}
	return ""
}

// stopsForOwner reports whether a unit with nowhere to go should stop. One that might not save loses nothing by
// staying parked.
func (s *State) stopsForOwner(unit fleet.Unit) bool {
	return !slices.ContainsFunc(unit, func(p *pb.Placement) bool {
		r, can := s.reportOf(p), s.doc.Mobility(p)
		return r.GetPhase() == pb.Phase_PHASE_ALIVE && (r.GetYield().GetStuck() || !can.Carries || !can.Saves)
	})
}

// hasOtherCards reports whether a unit need only stop, to start again on other cards of the same member.
func (s *State) hasOtherCards(unit fleet.Unit) bool {
	m := s.doc.Members.Get(unit.Head().GetMember())
	blocked := slices.ContainsFunc(m.GetFacts().GetGpus(), func(card *pb.Gpu) bool {
		return card.GetBlocked() != "" && slices.ContainsFunc(unit, func(p *pb.Placement) bool { return slices.Contains(p.GetGpus(), card.GetUuid()) })
	})
	return blocked && s.doc.Rooted(unit) == "" && !m.GetCordoned() && s.view.Shut(unit) == nil
}

// deal gives a placement that is about to start its cards. If none are to be had it keeps what it has, and its agent holds it back.
func (s *State) deal(p *pb.Placement) []string {
	if p.GetMove() != "" {
		return p.GetGpus()
	}
	dealt, refusal := s.view.Deal(fleet.Unit{p}, []*pb.Spec{s.doc.Spec(p)}, s.doc.Members.Get(p.GetMember()))
	if refusal == nil {
		return dealt[0]
	}
	// What it has may have been given to another while it rested, or be too little for a new spec.
	booked, share := s.doc.Cards(p.GetMember(), fleet.Unit{p}), s.doc.Spec(p).GetNeeds().GetGpuMemoryBytes()
	return slices.DeleteFunc(slices.Clone(p.GetGpus()), func(uuid string) bool { return booked[uuid].Whole || booked[uuid].Bytes > 0 && share == 0 })
}

func (s *State) explainParked(p *pb.Placement, unit fleet.Unit) (now, change string) {
	yield, settings := s.reportOf(p).GetYield(), s.doc.Settings()
	since := yield.GetSince().AsDuration()
	now = "it has been parked for " + units.Seconds(since) + ", as " + p.GetParked()
	if s.reportOf(p).GetPhase() != pb.Phase_PHASE_ALIVE {
		now = "it may not start, as " + p.GetParked()
	}
	switch rooted := s.doc.Rooted(unit); {
	case rooted != "":
		return now + ", and " + rooted + " never moves", "the owner leaving"
	case since < settings.OwnerFor:
		return now, "the owner leaving; or in " + units.Seconds(settings.OwnerFor-since) + " it is forced off"
	case yield.GetStuck() && since < settings.ParkFor:
		return now + "; its GPU memory does not fit beside the owner's, so it cannot wake to save",
			"room on the card; or in " + units.Seconds(settings.ParkFor-since) + " it resumes elsewhere from its last saved files"
	}
	why, remedy := s.whyNowhere(unit)
	return now + "; it has nowhere to go: " + why, "the owner leaving, or " + remedy
}

func (s *State) cardViews(m *pb.Member) (views []*pb.GpuView) {
	if len(m.GetFacts().GetGpus()) == 0 {
		return nil
	}
	booked := s.doc.Cards(m.GetName(), nil)
	for _, card := range m.GetFacts().GetGpus() {
		booking := booked[card.GetUuid()]
		if booking.Whole {
			booking.Bytes = card.GetMemoryBytes()
		}
		views = append(views, &pb.GpuView{
			Index: card.GetIndex(), Uuid: card.GetUuid(), Model: card.GetModel(), MemoryBytes: card.GetMemoryBytes(), BookedBytes: booking.Bytes,
			Users: booking.Users, Blocked: s.view.CardBlock(m.GetName(), card), Load: s.view.CardLoad(m.GetName(), card.GetUuid()),
		})
	}
	return views
}
