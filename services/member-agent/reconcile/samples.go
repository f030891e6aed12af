package reconcile

import (
	"cmp"
	"math"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Two samples are alike if their shares, cores and sizes differ by no more than these.
const (
	likeShare, likeCores = 0.05, 0.1
	likeBytes, likePart  = 64 * units.MiB, 50
)

// SampleFilter leaves out the samples of a quiet member that are like the last that it sent. The zero value is ready.
type SampleFilter struct {
	sent, latest *pb.Sample
	omitted      uint32
}

// Pass returns what to send for a sample. A change goes at once, after the latest that was left out, so that history
// does not date it back to the last that was sent.
func (f *SampleFilter) Pass(sample *pb.Sample, quiet bool) (send []*pb.Sample) {
	like := f.sent != nil && alike(f.sent, sample)
	if quiet && like && f.omitted < fleet.QuietBeats {
		f.latest, f.omitted = sample, f.omitted+1
		return nil
	}
	if !like && f.omitted > 0 {
		f.latest.Omitted, f.omitted, send = f.omitted-1, 0, append(send, f.latest)
	}
	sample.Omitted, *f = f.omitted, SampleFilter{sent: sample}
	return append(send, sample)
}

// alike is false while the owner is at work or has booked a reclaim, since the leader then counts the seconds.
func alike(a, b *pb.Sample) bool {
	owner := max(a.GetCpuOwner(), b.GetCpuOwner(), a.GetOwnerPressure(), b.GetOwnerPressure())
	booked := cmp.Or(a.GetReclaimedIn(), b.GetReclaimedIn(), a.GetGpusReclaimedIn(), b.GetGpusReclaimedIn()) != nil
	return owner <= fleet.CalmOwner && !booked && len(b.GetHandbacks()) == 0 &&
		near(a.GetCpuGuests(), b.GetCpuGuests(), likeShare) &&
		near(a.GetMemoryPressure(), b.GetMemoryPressure(), likeShare) &&
		nearSize(a.GetMemoryOwnerBytes(), b.GetMemoryOwnerBytes()) &&
		nearSize(a.GetMemoryGuestsBytes(), b.GetMemoryGuestsBytes()) &&
		nearSize(a.GetDiskRoomBytes(), b.GetDiskRoomBytes()) &&
		slices.EqualFunc(a.GetGuests(), b.GetGuests(), likeUse) && slices.EqualFunc(a.GetGpus(), b.GetGpus(), likeCard)
}

func likeUse(a, b *pb.GuestUse) bool {
	return a.GetDirectory() == b.GetDirectory() && (a.WantedCores == nil) == (b.WantedCores == nil) &&
		near(a.GetCores(), b.GetCores(), likeCores) && near(a.GetWantedCores(), b.GetWantedCores(), likeCores) &&
		nearSize(a.GetMemoryBytes(), b.GetMemoryBytes()) && nearSize(a.GetDiskBytes(), b.GetDiskBytes())
}

func likeCard(a, b *pb.GpuLoad) bool {
	return a.GetUuid() == b.GetUuid() && max(a.GetOwnerShare(), b.GetOwnerShare()) <= fleet.CalmOwner &&
		near(a.GetGuestsShare(), b.GetGuestsShare(), likeShare) &&
		nearSize(a.GetOwnerMemoryBytes(), b.GetOwnerMemoryBytes()) &&
		nearSize(a.GetGuestsMemoryBytes(), b.GetGuestsMemoryBytes())
}

func near(a, b, within float64) bool { return math.Abs(a-b) <= within }

func nearSize(a, b uint64) bool { return max(a, b)-min(a, b) <= max(likeBytes, min(a, b)/likePart) }
