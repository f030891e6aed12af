package sched

import (
	"testing"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestNothingIsStoppedForDiskThatItWouldKeep(t *testing.T) {
	w := newWorld(t, "m1")
	w.load("m1", &pb.Sample{DiskRoomBytes: 10 * gib})
	running := w.put(&pb.Program{Name: "running"}, &pb.Spec{Needs: &pb.Needs{CpuMillis: 3000, DiskBytes: 6 * gib}}, "m1")
	enough := func(name string, needs *pb.Needs) bool {
		_, enough := w.On(w.Demand(w.put(&pb.Program{Name: name}, &pb.Spec{Needs: needs}, "")),
			w.Doc.Members.Get("m1")).Victims(running)
		return enough
	}
	if !enough("cores", &pb.Needs{CpuMillis: 3000, DiskBytes: 4 * gib}) {
		t.Error("stopping it frees no cores")
	}
	if enough("disk", &pb.Needs{DiskBytes: 6 * gib}) {
		t.Error("stopping it frees the disk of a directory that is kept")
	}
	running = fleet.Unit{w.Doc.Placements.Edit(running.Head(), func(p *pb.Placement) { p.Halt = pb.Halt_HALT_CANCELLED })}
	if !enough("later", &pb.Needs{DiskBytes: 6 * gib}) {
		t.Error("it is cancelled, and keeps its disk")
	}
}
