package control

import (
	"maps"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// lighterFor outlasts a pause to save or to load, in which the next of a sweep would take the core.
	lighterFor = 15 * time.Second
	// briefToBeCheap is more than one, since a busy sweep may have an item that fails at once or is already done.
	briefToBeCheap = 3
	// spareExpected is how many specs that are gone may still be remembered.
	spareExpected = 1000
	// An owner who uses less than this part of the cores holds nobody up.
	leastOwner = 0.1
)

// newView recalls what the last leader had seen of the subtasks that are under way.
func newView(doc *fleet.Document) sched.View {
	v := sched.View{
		Doc: doc, Loads: map[string]*sched.Load{}, Stalls: map[string]sched.Stall{},
		Expected: map[string]sched.Expectation{},
	}
	for _, p := range doc.Placements.All() {
		if spec := p.GetSpec(); p.GetCpuMeasured() {
			v.Expected[spec] = sched.Expectation{Millis: max(v.Expected[spec].Millis, p.GetCpuMillis()), Known: true}
		}
	}
	return v
}

// takeUses follows what each of a member's guests wants and gets, after a sample.
func (s *State) takeUses(m *pb.Member, before *sched.Load) {
	load, c := s.view.Loads[m.GetName()], s.contact(m.GetName())
	contested := load.Sample.GetCpuOwner() >= leastOwner
	if load.Sample.GetSameGuests() && !contested {
		return
	}
	uses, lighterAt := map[string]*pb.GuestUse{}, c.lighterAt
	for _, use := range load.Guests {
		if use.WantedCores != nil {
			uses[use.GetDirectory()] = use
		}
	}
	if c.lighterAt = nil; len(uses) == 0 {
		return
	}
	for _, p := range s.doc.On(m.GetName()) {
		use := uses[p.GetDirectory().GetName()]
		if use == nil || p.GetMove() != "" || p.GetParked() != "" || p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
			continue
		}
		spec, id := s.doc.Spec(p), fleet.PlacementID(p)
		_, stalled := s.view.Stalls[id]
		if batch := spec.GetBatch(); batch != nil && !batch.GetSaves() && before != nil && (contested || stalled) {
			s.view.Stalls[id] = s.view.Stalls[id].Next(load, use, load.Time()-before.Time(), s.atRisk(p))
		}
		if fleet.BookedByUse(spec) && s.room() {
			s.bookByUse(p, sched.Booking(use.GetWantedCores(), m), lighterAt)
		}
	}
}

// atRisk is the run time that a subtask would lose if it were stopped now.
func (s *State) atRisk(p *pb.Placement) time.Duration {
	if reported := s.reportOf(p).GetAtRisk(); reported != nil {
		return reported.AsDuration() + s.now.Elapsed - s.contact(p.GetMember()).reportedAt
	}
	return s.ranFor(p)
}

// bookByUse raises a booking at once, and lowers one that was measured only after a while.
func (s *State) bookByUse(p *pb.Placement, millis uint32, lighterAt map[string]time.Duration) {
	if c, name := s.contact(p.GetMember()), p.GetDirectory().GetName(); millis < p.GetCpuMillis() && p.GetCpuMeasured() {
		since, timing := lighterAt[name]
		if !timing {
			since = s.now.Elapsed
		}
		if s.now.Elapsed-since < lighterFor {
			if c.lighterAt == nil {
				c.lighterAt = map[string]time.Duration{}
			}
			c.lighterAt[name] = since
			return
		}
	}
	lowered := millis < p.GetCpuMillis()
	// A sleeper that was expected to be one costs no commit.
	if millis != p.GetCpuMillis() || millis > 0 && !p.GetCpuMeasured() {
		p = s.bookCPU(p, millis)
	}
	if lowered {
		s.expect(p, millis)
	} else {
		s.expect(p, max(millis, s.view.Expected[p.GetSpec()].Millis))
	}
}

// learnFromEnd takes a subtask that was over before it could be measured as a sign that its like are brief.
func (s *State) learnFromEnd(p *pb.Placement, outcome *pb.Outcome) {
	if !outcome.GetExited() || p.GetCpuMeasured() || p.GetCpuMillis() == 0 {
		return
	}
	expected := s.view.Expected[p.GetSpec()]
	if expected.Brief++; expected.Brief < briefToBeCheap {
		s.remember(p.GetSpec(), expected)
		return
	}
	s.expect(p, 0)
}

// expect sets what the next subtask like p books. That is never less than any that runs is seen to want.
func (s *State) expect(p *pb.Placement, millis uint32) {
	if before := s.view.Expected[p.GetSpec()]; !before.Known || millis != before.Millis {
		for other := range s.doc.EachReplica(fleet.ProgramOf(p)) {
			if other.GetCpuMeasured() && other.GetSpec() == p.GetSpec() {
				millis = max(millis, other.GetCpuMillis())
			}
		}
	}
	s.remember(p.GetSpec(), sched.Expectation{Millis: millis, Known: true})
}

func (s *State) remember(spec string, expected sched.Expectation) {
	if s.view.Expected[spec] = expected; len(s.view.Expected) > s.doc.Specs.Len()+spareExpected {
		maps.DeleteFunc(s.view.Expected, func(id string, _ sched.Expectation) bool { return s.doc.Specs.Get(id) == nil })
	}
}
