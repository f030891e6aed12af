package reconcile

import (
	"math"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// InFullEvery is how many samples apart the round trip is measured, and each guest's use is told whether it has changed or not.
const InFullEvery = 5

// Abridger leaves each guest's use out of the samples in which none has changed by much. It would be most of their bytes.
type Abridger struct {
	told    []*pb.GuestUse
	skipped int
}

// Abridge changes a sample that is about to be sent.
func (a *Abridger) Abridge(s *pb.Sample) {
	slices.SortFunc(s.Guests, func(a, b *pb.GuestUse) int { return strings.Compare(a.GetDirectory(), b.GetDirectory()) })
	if a.skipped++; a.skipped < InFullEvery && len(a.told) > 0 && slices.EqualFunc(a.told, s.GetGuests(), alike) {
		s.Guests, s.SameGuests = nil, true
		return
	}
	a.told, a.skipped = s.GetGuests(), 0
}

func alike(a, b *pb.GuestUse) bool {
	near := func(a, b uint64) bool { return max(a, b)-min(a, b) <= units.MiB+a/50 }
	nearCores := func(a, b float64) bool { return math.Abs(a-b) <= 0.02+a/10 }
	return a.GetDirectory() == b.GetDirectory() && nearCores(a.GetCores(), b.GetCores()) &&
		(a.WantedCores == nil) == (b.WantedCores == nil) && nearCores(a.GetWantedCores(), b.GetWantedCores()) &&
		near(a.GetMemoryBytes(), b.GetMemoryBytes()) && near(a.GetDiskBytes(), b.GetDiskBytes())
}
