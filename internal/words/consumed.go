package words

import (
	"fmt"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// RunTime is exact enough to compare trials by.
func RunTime(d time.Duration) string {
	if d < time.Minute {
		return fmt.Sprintf("%.1fs", d.Seconds())
	}
	return units.Seconds(d)
}

// Consumed says what some subtasks used beside what each asked for, or is "" if none was measured. Of several it gives
// the highest peak and the mean use.
func Consumed(results []*pb.Result, needs *pb.Needs) string {
	var count int
	var seconds, cpu, gpu, gpuOver float64
	var peak, gpuPeak uint64
	for _, r := range results {
		c := r.GetConsumed()
		over := c.GetOver().AsDuration().Seconds()
		if over <= 0 {
			continue
		}
		count, seconds, cpu = count+1, seconds+over, cpu+c.GetCpuSeconds()
		if peak, gpuPeak = max(peak, c.GetPeakMemoryBytes()), max(gpuPeak, c.GetPeakGpuMemoryBytes()); c.GpuSeconds != nil {
			gpu, gpuOver = gpu+c.GetGpuSeconds(), gpuOver+over
		}
	}
	if count == 0 {
		return ""
	}
	asked := func(named bool, amount string) string {
		if named {
			return " (asked for " + amount + ")"
		}
		return ""
	}
	memory := "too small to measure"
	if peak > 0 {
		memory = roughSize(peak)
	}
	// The CPU time includes that of a run's launch, which would be many cores over a few milliseconds.
	const shortest = 0.1
	cores := cpu / max(seconds, shortest*float64(count))
	text := fmt.Sprintf("peak memory %s%s, %.1f cores%s",
		memory, asked(needs.GetMemoryBytes() > 0, units.Size(needs.GetMemoryBytes())),
		cores, asked(fleet.NamesCores(&pb.Spec{Needs: needs}), units.Cores(needs.GetCpuMillis())))
	if cards := needs.GetGpus(); cards > 0 && gpuOver > 0 {
		text += fmt.Sprintf(", %.0f%% of its %s with %s%s", 100*gpu/gpuOver/float64(cards), units.Count(cards, "GPU"),
			roughSize(gpuPeak), asked(needs.GetGpuMemoryBytes() > 0, units.Size(needs.GetGpuMemoryBytes())))
	}
	ran := RunTime(time.Duration(seconds / float64(count) * float64(time.Second)))
	if count > 1 {
		return fmt.Sprintf("%s, in %s on average for each of %d subtasks", text, ran, count)
	}
	return text + ", in " + ran
}

func roughSize(bytes uint64) string {
	return units.Size((bytes + units.MiB - 1) / units.MiB * units.MiB)
}
