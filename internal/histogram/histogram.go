// Package histogram counts durations in a form that can be sent and stored, which those of Prometheus's client cannot.
package histogram

import (
	"slices"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Brief is for what takes from a millisecond to a minute.
func Brief() *pb.Histogram {
	return within(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
}

// Long is for what takes up to days.
func Long() *pb.Histogram {
	return within(0.1, 1, 5, 15, 60, 300, 900, 3600, 4*3600, 12*3600, 24*3600, 72*3600)
}

func within(bounds ...float64) *pb.Histogram {
	return &pb.Histogram{Bounds: bounds, Counts: make([]uint64, len(bounds)+1)}
}

// Observe counts one duration. A negative one, from a clock that was set back, counts as none.
func Observe(h *pb.Histogram, d time.Duration) {
	seconds := max(d, 0).Seconds()
	if i, _ := slices.BinarySearch(h.GetBounds(), seconds); i < len(h.GetCounts()) {
		h.Counts[i]++
		h.Sum += seconds
	}
}

// Cumulative returns the count, and how many are at most each bound.
func Cumulative(h *pb.Histogram) (count uint64, upTo map[float64]uint64) {
	upTo = map[float64]uint64{}
	for i, n := range h.GetCounts() {
		if count += n; i < len(h.GetBounds()) {
			upTo[h.GetBounds()[i]] = count
		}
	}
	return count, upTo
}
