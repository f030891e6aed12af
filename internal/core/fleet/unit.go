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

// Anchor returns the placement that a replica is to be beside, or nil. For a subtask, see AnchorOn.
func (d *Document) Anchor(p *pb.Placement) *pb.Placement {
	name := d.Program(p).GetColocateWith()
	if name == "" || d.Task(p) != nil {
		return nil
	}
	if anchor := d.Placements.Get(ReplicaID(Qualify(p.GetKeyspace(), name), p.GetIndex())); !Retired(anchor) {
		return anchor
	}
	return nil
}

// A task that is colocated with a program is no part of its unit, since subtasks come and go and any replica will do.
// Its subtasks follow instead: they stop before the replica does, and carry on beside one that runs.

// AnchorOn returns the replica that a colocated task's subtasks have beside them on a member, or nil.
func (d *Document) AnchorOn(work *pb.Program, member string) (anchor *pb.Placement) {
	for id := range d.index.onMember[member] {
		p := d.Placements.Get(id)
		if p.GetProgram() == work.GetColocateWith() && p.GetKeyspace() == work.GetKeyspace() && d.Task(p) == nil &&
			(anchor == nil || p.GetIndex() < anchor.GetIndex()) {
			anchor = p
		}
	}
	return anchor
}

// FollowingTasks returns the tasks that are colocated with a program, and have not ended.
func (d *Document) FollowingTasks(programID string) []*pb.Task {
	if len(d.index.followers[programID]) == 0 {
		return nil
	}
	return d.Tasks.pick(d.index.followers[programID].Sorted())
}

// Followers returns the subtasks beside a replica whose guests may be running.
func (d *Document) Followers(anchor *pb.Placement) (subtasks []*pb.Placement) {
	for _, t := range d.FollowingTasks(ProgramOf(anchor)) {
		if d.AnchorOn(t.GetWork(), anchor.GetMember()).GetIndex() != anchor.GetIndex() {
			continue
		}
		for _, p := range d.On(anchor.GetMember()) {
			if ProgramOf(p) == TaskID(t) && p.GetState() != pb.PlacementState_PLACEMENT_STATE_STOPPED {
				subtasks = append(subtasks, p)
			}
		}
	}
	return subtasks
}

// SharesNetwork reports whether a replica has other guests in its network, and so cannot be dumped alone.
func (d *Document) SharesNetwork(p *pb.Placement) bool {
	return len(d.UnitOf(p)) > 1 || len(d.Followers(p)) > 0
}

// CanFollow reports whether a subtask may be stopped, to carry on beside its anchor elsewhere.
func (d *Document) CanFollow(p *pb.Placement) bool {
	can := d.Mobility(p)
	return can.Movable && can.Resumable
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
