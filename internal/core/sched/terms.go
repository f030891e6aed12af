package sched

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/units"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The labels of members that sublet reads itself.
const exclusiveLabel, poolLabel = "exclusive", "pool"

// nameOf allows for a task that is judged before it has been given a name.
func nameOf(p *pb.Program) string { return cmp.Or(p.GetName(), "the task") }

func (q Query) terms() *reason.Refusal {
	if q.m.GetRemoved() {
		return reason.Revoked.On(q.m)
	}
	for _, p := range q.d.Programs {
		if facts := q.m.GetFacts(); (p.GetUser() != facts.GetOwner() || q.d.Task.GetRunner() != nil) &&
			!fleet.Confines(facts.GetConfinement()) {
			return reason.Unconfined.On(q.m)
		}
		for _, term := range p.GetRequire() {
			if !fleet.Matches(term, q.m) {
				return reason.Required.On(q.m, term, nameOf(p))
			}
		}
		for _, term := range p.GetAvoid() {
			if fleet.Matches(term, q.m) {
				return reason.Avoided.On(q.m, term, nameOf(p))
			}
		}
	}
	return nil
}

func (q Query) allowed() *reason.Refusal {
	for _, p := range q.d.Programs {
		if facts := q.m.GetFacts(); len(facts.GetUsers()) > 0 && p.GetUser() != facts.GetOwner() &&
			!slices.Contains(facts.GetUsers(), p.GetUser()) {
			return reason.LentToOthers.On(q.m, p.GetUser())
		}
	}
	return nil
}

func (q Query) evicted() *reason.Refusal {
	for _, p := range q.d.Programs {
		if evicted := q.m.GetFacts().GetEvicted(); len(evicted) > 0 && slices.Contains(evicted, fleet.ProgramID(p)) {
			return reason.Evicted.On(q.m, nameOf(p))
		}
	}
	return nil
}

// startsWithin is allowed for a subtask's files to arrive, before its time begins to count.
const startsWithin = time.Minute

// bookedByOwner keeps out of a reclaim that has yet to begin what would neither have ended by then, nor leave without a
// loss. A reclaim of some GPUs counts against all work that wants one, since which it gets is chosen later.
func (q Query) bookedByOwner() *reason.Refusal {
	if q.m.GetFacts().GetReclaimedFrom() == nil || !slices.ContainsFunc(q.d.specs, q.losesByLeaving) {
		return nil
	}
	sample := cmp.Or(q.Loads[q.m.GetName()], noLoad).Sample
	in, gpusIn := sample.GetReclaimedIn(), sample.GetGpusReclaimedIn()
	switch {
	case in == nil && gpusIn == nil:
		return reason.BookedUnknown.On(q.m)
	case q.d.Wants.GPUs > 0 && gpusIn != nil && (in == nil || gpusIn.AsDuration() < in.AsDuration()):
		in = gpusIn
	case in == nil:
		return nil
	}
	limit, when := q.d.specs[0].GetBatch().GetTime().AsDuration(), units.Duration(in.AsDuration().Round(time.Minute))
	if q.d.Task == nil {
		return reason.BookedProgram.On(q.m, when)
	}
	if limit == 0 || limit-q.d.unit.Head().GetRanFor().AsDuration()+startsWithin > in.AsDuration() {
		return reason.BookedTask.On(q.m, when)
	}
	return nil
}

// losesByLeaving reports whether work could not leave the member, or would have to repeat some of what it has done.
func (q Query) losesByLeaving(spec *pb.Spec) bool {
	can := fleet.MobilityOf(spec)
	live := can.Insists || can.Live && (q.m.GetFacts().GetRestoring().GetOthers() || ownersWork(spec, q.m))
	return !can.Movable || !can.Saves && !live
}

// SinglesOut reports whether some owner keeps a task away for its name or its length. Others of the same needs may then
// fit where it does not.
func (v View) SinglesOut(t *pb.Task) bool {
	d := Demand{Task: t, unit: fleet.Unit{{}}}
	d.add(t.GetWork(), v.Doc.Specs.Get(t.GetWork().GetSpec()))
	return slices.ContainsFunc(v.Doc.Members.All(), func(m *pb.Member) bool {
		return cmp.Or(v.On(d, m).evicted(), v.On(d, m).bookedByOwner()) != nil
	})
}

func (q Query) kind() *reason.Refusal {
	settings, facts, work := q.Doc.Settings(), q.m.GetFacts(), q.d.Programs[0]
	for i, p := range q.d.Programs {
		if !q.d.constraints[i].Holds(q.m, nil) {
			return reason.Constraint.On(q.m, p.GetConstraint(), nameOf(p))
		}
		if files := q.d.specs[i].GetNeeds().GetOpenFiles(); files > facts.GetOpenFiles() {
			return reason.TooSmall.On(q.m, "open_files", fmt.Sprint(facts.GetOpenFiles(), " file descriptors"),
				fmt.Sprint(files))
		}
	}
	if work.GetPin() != "" || work.GetEverywhere() || work.GetColocateWith() != "" {
		return nil
	}
	if value := facts.GetLabels()[exclusiveLabel]; value != "" {
		if term := exclusiveLabel + "=" + value; !slices.Contains(work.GetRequire(), term) &&
			!q.d.constraints[0].Names(term) {
			return reason.Exclusive.On(q.m, term, nameOf(work))
		}
	}
	if settings.ScarceGPUs && len(facts.GetGpus()) > 0 && q.d.Wants.GPUs == 0 {
		return reason.KeptForGPUs.On(q.m)
	}
	if pool := poolOf(q.d); settings.MemberPools && facts.GetLabels()[poolLabel] != pool {
		return reason.OtherPool.On(q.m, pool)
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

// anchor keeps a colocated task's subtasks to members where its program is ready for them.
func (q Query) anchor() *reason.Refusal {
	work := q.d.Programs[0]
	if q.d.Task == nil || work.GetColocateWith() == "" {
		return nil
	}
	if p := q.Doc.AnchorOn(work, q.m.GetName()); !fleet.Started(p) || p.GetMove() != "" ||
		p.GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING {
		return reason.NoAnchor.On(q.m, work.GetColocateWith())
	}
	return nil
}

// neighbours counts only work of the same keyspace, since the rest is not this user's to know of.
func (q Query) neighbours() *reason.Refusal {
	for i, work := range q.d.Programs {
		count := func(term string) (n int) {
			for _, p := range q.Doc.Ledger.Guests(q.m.GetName()) {
				if p.GetKeyspace() == work.GetKeyspace() && !q.d.ignores(p) && definition.Labelled(q.Doc.Program(p), term) {
					n++
				}
			}
			return n
		}
		if q.d.constraints[i] != nil && !q.d.constraints[i].Holds(q.m, count) {
			return reason.Neighbours.On(q.m, work.GetConstraint())
		}
	}
	return nil
}
