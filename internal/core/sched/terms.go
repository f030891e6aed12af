package sched

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The labels of members that sublet reads itself.
const exclusiveLabel, poolLabel = "exclusive", "pool"

// nameOf allows for a task that is judged before it has been given a name.
func nameOf(p *pb.Program) string { return cmp.Or(p.GetName(), "the task") }

func fitsTerms(d Demand, m *pb.Member) *Refusal {
	if m.GetRemoved() {
		return never("revoked", "has been revoked", "invite "+m.GetName()+" again")
	}
	for _, p := range d.Programs {
		if facts := m.GetFacts(); (p.GetUser() != facts.GetOwner() || d.Task.GetRunner() != nil) && !fleet.Confines(facts.GetConfinement()) {
			return never("unable to confine", "cannot confine guests, so takes only its owner's work", "do as `sublet doctor "+m.GetName()+"` says")
		}
		for _, term := range p.GetRequire() {
			if !fleet.Matches(term, m) {
				return never("not "+term, fmt.Sprintf("is not %s, which %s requires", term, nameOf(p)), "change `require` of "+nameOf(p))
			}
		}
		for _, term := range p.GetAvoid() {
			if fleet.Matches(term, m) {
				return never("avoided", fmt.Sprintf("is %s, which %s avoids", term, nameOf(p)), "change `avoid` of "+nameOf(p))
			}
		}
	}
	return allowed(d, m)
}

func allowed(d Demand, m *pb.Member) *Refusal {
	for _, p := range d.Programs {
		if facts := m.GetFacts(); len(facts.GetUsers()) > 0 && p.GetUser() != facts.GetOwner() && !slices.Contains(facts.GetUsers(), p.GetUser()) {
			return never("lent to others", "is not lent to "+p.GetUser(), "ask the owner of "+m.GetName())
		}
	}
	return nil
}

// fitsKind holds only for a start, so that a change of setting or of label moves nothing.
func (v View) fitsKind(d Demand, m *pb.Member) *Refusal {
	settings, facts, work := v.Doc.Settings(), m.GetFacts(), d.Programs[0]
	for i, p := range d.Programs {
		if !d.constraints[i].Holds(m, nil) {
			return never("against its constraint", "does not meet "+p.GetConstraint(), "change `constraint` of "+nameOf(p))
		}
		if files := d.specs[i].GetNeeds().GetOpenFiles(); files > facts.GetOpenFiles() {
			return tooSmall("open_files", fmt.Sprint(facts.GetOpenFiles(), " file descriptors"), fmt.Sprint(files))
		}
	}
	if work.GetPin() != "" || work.GetEverywhere() || work.GetColocateWith() != "" {
		return nil
	}
	if value := facts.GetLabels()[exclusiveLabel]; value != "" {
		if term := exclusiveLabel + "=" + value; !slices.Contains(work.GetRequire(), term) && !d.constraints[0].Names(term) {
			return never("exclusive", "takes only work that requires "+term, "add that to `require` of "+nameOf(work))
		}
	}
	if settings.ScarceGPUs && len(facts.GetGpus()) > 0 && d.Wants.GPUs == 0 {
		return never("kept for GPU work", "has GPUs, and scarce_gpus keeps it for work that wants one", "pin it there, or have an admin turn scarce_gpus off")
	}
	if pool := poolOf(d); settings.MemberPools && facts.GetLabels()[poolLabel] != pool {
		return never("of another pool", "is not in the pool "+pool, "start a member with --label "+poolLabel+"="+pool)
	}
	return nil
}

func poolOf(d Demand) string {
	switch {
	case d.Task == nil:
		return "stateless"
	case fleet.MobilityOf(d.specs[0]).Resumable:
		return "shared"
	}
	return "batch_reserved"
}

// fitsNeighbours counts only work of the same keyspace, since the rest is not this user's to know of.
func (v View) fitsNeighbours(d Demand, m *pb.Member) *Refusal {
	for i, work := range d.Programs {
		count := func(term string) (n int) {
			for _, p := range v.Doc.Guests(m.GetName()) {
				if p.GetKeyspace() == work.GetKeyspace() && !d.ignores(p) && fleet.Labelled(v.Doc.Program(p), term) {
					n++
				}
			}
			return n
		}
		if d.constraints[i] != nil && !d.constraints[i].Holds(m, count) {
			return forNow("against its constraint", "has work that does not meet "+work.GetConstraint(), "wait for that to change")
		}
	}
	return nil
}
