package work

import (
	"maps"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Uses books work that names no cores by what it is seen to want.
type Uses struct {
	base
	// lighterAt has, by member and directory, since when a guest wants less than it books.
	lighterAt map[string]map[string]time.Duration
}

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

// Take follows what each of a member's guests wants and gets, after a sample.
func (s *Uses) Take(m *pb.Member, before *sched.Load) {
	load := s.view.Loads[m.GetName()]
	contested := load.Sample.GetCpuOwner() >= leastOwner
	uses, lighterAt := map[string]*pb.GuestUse{}, s.lighterAt[m.GetName()]
	for _, use := range load.Sample.GetGuests() {
		if use.WantedCores != nil {
			uses[use.GetDirectory()] = use
		}
	}
	if delete(s.lighterAt, m.GetName()); len(uses) == 0 {
		return
	}
	for _, p := range s.Doc.On(m.GetName()) {
		use := uses[p.GetDirectory().GetName()]
		if use == nil || p.GetMove() != "" || p.GetParked() != "" || p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {
			continue
		}
		spec, id := s.Doc.Spec(p), fleet.PlacementID(p)
		_, stalled := s.view.Stalls[id]
		if !fleet.MobilityOf(spec).Saves && before != nil && (contested || stalled) {
			s.view.Stalls[id] = s.view.Stalls[id].Next(load, use, load.Time()-before.Time(), s.atRisk(p))
		}
		if fleet.BookedByUse(spec) && s.HasRoom() {
			s.bookByUse(p, sched.Booking(use.GetWantedCores(), m), lighterAt)
		}
	}
}

// atRisk is the run time that a subtask would lose if it were stopped now.
func (s *Uses) atRisk(p *pb.Placement) time.Duration {
	if r := s.members.ReportOf(p); r.GetAtRisk() != nil {
		return r.GetAtRisk().AsDuration() + s.Now.Elapsed - r.At
	}
	return s.RanFor(p)
}

// bookByUse raises a booking at once, and lowers one that was measured only after a while.
func (s *Uses) bookByUse(p *pb.Placement, millis uint32, lighterAt map[string]time.Duration) {
	if member, name := p.GetMember(), p.GetDirectory().GetName(); millis < p.GetCpuMillis() && p.GetCpuMeasured() {
		since, timing := lighterAt[name]
		if !timing {
			since = s.Now.Elapsed
		}
		if s.Now.Elapsed-since < lighterFor {
			if s.lighterAt[member] == nil {
				s.lighterAt[member] = map[string]time.Duration{}
			}
			s.lighterAt[member][name] = since
			return
		}
	}
	lowered := millis < p.GetCpuMillis()
	// A sleeper that was expected to be one costs no commit.
	if millis != p.GetCpuMillis() || millis > 0 && !p.GetCpuMeasured() {
		p = s.placements.BookCPU(p, millis)
	}
	if lowered {
		s.expect(p, millis)
	} else {
		s.expect(p, max(millis, s.view.Expected[p.GetSpec()].Millis))
	}
}

// learnFromEnd takes a subtask that was over before it could be measured as a sign that its like are brief.
func (s *Uses) learnFromEnd(p *pb.Placement, outcome *pb.Outcome) {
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
func (s *Uses) expect(p *pb.Placement, millis uint32) {
	if before := s.view.Expected[p.GetSpec()]; !before.Known || millis != before.Millis {
		for other := range s.Doc.EachReplica(fleet.ProgramOf(p)) {
			if other.GetCpuMeasured() && other.GetSpec() == p.GetSpec() {
				millis = max(millis, other.GetCpuMillis())
			}
		}
	}
	s.remember(p.GetSpec(), sched.Expectation{Millis: millis, Known: true})
}

func (s *Uses) remember(spec string, expected sched.Expectation) {
	if s.view.Expected[spec] = expected; len(s.view.Expected) > s.Doc.Specs.Len()+spareExpected {
		maps.DeleteFunc(s.view.Expected, func(id string, _ sched.Expectation) bool { return s.Doc.Specs.Get(id) == nil })
	}
}
