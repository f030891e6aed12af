//go:build linux

package enforce

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxHandbacks is more than a member has guests.
const maxHandbacks = 512

// handback times one run's giving way. Waking to save, under the same claim, is not timed again.
type handback struct {
	claimedAt time.Duration
	done      bool
}

func (e *Enforcer) timeHandback(run *pb.Run, h *handback, now time.Duration) {
	switch still := run.GetParking().GetStill(); {
	case e.claimOn(run) == "":
		*h = handback{}
	case still:
		e.endHandback(h, now, false)
	case h.claimedAt == 0:
		h.claimedAt = now
	}
}

func (e *Enforcer) endHandback(h *handback, now time.Duration, stopped bool) {
	if h.claimedAt != 0 && !h.done && len(e.handbacks) < maxHandbacks {
		e.handbacks = append(e.handbacks, &pb.Handback{Took: durationpb.New(now - h.claimedAt), Stopped: stopped})
	}
	h.done = true
}

// Handbacks returns those since the last call.
func (e *Enforcer) Handbacks() (handbacks []*pb.Handback) {
	e.mu.Lock()
	defer e.mu.Unlock()
	handbacks, e.handbacks = e.handbacks, nil
	return handbacks
}
