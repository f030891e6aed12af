//go:build linux

package bench

import (
	"testing"

	"github.com/sublet/sublet/internal/sim/owners"
)

// BenchmarkFreeHours sums what becomes of tasks with free_hours on and off: over three seeds of modelled office hours,
// and over the five days of PlanetLab, each with a seed of its own.
func BenchmarkFreeHours(b *testing.B) {
	b.Run("office", func(b *testing.B) { freeHours(b, 24, []string{"", "", ""}) })
	b.Run("planetlab", func(b *testing.B) {
		var days []string
		for _, day := range []string{"20110303", "20110309", "20110325", "20110409", "20110412"} {
			days = append(days, trace(b, "planetlab/"+day+".csv.gz"))
		}
		freeHours(b, 48, days)
	})
}

func freeHours(b *testing.B, members int, loads []string) {
	sums := map[string]float64{"ns/op": 0}
	for i, load := range loads {
		r, err := owners.Run(b.Context(), owners.Config{Members: members, Demand: 0.25, Seed: uint64(i + 1), Load: load})
		if err != nil {
			b.Fatal(err)
		}
		sums["tasks"] += float64(r.Tasks)
		for name, o := range map[string]owners.Outcome{"on": r.Learning, "off": r.NotLearning} {
			sums[name+"-forced-moves"] += float64(o.ForcedMoves)
			sums[name+"-lost-h"] += o.LostHours
			sums[name+"-held-h"] += o.HeldHours
			sums[name+"-wait-s"] += o.MeanWaitS / float64(len(loads))
		}
	}
	for unit, sum := range sums {
		b.ReportMetric(sum, unit)
	}
}
