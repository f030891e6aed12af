package fleet

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"github.com/sublet/sublet/internal/core/speed"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Set is a set of ids.
type Set map[string]struct{}

// SetOf makes a set of some ids.
func SetOf(ids []string) Set {
	s := Set{}
	for _, id := range ids {
		s.Add(id)
	}
	return s
}

// Add puts id in the set. The empty id, which stands for "none", is ignored.
func (s Set) Add(id string) {
	if id != "" {
		s[id] = struct{}{}
	}
}

func (s Set) put(id string, in bool) {
	if delete(s, id); in {
		s.Add(id)
	}
}

// Has reports whether id is in the set.
func (s Set) Has(id string) bool { _, ok := s[id]; return ok }

// Sorted returns the ids in order.
func (s Set) Sorted() []string { return slices.Sorted(maps.Keys(s)) }

// Take empties the set and returns what it held, in order.
func (s Set) Take() []string {
	ids := s.Sorted()
	clear(s)
	return ids
}

type multimap map[string]Set

// link records that id belongs under key, or no longer does.
func (m multimap) link(key, id string, linked bool) {
	switch {
	case key == "":
	case linked && m[key] == nil:
		m[key] = Set{id: {}}
	case linked:
		m[key].Add(id)
	default:
		if delete(m[key], id); len(m[key]) == 0 {
			delete(m, key)
		}
	}
}

// indexes make a pass cost in proportion to what it touches.
type indexes struct {
	doc         *Document
	onMember    multimap // placements by member
	ofProgram   multimap // placements by program
	companions  multimap // programs by the program that they colocate with
	followers   multimap // tasks that have not ended, by the same
	movesOf     multimap // moves by source and by target
	specUsers   multimap
	everywhere  Set
	background  Set // members that are up, and have that scope
	unusedSpecs Set

	// touchedPrograms holds tasks too.
	touchedPrograms Set
	touchedReplicas multimap
	touchedMembers  Set

	// speeds was surveyed under speedSettings, and is stale once a member's part in it has changed.
	speeds        *speed.Table
	speedSettings speed.Settings
	speedsStale   bool
}

// relink takes the old version of a record out of the indexes and puts the new one in.
func relink[R any](before, after *R, link func(record *R, linked bool)) {
	if before != nil {
		link(before, false)
	}
	if after != nil {
		link(after, true)
	}
}

func (x *indexes) memberChanged(before, after *pb.Member) {
	name := cmp.Or(after.GetName(), before.GetName())
	x.touchMember(name)
	x.speedsStale = x.speedsStale || !speed.Alike(before, after)
	if before.GetState() == after.GetState() && before.GetDraining() == after.GetDraining() &&
		before.GetRemoved() == after.GetRemoved() && before.GetBusy() == after.GetBusy() &&
		proto.Equal(before.GetFacts(), after.GetFacts()) {
		return
	}
	x.background.put(name, x.doc.Up(name) && !after.GetRemoved() && IsBackground(after))
	for _, p := range x.doc.On(name) {
		x.doc.Touch(p)
	}
	maps.Copy(x.touchedPrograms, x.everywhere)
}

func (x *indexes) programChanged(before, after *pb.Program) {
	relink(before, after, func(p *pb.Program, linked bool) {
		id := ProgramID(p)
		x.touchedPrograms.Add(id)
		x.useSpec(p.GetSpec(), id, linked)
		x.doc.Holdings.weigh(p.GetKeyspace(), workWeight, linked)
		if anchor := p.GetColocateWith(); anchor != "" {
			x.companions.link(Qualify(p.GetKeyspace(), anchor), id, linked)
		}
		x.everywhere.put(id, linked && p.GetEverywhere())
		for _, replica := range x.doc.Replicas(id) {
			x.touchedMembers.Add(replica.GetMember())
		}
	})
}

func (x *indexes) placementChanged(before, after *pb.Placement) {
	relink(before, after, func(p *pb.Placement, linked bool) {
		id, program := PlacementID(p), ProgramOf(p)
		x.onMember.link(p.GetMember(), id, linked)
		x.ofProgram.link(program, id, linked)
		x.useSpec(p.GetSpec(), id, linked)
		x.doc.Ledger.rebook(p, linked)
		x.touchedPrograms.Add(program)
		x.touchedReplicas.link(program, id, linked)
		maps.Copy(x.touchedPrograms, x.companions[program])
		if len(x.followers[program]) > 0 {
			for id := range x.onMember[p.GetMember()] {
				if other := x.doc.Placements.Get(id); x.followers[program].Has(ProgramOf(other)) {
					x.doc.Touch(other)
				}
			}
		}
	})
}

func (x *indexes) moveChanged(before, after *pb.Move) {
	relink(before, after, func(m *pb.Move, linked bool) {
		for _, member := range []string{m.GetFrom(), m.GetTo()} {
			x.movesOf.link(member, m.GetId(), linked)
			x.touchMember(member)
			delete(x.doc.Ledger.booked, member)
		}
		for _, leg := range m.GetLegs() {
			x.useSpec(leg.GetSourceSpec(), m.GetId(), linked)
			x.useSpec(leg.GetTargetSpec(), m.GetId(), linked)
		}
	})
}

func (x *indexes) touchMember(name string) {
	x.touchedMembers.Add(name)
	x.doc.Ledger.changed(name)
}

func (x *indexes) useSpec(spec, user string, linked bool) {
	x.specUsers.link(spec, user, linked)
	x.unusedSpecs.put(spec, len(x.specUsers[spec]) == 0)
}

// TouchedPrograms returns the programs that a change has borne on since it was last called.
func (d *Document) TouchedPrograms() []string { return d.index.touchedPrograms.Take() }

// Touch says that something outside the document bears on a placement.
func (d *Document) Touch(p *pb.Placement) {
	program := ProgramOf(p)
	d.index.touchedPrograms.Add(program)
	d.index.touchedReplicas.link(program, ReplicaID(program, p.GetIndex()), true)
}

// TouchedReplicas returns those of Replicas that a change has borne on since it was last called.
func (d *Document) TouchedReplicas(programID string) []*pb.Placement {
	defer delete(d.index.touchedReplicas, programID)
	return d.byIndex(d.index.touchedReplicas[programID])
}

// TouchedMembers returns the members whose assignment may have changed since it was last called.
func (d *Document) TouchedMembers() []string { return d.index.touchedMembers.Take() }

// On returns a member's placements.
func (d *Document) On(member string) []*pb.Placement {
	return d.Placements.pick(d.index.onMember[member].Sorted())
}

// Placed counts the placements of a program or task.
func (d *Document) Placed(id string) int { return len(d.index.ofProgram[id]) }

// Replicas returns a program's or task's placements, by index.
func (d *Document) Replicas(programID string) []*pb.Placement {
	return d.byIndex(d.index.ofProgram[programID])
}

func (d *Document) byIndex(ids Set) []*pb.Placement {
	replicas := d.Placements.pick(slices.Collect(maps.Keys(ids)))
	slices.SortFunc(replicas, func(a, b *pb.Placement) int { return cmp.Compare(a.GetIndex(), b.GetIndex()) })
	return replicas
}

// PlacedWork counts the programs and tasks that have placements.
func (d *Document) PlacedWork() int { return len(d.index.ofProgram) }

// PlacedTasks lists those tasks, in no order.
func (d *Document) PlacedTasks() iter.Seq[*pb.Task] {
	return func(yield func(*pb.Task) bool) {
		for id := range d.index.ofProgram {
			if t := d.Tasks.Get(id); t != nil && !yield(t) {
				return
			}
		}
	}
}

// EachReplica is Replicas in no order.
func (d *Document) EachReplica(programID string) iter.Seq[*pb.Placement] {
	return func(yield func(*pb.Placement) bool) {
		for id := range d.index.ofProgram[programID] {
			if !yield(d.Placements.Get(id)) {
				return
			}
		}
	}
}

// Companions returns the programs that colocate directly with this one.
func (d *Document) Companions(programID string) []*pb.Program {
	return d.Programs.pick(d.index.companions[programID].Sorted())
}

// MovesOf returns the moves that leave or arrive at a member.
func (d *Document) MovesOf(member string) []*pb.Move {
	return d.Moves.pick(d.index.movesOf[member].Sorted())
}

// Program returns the program that a placement belongs to, or the like part of its task.
func (d *Document) Program(p *pb.Placement) *pb.Program { return d.Work(ProgramOf(p)) }

// Spec returns the spec that a placement runs.
func (d *Document) Spec(p *pb.Placement) *pb.Spec { return d.Specs.Get(p.GetSpec()) }

// Mobility follows the work's current spec, since a change of mode may be what lets a placement get that spec.
func (d *Document) Mobility(p *pb.Placement) Mobility {
	return MobilityOf(d.Specs.Get(d.Program(p).GetSpec()))
}

// Speeds returns the same table for as long as its figures hold.
func (d *Document) Speeds() *speed.Table {
	if x := &d.index; x.speeds == nil || x.speedsStale || x.speedSettings != d.settings.Speed {
		x.speedsStale, x.speedSettings = false, d.settings.Speed
		if table := speed.Survey(d.Members.All(), x.speedSettings); x.speeds == nil || !table.Equal(x.speeds) {
			x.speeds = table
		}
	}
	return d.index.speeds
}

// Up reports whether a member is up.
func (d *Document) Up(member string) bool {
	return d.Members.Get(member).GetState() == pb.MemberState_MEMBER_STATE_UP
}
