package sched

import (
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Demand is what a unit asks of a member.
type Demand struct {
	// Programs starts with the head's.
	Programs []*pb.Program
	// Task is nil for a program.
	Task *pb.Task
	// Wants is what the programs' current specs book.
	Wants fleet.Bookings
	// Here is the unit's member, if it has one, and Holds is what it books there.
	Here  string
	Holds fleet.Bookings
	// Resting is set for a stopped subtask, which has to be let in again on its own member like anywhere else.
	Resting bool
	// What it has been seen to use.
	Cores                  float64
	MemoryBytes, DiskBytes uint64
	// Without are placements to be taken as gone, to ask what would fit once they are.
	Without fleet.Unit
	// Starts is set for a subtask that waits to start, and not to move.
	Starts bool
	Hint   Hint
	// beside is taken as booked too.
	beside fleet.Bookings
	// specs are those that the unit's placements are to run.
	unit        fleet.Unit
	specs       []*pb.Spec
	constraints []*definition.Constraint
	// replicas counts the head's other replicas on each member.
	replicas map[string]int
	// untried is set while it is only assumed to be busy.
	untried bool
	// leavesProcess asks where it would fit without its process.
	leavesProcess bool
}

// Hint is the member that one subtask would rather have, if that is about as good as any. Nothing waits for it.
type Hint struct{ Member, Why string }

// ownDemand is enough to judge a unit where it is, and costs the same however many replicas there are.
func (v View) ownDemand(unit fleet.Unit) Demand {
	d := Demand{
		Task: v.Doc.Task(unit.Head()), Here: unit.Head().GetMember(), Resting: fleet.Resting(unit.Head()), unit: unit,
	}
	d.Starts = d.Task != nil && waits(unit.Head())
	for _, p := range unit {
		program, use := v.Doc.Program(p), v.Use(p)
		d.add(program, v.Doc.Specs.Get(program.GetSpec()))
		d.Holds = d.Holds.Plus(v.Doc.Ledger.Holds(p))
		wanted, untried := v.Wanted(p)
		d.Wants.MeasuredMillis += fleet.BookFor(v.Doc.Specs.Get(program.GetSpec()), wanted).MeasuredMillis
		d.Wants.Ports += fleet.RendezvousPorts(p)
		d.untried = untried
		d.Cores += use.GetCores()
		d.MemoryBytes += use.GetMemoryBytes()
		if v.Doc.Mobility(p).Carries {
			d.DiskBytes += v.Carried(p)
		}
	}
	return d
}

// Demand describes a unit.
func (v View) Demand(unit fleet.Unit) Demand {
	d := v.ownDemand(unit)
	d.replicas = map[string]int{}
	for other := range v.Doc.EachReplica(fleet.ProgramOf(unit.Head())) {
		if other.GetIndex() == unit.Head().GetIndex() || fleet.Retired(other) {
			continue
		}
		if move := v.Doc.Moves.Get(other.GetMove()); move != nil {
			d.Placed(move.GetTo())
		} else if other.GetMember() != "" && !fleet.Resting(other) {
			d.Placed(other.GetMember())
		}
	}
	return d
}

func (d *Demand) add(work *pb.Program, spec *pb.Spec) {
	constraint, _ := definition.ParseConstraint(work.GetConstraint()) // It was checked when it was applied.
	d.Programs, d.specs, d.constraints = append(d.Programs, work), append(d.specs, spec), append(d.constraints, constraint)
	d.Wants = d.Wants.Plus(fleet.Book(spec.GetNeeds()))
}

// needs are the head's.
func (d Demand) needs() *pb.Needs { return d.specs[0].GetNeeds() }

func (d Demand) ignores(p *pb.Placement) bool { return d.unit.Has(p) || d.Without.Has(p) }

// Placed counts one more of the head's like on a member, so that one Demand serves for a run of subtasks.
func (d Demand) Placed(member string) { d.replicas[member]++ }

// others is what a member has promised to everything but this unit.
func (v View) others(d Demand, member string) fleet.Bookings {
	booked := v.Doc.Ledger.Booked(member)
	if member == d.Here {
		booked = booked.Minus(d.Holds)
	}
	for _, p := range d.Without {
		booked = booked.Minus(v.Doc.Ledger.Holds(p))
	}
	return booked.Plus(d.beside)
}

// Bound returns the one member that a unit may be on and why, or "" if it is free to go anywhere.
func (v View) Bound(unit fleet.Unit) (member, why string) {
	program := v.Doc.Program(unit.Head())
	if anchor := v.Doc.Anchor(unit.Head()); anchor != nil {
		return anchor.GetMember(), "colocated with " + v.Doc.Label(anchor)
	}
	if pin := program.GetPin(); pin != "" {
		return pin, "pinned to " + pin
	}
	return "", ""
}
