package sched

import (
	"fmt"
	"testing"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// imaged returns a process that has a snapshot with an image, in a fleet where m1 has another C library than it.
func imaged(t *testing.T, member string) (world, fleet.Unit) {
	w := newWorld(t, "m1", "m2", "m3")
	for name, libc := range map[string]string{"m1": "other", "m2": "same", "m3": "same"} {
		w.edit(name, func(m *pb.Member) {
			m.Facts.Restoring = &pb.Restoring{Others: true, Platform: &pb.Platform{Libc: libc}}
		})
	}
	unit := w.put(&pb.Program{Name: "p"}, &pb.Spec{Migrate: pb.Migrate_MIGRATE_PROCESS}, member)
	return w, fleet.Unit{w.Doc.Placements.Edit(unit.Head(), func(p *pb.Placement) {
		p.Process, p.Snapshots = &pb.Process{Platform: &pb.Platform{Libc: "same"}}, []*pb.Snapshot{{Image: "image"}}
	})}
}

func TestThePlannerGivesAnImageOnlyToAMemberThatCanRestoreIt(t *testing.T) {
	w, unit := imaged(t, "")
	for choice := range NewPlanner(w.View).Place(w.Demand(unit), nil) {
		w.want(choice.Member, "m2")
		break
	}
}

func TestAFrozenProcessResumesFromItsSnapshotOnceItsMemberIsLost(t *testing.T) {
	w, unit := imaged(t, "m3")
	unit[0] = w.Doc.Placements.Edit(unit.Head(), func(p *pb.Placement) { p.Process.Stays = true })
	fits := func(member string) string { return fmt.Sprint(w.Fits(w.Demand(unit), w.Doc.Members.Get(member))) }
	w.want(fits("m2"), "is frozen on m3")
	w.edit("m3", func(m *pb.Member) { m.State = pb.MemberState_MEMBER_STATE_DOWN })
	w.want(fits("m2"), "<nil>")
	w.want(fits("m1"), "another build of the C library")
}
