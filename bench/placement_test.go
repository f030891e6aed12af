//go:build linux

package bench

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/sim"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// trace finds a file of the public traces, which are not ours to ship.
func trace(b *testing.B, name string) string {
	path := filepath.Join(cmp.Or(os.Getenv("SUBLET_TRACES"), "traces"), name)
	if _, err := os.Stat(path); err != nil {
		b.Skipf("set SUBLET_TRACES to a directory that has %s", name)
	}
	return path
}

func perSecond(b *testing.B, rates []float64, target float64) {
	slices.Sort(rates)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(rates[len(rates)/2], "median/s")
	b.ReportMetric(rates[0], "worst/s")
	if target != noTarget {
		b.ReportMetric(target, "target/s")
	}
}

// BenchmarkPlaceLikeSubtasks times the search, the filter and the booking in the document.
func BenchmarkPlaceLikeSubtasks(b *testing.B) {
	const members, subtasks = 5000, 100_000
	var rates []float64
	for range 5 {
		cluster, err := sim.NewCluster(slices.Repeat([]*pb.Facts{sim.Node(32_000, 128<<10, 0, "")}, members), "fit")
		if err != nil {
			b.Fatal(err)
		}
		began := time.Now()
		if placed := cluster.Submit(&pb.Needs{CpuMillis: 1000, MemoryBytes: 1 << 30}, subtasks); placed != subtasks {
			b.Fatal("it placed", placed)
		}
		rates = append(rates, subtasks/time.Since(began).Seconds())
	}
	perSecond(b, rates, 100_000)
}

func openb(b *testing.B, variant string) sim.PlacementTrace {
	t, err := sim.ReadPlacementTrace(trace(b, "openb/openb_node_list_gpu_node.csv"),
		trace(b, "openb/openb_pod_list_"+variant+".csv.gz"))
	if err != nil {
		b.Fatal(err)
	}
	return t
}

// BenchmarkOpenb gives ten-seed means. Its rate counts only the pods that are placed, over the time that all take.
func BenchmarkOpenb(b *testing.B) {
	for _, strategy := range []string{"fit", "pack"} {
		for _, variant := range []string{"default", "cpu100", "gpushare60", "gpuspec20", "multigpu30"} {
			b.Run(strategy+"/"+variant, func(b *testing.B) {
				t := openb(b, variant)
				var rates []float64
				var at100, at130 float64
				for seed := uint64(42); seed <= 51; seed++ {
					began := time.Now()
					result, err := sim.Placement(b.Context(), t, strategy, seed)
					if err != nil {
						b.Fatal(err)
					}
					rates, at100, at130 = append(rates, float64(result.Placed)/time.Since(began).Seconds()),
						at100+result.AllocatedAt100/10, at130+result.AllocatedAt130/10
				}
				perSecond(b, rates, 10_000)
				b.ReportMetric(at100, "%-at-100")
				b.ReportMetric(at130, "%-at-130")
			})
		}
	}
}

// BenchmarkOpenbCPUOnly keeps the default list's GPU pods, and repeats its other pods until they are so many percent
// of all. It gives the means of three seeds.
func BenchmarkOpenbCPUOnly(b *testing.B) {
	for _, percent := range []int{0, 20, 25, 30, 40, 50, 60} {
		b.Run(fmt.Sprint(percent), func(b *testing.B) {
			t := openb(b, "default")
			cpuOnly := slices.DeleteFunc(slices.Clone(t.Pods), func(pod *pb.Needs) bool { return pod.GetGpus() > 0 })
			t.Pods = slices.DeleteFunc(t.Pods, func(pod *pb.Needs) bool { return pod.GetGpus() == 0 })
			for i := range len(t.Pods) * percent / (100 - percent) {
				t.Pods = append(t.Pods, cpuOnly[i%len(cpuOnly)])
			}
			b.ReportMetric(0, "ns/op")
			for _, strategy := range []string{"fit", "pack"} {
				var at130, placed float64
				for seed := uint64(42); seed <= 44; seed++ {
					result, err := sim.Placement(b.Context(), t, strategy, seed)
					if err != nil {
						b.Fatal(err)
					}
					at130, placed = at130+result.AllocatedAt130/3, placed+float64(result.Placed)/3
				}
				b.ReportMetric(at130, strategy+"-%-at-130")
				b.ReportMetric(placed, strategy+"-pods")
			}
		})
	}
}
