package dashboard

import (
	"maps"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// infer adds what is so at present, though no event has told of it: what began before the first that was read, and the subtasks of a step
// too wide to have events. Both lists must be older than the events, or they would start what has yet to be told.
func (p *past) infer(members []*pb.MemberView, work []*pb.WorkView, now time.Time) {
	for _, m := range members {
		p.inferSpell(m, wasBusy, m.GetBusy())
		p.inferSpell(m, wasTaken, fleet.Taken(m.GetName(), m.GetFacts()) != "")
		p.inferSpell(m, wasDown, !isUp(m))
	}
	present := map[subject]bool{}
	for member, guests := range guestsByMember(work) {
		for _, g := range guests {
			if s := (subject{keyspace: g.Keyspace, name: g.Name, member: member}); member != "" {
				present[s] = true
				p.inferGuest(s, g.GetIndex(), now)
			}
		}
	}
	p.finishAll(now, func(s *stretch) bool { return s.name != "" && s.member != "" && !present[s.subject] })
	if len(p.told)+len(p.inferred) > maxStretches {
		gone := func(s subject, _ time.Time) bool { return s.name != "" && !present[s] }
		maps.DeleteFunc(p.told, gone)
		maps.DeleteFunc(p.inferred, gone)
	}
}

func (p *past) inferSpell(m *pb.MemberView, spell string, holds bool) {
	if s := (subject{member: m.GetName(), spell: spell}); holds && p.told[s].IsZero() {
		p.told[s] = p.begins
		p.begin(s, m.GetName(), spell, "", p.begins)
	}
}

func (p *past) inferGuest(s subject, index uint32, now time.Time) {
	start, stepped := p.stepped[subject{keyspace: s.keyspace, name: s.name}]
	if !stepped {
		start = p.begins
	}
	// What was told of an earlier step says nothing of this one.
	if told := p.told[s]; !told.IsZero() && !told.Before(start) || p.open[subject{keyspace: s.keyspace, name: s.name, index: index}] != nil {
		return
	}
	// A sweep may leave a member and come back, and is then not drawn from its start again.
	if p.inferred[s].After(start) {
		start = now
	}
	p.inferred[s] = now
	p.begin(s, s.member, ran, "", start)
}
