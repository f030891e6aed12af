package viewer

import (
	"maps"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// infer adds what is so at present, though no event has told of it: what began before the first that was read,
// and the subtasks of a step too wide to have events.
// Both lists must be older than the events, or they would start what has yet to be told.
func (p *Activity) infer(members []*pb.MemberView, work []*pb.WorkView, now time.Time) {
	for _, m := range members {
		p.inferState(m, WasBusy, m.GetBusy())
		p.inferState(m, WasTaken, fleet.Taken(m.GetName(), m.GetFacts()) != "")
		p.inferState(m, WasDown, !IsUp(m))
	}
	present := map[Subject]bool{}
	for member, guests := range GuestsByMember(work) {
		for _, g := range guests {
			if s := (Subject{Keyspace: g.Keyspace, Name: g.Name, member: member}); member != "" {
				present[s] = true
				p.inferGuest(s, g.GetIndex(), now)
			}
		}
	}
	p.finishAll(now, func(s *Interval) bool { return s.Name != "" && s.member != "" && !present[s.Subject] })
	if len(p.told)+len(p.inferred) > maxIntervals {
		gone := func(s Subject, _ time.Time) bool { return s.Name != "" && !present[s] }
		maps.DeleteFunc(p.told, gone)
		maps.DeleteFunc(p.inferred, gone)
	}
}

func (p *Activity) inferState(m *pb.MemberView, state string, holds bool) {
	if s := (Subject{member: m.GetName(), state: state}); holds && p.told[s].IsZero() {
		p.told[s] = p.begins
		p.begin(s, m.GetName(), state, "", p.begins)
	}
}

func (p *Activity) inferGuest(s Subject, index uint32, now time.Time) {
	start, stepped := p.stepped[Subject{Keyspace: s.Keyspace, Name: s.Name}]
	if !stepped {
		start = p.begins
	}
	// What was told of an earlier step says nothing of this one.
	if told := p.told[s]; !told.IsZero() && !told.Before(start) ||
		p.open[Subject{Keyspace: s.Keyspace, Name: s.Name, Index: index}] != nil {
		return
	}
	// A sweep may leave a member and come back, and is then not drawn from its start again.
	if p.inferred[s].After(start) {
		start = now
	}
	p.inferred[s] = now
	p.begin(s, s.member, Ran, "", start)
}
