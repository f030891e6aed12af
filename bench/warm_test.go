//go:build linux

package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/sim"
)

// BenchmarkWarmBitcoin reports what each way of warming costs. The trace lacks the time at which each job was queued,
// which lies between its run's creation and its start, so both are replayed.
func BenchmarkWarmBitcoin(b *testing.B) {
	for _, arrival := range []string{sim.CIArrival, "started"} {
		for _, warm := range []int{1, 4, 19} {
			b.Run(fmt.Sprintf("%s/warm=%d", arrival, warm), func(b *testing.B) {
				history, err := sim.ReadCIHistory(trace(b, "ci-bitcoin/jobs.csv.gz"), arrival)
				if err != nil {
					b.Fatal(err)
				}
				result, err := sim.Warm(b.Context(), history, time.Minute, warm)
				if err != nil {
					b.Fatal(err)
				}
				b.ReportMetric(0, "ns/op")
				for name, outcome := range map[string]sim.WarmOutcome{
					"none": result.None, "fixed": result.Fixed, "forecast": result.Forecast,
				} {
					b.ReportMetric(outcome.MeanWaitS, name+"-wait-s")
					b.ReportMetric(outcome.IdleRunnerHours, name+"-idle-h")
				}
			})
		}
	}
}
