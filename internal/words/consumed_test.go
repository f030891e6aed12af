package words

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestConsumedSetsUseBesideNeeds(t *testing.T) {
	result := func(seconds int, peak uint64, cpu, gpu float64) *pb.Result {
		over := durationpb.New(time.Duration(seconds) * time.Second)
		return &pb.Result{Consumed: &pb.Consumed{
			Over: over, PeakMemoryBytes: peak, CpuSeconds: cpu, GpuSeconds: &gpu, PeakGpuMemoryBytes: 2 * peak,
		}}
	}
	needs := &pb.Needs{CpuMillis: 4000, MemoryBytes: 8 << 30, Gpus: 2}
	got := Consumed([]*pb.Result{result(10, 1<<30, 10, 5), {}, result(30, 2<<30, 50, 15)}, needs)
	const want = "peak memory 2GiB (asked for 8GiB), 1.5 cores (asked for 4), 25% of its 2 GPUs with 4GiB, " +
		"in 20.0s on average for each of 2 subtasks"
	if got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
