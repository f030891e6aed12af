package sched

import (
	"cmp"
	"fmt"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// question is what is asked of a member.
type question int

const (
	// start asks whether a unit may start there now, and is put to every rule.
	start question = 1 << iota
	// stay asks whether it may stay with what it now needs, which a cordon or a busy owner does not forbid.
	stay
	// belong asks only whether its terms and the owner's agree.
	belong
	// ever asks whether it would fit if the member were empty and open.
	ever
	// resume asks whether one that still has its booking could start again where it stopped.
	resume
	// estimate asks whether it would fit beside bookings that are only foreseen.
	estimate
)

// rules is the one filter, which planning, submitting and `why` all ask. A new kind of need is one more row. The first
// refusal is the answer, and the rules that look at each of the member's guests come last. Most hold only for a start,
// so that a change of setting, of label or of agent moves nothing.
var rules = []struct {
	check func(Query) *reason.Refusal
	also  question
}{
	{func(q Query) *reason.Refusal { return open(q.m) }, 0},
	{func(q Query) *reason.Refusal { return lent(q.m) }, resume},
	{Query.task, ever},
	{Query.terms, stay | belong | ever},
	{Query.allowed, stay | belong | ever | resume},
	{Query.evicted, stay | belong | resume},
	{Query.kind, ever},
	{Query.process, ever},
	{Query.paths, 0},
	{Query.inPlace, ever},
	{Query.layers, ever},
	{func(q Query) *reason.Refusal { return hasCards(q.d.needs(), q.m) }, ever},
	{Query.sound, 0},
	{Query.bookedByOwner, 0},
	{Query.bookings, stay | ever | estimate},
	{Query.ports, stay | ever | estimate},
	{Query.use, estimate},
	{Query.cards, stay | resume},
	{Query.spread, 0},
	{Query.anchor, estimate},
	{Query.neighbours, 0},
	{Query.measured, 0},
	{Query.roomToPark, 0},
	{Query.revocable, 0},
	{func(q Query) *reason.Refusal { return idle(q.m) }, 0},
}

// Query is one demand on one member.
type Query struct {
	View
	d        Demand
	m        *pb.Member
	question question
	// others is what the member has promised to everything else.
	others fleet.Bookings
}

// On pairs a demand with a member, to ask what would make it fit.
func (v View) On(d Demand, m *pb.Member) Query { return Query{View: v, d: d, m: m} }

func (q Query) answer() *reason.Refusal {
	for _, rule := range rules {
		if (rule.also|start)&q.question != 0 {
			if refusal := rule.check(q); refusal != nil {
				return refusal
			}
		}
	}
	return nil
}

func (v View) ask(what question, d Demand, m *pb.Member) *reason.Refusal {
	return Query{View: v, d: d, m: m, question: what}.answer()
}

// Fits returns the first reason why the unit cannot be on the member, or nil.
func (v View) Fits(d Demand, m *pb.Member) *reason.Refusal {
	q := Query{v, d, m, start, v.others(d, m.GetName())}
	if m.GetName() == d.Here {
		// Its directory is there already.
		if q.d.DiskBytes = 0; !d.Resting {
			q.question = stay
		}
	}
	return q.answer()
}

// Misfit says why a unit should leave its member after a change to its programs or the member's labels, or returns nil.
// Bookings count only if the unit asks for other ones: raising the reserve evicts nothing.
func (v View) Misfit(unit fleet.Unit) *reason.Refusal {
	d := v.ownDemand(unit)
	if d.Wants == d.Holds && v.sameCards(d) || d.Resting {
		return v.ask(belong, d, v.Doc.Members.Get(d.Here))
	}
	return v.Fits(d, v.Doc.Members.Get(d.Here))
}

// Excluded says why a member is ruled out for a program whatever its load, or returns nil.
func (v View) Excluded(program *pb.Program, member string) *reason.Refusal {
	return v.ask(belong, Demand{Programs: []*pb.Program{program}}, v.Doc.Members.Get(member))
}

// FitsBeside is for estimates. Which cards others would get is not known, so each counts as taken whole.
func (q Query) FitsBeside(others fleet.Bookings) bool {
	q.question, q.others, q.d.Starts, q.d.untried = estimate, others, true, false
	return q.answer() == nil && (q.d.Wants.GPUs == 0 || int(others.GPUs+q.d.Wants.GPUs) <= len(q.m.GetFacts().GetGpus()))
}

// NeverFits gives one member's reason if no member could take some work even when empty, or else "".
// task is nil for a program.
func (v View) NeverFits(work *pb.Program, task *pb.Task, spec *pb.Spec, members []*pb.Member) string {
	d, why, enough := Demand{Task: task}, "", 1
	if d.add(work, spec); work.GetLockstep() {
		enough = int(work.GetReplicas())
	}
	suitable := 0
	for _, m := range members {
		if work.GetPin() != "" && work.GetPin() != m.GetName() {
			continue
		}
		if refusal := v.ask(ever, d, m); refusal != nil {
			why = cmp.Or(why, m.GetName()+" "+refusal.String()+"; "+refusal.Remedy())
		} else if suitable++; suitable >= enough {
			return ""
		}
	}
	if suitable > 0 {
		return fmt.Sprintf("its %d ranks need a member each, and only %d would do; %s",
			enough, suitable, cmp.Or(why, "add members, or ask for fewer"))
	}
	return why
}
