//go:build linux

package warden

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

func (w *Warden) timeHandback(run *pb.Run, h *handback, now time.Duration) {
	switch still := run.GetParking().GetStill(); {
	case w.claim(run.GetLaunch().GetAllowance()) == "":
		*h = handback{}
	case still:
		w.endHandback(h, now, false)
	case h.claimedAt == 0:
		h.claimedAt = now
	}
}

func (w *Warden) endHandback(h *handback, now time.Duration, stopped bool) {
	if h.claimedAt != 0 && !h.done && len(w.handbacks) < maxHandbacks {
		w.handbacks = append(w.handbacks, &pb.Handback{Took: durationpb.New(now - h.claimedAt), Stopped: stopped})
	}
	h.done = true
}

// Handbacks returns those since the last call.
func (w *Warden) Handbacks() (handbacks []*pb.Handback) {
	w.mu.Lock()
	defer w.mu.Unlock()
	handbacks, w.handbacks = w.handbacks, nil
	return handbacks
}
