package sim

import (
	"slices"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestFitWastesLessThanTheOthersOnAMadeUpMix(t *testing.T) {
	trace := PlacementTrace{
		Nodes: slices.Concat(slices.Repeat([]*pb.Facts{Node(48_000, 200_000, 4, "A")}, 60),
			slices.Repeat([]*pb.Facts{Node(16_000, 100_000, 2, "B")}, 40)),
	}
	for _, share := range []uint64{0, 0, 200, 300, 450, 550, 700} {
		trace.Pods = append(trace.Pods, &pb.Needs{CpuMillis: 4000, MemoryBytes: 8 << 30, Gpus: 1, GpuMemoryBytes: share})
	}
	trace.Pods = append(trace.Pods, &pb.Needs{CpuMillis: 12_000},
		&pb.Needs{CpuMillis: 6000, Gpus: 1, GpuModel: modelName("B")})
	allocated := map[string]float64{}
	for _, strategy := range []string{"fit", "pack", "spread"} {
		for seed := range uint64(5) {
			result, err := Placement(t.Context(), trace, strategy, seed)
			if err != nil || result.AllocatedAt100 > result.AllocatedAt130 || result.AllocatedAt130 > 100 {
				t.Fatal(result, err)
			}
			allocated[strategy] += result.AllocatedAt130 / 5
		}
	}
	if t.Log(allocated); allocated["fit"] <= max(allocated["pack"], allocated["spread"]) {
		t.Error("fit allocated no more")
	}
}

func TestAScanInPartsChoosesAsAWholeOneWould(t *testing.T) {
	nodes := slices.Repeat([]*pb.Facts{Node(8000, 1000, 0, "")}, 9000)
	nodes[8999] = Node(2000, 1000, 0, "")
	cluster, err := NewCluster(nodes, "pack")
	if err != nil || cluster.Submit(&pb.Needs{CpuMillis: 2000}, 2) != 2 {
		t.Fatal(err)
	}
	if all := cluster.view.Doc.Placements.All(); all[0].GetMember() != "n008999" || all[1].GetMember() != "n000000" {
		t.Error(all)
	}
}

func TestFitKeepsItsLeadWhereMostWorkWantsNoGPU(t *testing.T) {
	trace := PlacementTrace{Nodes: slices.Repeat([]*pb.Facts{Node(64_000, 400_000, 4, "A")}, 100)}
	for _, cores := range []uint32{2, 6, 10} {
		trace.Pods = append(trace.Pods,
			&pb.Needs{CpuMillis: cores * 1000, Gpus: 1}, &pb.Needs{CpuMillis: cores*1000 + 9000})
	}
	allocated := func(strategy string) float64 {
		result, err := Placement(t.Context(), trace, strategy, 1)
		if err != nil {
			t.Fatal(err)
		}
		return result.AllocatedAt130
	}
	if fit, pack := allocated("fit"), allocated("pack"); fit < pack+3 {
		t.Errorf("fit allocated %g%%, and pack %g%%", fit, pack)
	}
}
