package liveness

import (
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Nearly all that a large fleet's bus carries says that nothing has changed. So a member may be told to be quiet: it
// still beats each second, and is missed as soon as ever, but most of those beats get no answer and it leaves out the
// samples that are like the last.

const (
	// crowdedFrom is the number of members at which the saving is worth a dashboard that is less lively.
	crowdedFrom = 200
	// quietFor is how much later than usual a quiet member's next sample or lease may come.
	quietFor = fleet.QuietBeats * fleet.BeatEvery
	// leastQuietLease leaves a quiet member enough of its lease to start an exclusive guest at any time.
	leastQuietLease = 5 * quietFor
)

var calmest = &pb.Sample{CpuOwner: fleet.CalmOwner, OwnerPressure: new(fleet.CalmOwner)}

func (s *Tracker) crowded() bool { return s.Doc.Members.Len() >= crowdedFrom }

// MayBeQuiet reports whether no judgement of a member hangs on the samples that it would leave out.
func (s *Tracker) MayBeQuiet(member string) bool {
	if !s.crowded() || s.view.Loads[member] == nil || s.Doc.Head.GetRestored() {
		return false
	}
	settings := s.Doc.Settings()
	return settings.Lease() >= leastQuietLease && !hot(calmest, settings) && !s.Doc.Members.Get(member).GetBusy()
}

// believedFor is how long a sample stands for a member's load.
func (s *Tracker) believedFor() time.Duration {
	if !s.crowded() {
		return loadLasts
	}
	return loadLasts + quietFor
}
