package liveness

import (
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// readmit ends the pauses that are over.
func (s *Tracker) readmit(m *pb.Member) {
	over := func(f *pb.Failing) bool { return !s.Now.Wall.Before(f.GetUntil().AsTime()) }
	if !slices.ContainsFunc(m.GetFailing(), over) {
		return
	}
	for _, f := range m.GetFailing() {
		if over(f) {
			s.Emit(&pb.Event{Kind: "member.readmitted", Member: m.GetName()}, "%s is given work again", siteName(m, f.GetGpu()))
		}
	}
	s.Doc.Members.Edit(m, func(m *pb.Member) { m.Failing = slices.DeleteFunc(m.Failing, over) })
}

func (s *Tracker) setBusy(member *pb.Member, busy bool, why string) {
	if member.GetBusy() == busy {
		return
	}
	s.Doc.Members.Edit(member, func(m *pb.Member) {
		m.Busy = busy
		s.view.Outlook.Note(m)
	})
	s.rebalancer.Wake()
	if busy {
		s.Emit(&pb.Event{Kind: "member.busy", Member: member.GetName()}, "%s is busy: %s", member.GetName(), why)
	} else {
		s.Emit(&pb.Event{Kind: "member.free", Member: member.GetName()}, "%s is no longer busy: %s", member.GetName(), why)
	}
}

// Sweep marks down those that have been silent for too long, and ends what else has run its time.
func (s *Tracker) Sweep() {
	if s.Now.Elapsed-s.sweptAt < time.Duration(s.Doc.Members.Len())*sweepPerMember {
		return
	}
	s.sweptAt = s.Now.Elapsed
	downAfter := s.downAfter()
	if s.returning(downAfter) {
		downAfter = max(downAfter, s.Doc.Settings().LostAfter)
	}
	for _, member := range s.Doc.Members.All() {
		name := member.GetName()
		if s.HasRoom() {
			s.readmit(member)
			s.forget(member)
		}
		if !s.Doc.Up(name) || !s.HasRoom() {
			continue
		}
		c := s.contact(name)
		switch {
		case s.Silence(name) >= downAfter:
			s.meter.ChargeMember(name)
			s.Doc.Members.Edit(member, func(m *pb.Member) {
				m.State, m.Busy = pb.MemberState_MEMBER_STATE_DOWN, false
				s.view.Outlook.Note(m)
			})
			s.Emit(&pb.Event{Kind: "member.down", Member: name}, "%s is down: silent for %s",
				name, units.Seconds(s.Silence(name)))
		case s.Now.Elapsed-max(s.gracedAt, s.view.Loads[name].Time()) >= s.believedFor():
			s.setBusy(member, false, "it reports no load")
		default:
			continue
		}
		if s.view.Loads[name] != nil {
			delete(s.view.Loads, name)
			s.planner.Touch(name)
		}
		c.owner = ownerWatch{}
	}
	s.blackout = s.manySilent()
}

// TakeSample returns the load that it replaces, and whether it was taken.
func (s *Tracker) TakeSample(name string, sample *pb.Sample) (before *sched.Load, taken bool) {
	if !s.Doc.Up(name) || !s.Doc.IsMember(name) {
		return nil, false
	}
	member := s.Doc.Members.Get(name)
	before = s.view.Loads[name]
	s.view.Loads[name] = before.Next(sample, s.Now.Elapsed)
	s.planner.Touch(name)
	busy := s.contact(name).owner.observe(member.GetBusy(), sample, s.Doc.Settings(), s.Listened())
	if busy != member.GetBusy() {
		s.setBusy(member, busy, "its owner uses "+reason.Percent(sample.GetCpuOwner())+" of its cores and causes "+
			reason.Percent(sample.GetOwnerPressure())+" pressure")
	}
	return before, true
}

// sweepPerMember spaces out the looks for silent members, so that they take the same small part of the time in any
// large fleet.
const sweepPerMember = 50 * time.Microsecond

// forget drops a removed member once nothing refers to it.
func (s *Tracker) forget(member *pb.Member) {
	name := member.GetName()
	if !member.GetRemoved() || len(s.Doc.On(name)) > 0 || len(s.Doc.MovesOf(name)) > 0 {
		return
	}
	s.Doc.Members.Delete(name)
	delete(s.view.Loads, name)
	s.Emit(&pb.Event{Kind: "member.removed", Member: name}, "%s is no longer a member", name)
}
