package liveness

import (
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The cool thresholds lie well inside the hot ones, so a load near either does not make the flag flap.
const (
	coolShareFactor    = 1.33
	coolPressureFactor = 0.6
)

// sampleJitter keeps a sample that arrives a moment early from costing the owner a whole second more.
const sampleJitter = fleet.BeatEvery / 10

// ownerWatch is the timer behind one member's busy flag. The zero value is ready.
type ownerWatch struct {
	running bool
	since   time.Duration
}

// observe takes one sample and returns what the flag should now be. It flips after owner_for of
// unbroken hot (or cool) samples; any other sample resets the timer.
func (w *ownerWatch) observe(busy bool, sample *pb.Sample, s fleet.Settings, now time.Duration) bool {
	flipping := hot(sample, s)
	if busy {
		flipping = cool(sample, s)
	}
	if !flipping {
		*w = ownerWatch{}
		return busy
	}
	if !w.running {
		*w = ownerWatch{running: true, since: now}
	}
	if now-w.since < s.OwnerFor-sampleJitter {
		return busy
	}
	*w = ownerWatch{}
	return !busy
}

func share(sample *pb.Sample) float64 { return 1 - sched.Clamp(sample.GetCpuOwner()) }

func hot(sample *pb.Sample, s fleet.Settings) bool {
	return share(sample) < s.OwnerShare || sample.GetOwnerPressure() > s.OwnerPSI
}

// cool keeps both thresholds reachable: 1.33 times a large owner_share would be more than all the cores.
func cool(sample *pb.Sample, s fleet.Settings) bool {
	free := s.OwnerShare == 0 || share(sample) > min(coolShareFactor*s.OwnerShare, (1+s.OwnerShare)/2)
	calm := sample.GetOwnerPressure() == 0 || sample.GetOwnerPressure() < coolPressureFactor*s.OwnerPSI
	return free && calm
}
