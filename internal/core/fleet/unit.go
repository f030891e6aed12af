package fleet

import (
	"slices"
	"strconv"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Unit is placements that stay together: a head, then its companions, each after its own anchor.
// Replica i of a companion goes with replica i of its anchor.
type Unit []*pb.Placement

// Head is the placement that the others follow.
func (u Unit) Head() *pb.Placement { return u[0] }

// Has reports whether a placement is one of the unit's, in any version.
func (u Unit) Has(p *pb.Placement) bool {
	return slices.ContainsFunc(u, func(o *pb.Placement) bool {
		return o.GetIndex() == p.GetIndex() && o.GetProgram() == p.GetProgram() && o.GetKeyspace() == p.GetKeyspace()
	})
}

// Programs returns the names of the unit's programs.
func (u Unit) Programs() []string {
	names := make([]string, len(u))
	for i, p := range u {
		names[i] = p.GetProgram()
	}
	return names
}

// Moving reports whether any of the unit is in a move.
func (u Unit) Moving() bool {
	return slices.ContainsFunc(u, func(p *pb.Placement) bool { return p.GetMove() != "" })
}

// Retired reports whether a placement is on its way out.
func Retired(p *pb.Placement) bool { return p.GetHalt() == pb.Halt_HALT_RETIRED }

// Anchor returns the placement that p is to be beside, or nil.
func (d *Document) Anchor(p *pb.Placement) *pb.Placement {
	name := d.Program(p).GetColocateWith()
	if name == "" {
		return nil
	}
	if anchor := d.Placements.Get(ReplicaID(Qualify(p.GetKeyspace(), name), p.GetIndex())); !Retired(anchor) {
		return anchor
	}
	return nil
}

// UnitOf returns the unit that p is in: whatever is linked to it by colocation and is on the
// same member. Placements that wait for a member form units in the same way.
func (d *Document) UnitOf(p *pb.Placement) Unit {
	for anchor := d.Anchor(p); anchor != nil && anchor.GetMember() == p.GetMember(); anchor = d.Anchor(p) {
		p = anchor
	}
	unit := Unit{p}
	for i := 0; i < len(unit); i++ {
		for _, companion := range d.Companions(ProgramOf(unit[i])) {
			c := d.Placements.Get(ReplicaID(ProgramID(companion), p.GetIndex()))
			if c != nil && !Retired(c) && c.GetMember() == p.GetMember() {
				unit = append(unit, c)
			}
		}
	}
	return unit
}

// Rooted returns the first program in the unit that may not be moved, or "".
func (d *Document) Rooted(u Unit) string {
	for _, p := range u {
		if !d.Mobility(p).Movable || d.Program(p).GetEverywhere() {
			return p.GetProgram()
		}
	}
	return ""
}

// Label is how people name a placement: NAME, or NAME/INDEX where there are several.
func (d *Document) Label(p *pb.Placement) string {
	several := d.Program(p).GetReplicas() > 1 || d.Program(p).GetEverywhere()
	if t := d.Task(p); t != nil {
		several = t.GetStage() == WorkStage && Fans(d.Step(t))
	}
	if p.GetIndex() == 0 && !several {
		return p.GetProgram()
	}
	return p.GetProgram() + "/" + strconv.FormatUint(uint64(p.GetIndex()), 10)
}
