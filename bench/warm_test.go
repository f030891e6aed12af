//go:build linux

package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/sim"
)

// BenchmarkWarmBitcoin reports, for the second half of the trace, the forecast's mean wait and its idle hours as a part
// of those of a fixed pool with the same wait. The trace lacks the time at which each job was queued, which lies
// between its run's creation and its start, so both are replayed.
func BenchmarkWarmBitcoin(b *testing.B) {
	for _, arrival := range []string{sim.CIArrival, "started"} {
		b.Run(arrival, func(b *testing.B) {
			history, err := sim.ReadCIHistory(trace(b, "ci-bitcoin/jobs.csv.gz"), arrival)
			if err != nil {
				b.Fatal(err)
			}
			result, err := sim.Warm(b.Context(), history, sim.WarmConfig{ColdStart: time.Minute, Skip: 339 * time.Hour})
			if err != nil {
				b.Fatal(err)
			}
			b.ReportMetric(0, "ns/op")
			for _, p := range result.Curve.Forecast {
				b.ReportMetric(p.MeanWaitS, fmt.Sprintf("warm%02d-wait-s", p.Warm))
				if fixed, ok := result.FixedIdleAt(p.MeanWaitS); ok {
					b.ReportMetric(p.IdleRunnerHours/fixed, fmt.Sprintf("warm%02d-of-fixed-idle", p.Warm))
				}
			}
		})
	}
}
