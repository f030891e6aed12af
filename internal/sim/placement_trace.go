package sim

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// A card has a thousand bytes, so that a share is its size, and the host memory booked for parking it is lost
	// in roundingRoom.
	cardBytes, roundingRoom = 1000, units.MiB / 2
	maxNodes, maxPods       = 100_000, 2_000_000
	simUser                 = "sim"
)

// PlacementTrace is a cluster's nodes, and the pods that asked for room on them.
type PlacementTrace struct {
	Nodes []*pb.Facts
	Pods  []*pb.Needs
}

// A model's name is closed off, since the trace means whole names where a user's gpu_model means part of one.
func modelName(name string) string { return "[" + strings.TrimSpace(name) + "]" }

// Node describes a machine in a trace's terms.
func Node(cpuMillis, memoryMiB, gpus uint32, model string) *pb.Facts {
	facts := &pb.Facts{Owner: simUser, Cores: cpuMillis / 1000, MemoryBytes: uint64(memoryMiB)*units.MiB + roundingRoom}
	for i := range gpus {
		facts.Gpus = append(facts.Gpus,
			&pb.Gpu{Uuid: fmt.Sprint(i), Index: i, Model: modelName(model), MemoryBytes: cardBytes})
	}
	return facts
}

// ReadPlacementTrace reads files in the form of Alibaba's openb lists.
func ReadPlacementTrace(nodes, pods string) (trace PlacementTrace, err error) {
	if trace.Nodes, err = readNodes(nodes); err == nil {
		trace.Pods, err = readPods(pods)
	}
	return trace, err
}

func readNodes(path string) (nodes []*pb.Facts, err error) {
	t, err := openTable(path)
	if err != nil {
		return nil, err
	}
	cpu, memory, gpus, model := t.column("cpu_milli"), t.column("memory_mib"), t.column("gpu"), t.optional("model")
	for t.next() && len(nodes) <= maxNodes {
		if node := Node(uint32(t.number(cpu, 4e6)), uint32(t.number(memory, 1e9)), uint32(t.number(gpus, 64)),
			t.text(model)); len(node.GetGpus()) > 0 {
			nodes = append(nodes, node)
		}
	}
	if t.err == nil && (len(nodes) == 0 || len(nodes) > maxNodes) {
		return nil, fmt.Errorf("%s must list from 1 to %d nodes that have GPUs", path, maxNodes)
	}
	return nodes, t.err
}

func readPods(path string) (pods []*pb.Needs, err error) {
	t, err := openTable(path)
	if err != nil {
		return nil, err
	}
	cpu, memory, gpus, share, models :=
		t.column("cpu_milli"), t.column("memory_mib"), t.column("num_gpu"), t.column("gpu_milli"), t.optional("gpu_spec")
	for t.next() && len(pods) <= maxPods {
		needs := &pb.Needs{
			CpuMillis: uint32(t.number(cpu, 4e6)), MemoryBytes: uint64(t.number(memory, 1e9)) * units.MiB,
			Gpus: uint32(t.number(gpus, 64)),
		}
		if milli := uint64(t.number(share, cardBytes)); milli == 0 {
			needs.Gpus = 0
		} else if needs.GetGpus() > 0 {
			needs.GpuMemoryBytes = milli % cardBytes
		}
		if names := t.text(models); names != "" && !strings.EqualFold(names, "nan") && needs.GetGpus() > 0 {
			allowed := strings.Split(names, "|")
			for i, name := range allowed {
				allowed[i] = modelName(name)
			}
			slices.Sort(allowed)
			needs.GpuModel = strings.Join(slices.Compact(allowed), "|")
		}
		pods = append(pods, needs)
	}
	if t.err == nil && (len(pods) > maxPods ||
		!slices.ContainsFunc(pods, func(pod *pb.Needs) bool { return gpuDemand(pod) > 0 })) {
		return nil, fmt.Errorf("%s must list up to %d pods, of which some ask for a GPU", path, maxPods)
	}
	return pods, t.err
}

func gpuDemand(pod *pb.Needs) float64 {
	return float64(pod.GetGpus()) * float64(cmp.Or(pod.GetGpuMemoryBytes(), cardBytes))
}
