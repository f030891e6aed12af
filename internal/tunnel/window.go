package tunnel

import (
	"math"
	"time"
)

const (
	// MaxFrame bounds a frame. On a slow link, what may be cut is cut smaller, down to leastWindow.
	MaxFrame = 256 << 10
	// frameCost is added to each frame's length, so that a window also bounds the number of frames.
	frameCost = 128

	// These two are small, since dozens of senders may share a link that carries 250 KB a second.
	leastWindow, firstWindow = 4 << 10, 8 << 10

	// targetTrip is the round trip that a sender aims for. It is also about as long as a beat waits on a link that is
	// full. It is the same for everyone: if it were added to the shortest trip seen, each latecomer would take the
	// others' queue for distance, and push them aside. Only a peer that is further away than this gets more.
	targetTrip, longestTargetTrip = 300 * time.Millisecond, 1500 * time.Millisecond
	// evenShares makes small windows grow faster than large ones, so that senders on one link end up alike.
	evenShares = 1 << 10
)

// window says how much may be on its way or unread. It follows the round trip, as FAST TCP does. TCP alone would not
// do: it ends at the bus's server, which queues all that it is given and then drops a reader that is too slow.
type window struct {
	size, most float64
	shortest   time.Duration
	// frames are those that the peer has yet to take, oldest first, and bytes is their cost.
	frames []sentFrame
	bytes  int
}

type sentFrame struct {
	at   time.Time
	cost int
	// pressed is set if the window was in use. One that is not says nothing about a larger one.
	pressed bool
}

// admits lets any one frame through, however small the window.
func (w *window) admits(length int) bool {
	return w.bytes == 0 || float64(w.bytes+length+frameCost) <= w.size
}

// frameSize keeps several frames on their way at once.
func (w *window) frameSize() int { return min(max(int(w.size)/8, leastWindow), MaxFrame) }

func (w *window) add(length int, now time.Time) {
	w.bytes += length + frameCost
	w.frames = append(w.frames, sentFrame{now, length + frameCost, float64(w.bytes) >= w.size/2})
}

// acknowledge takes off the oldest frame. In one round trip the window at most doubles or halves.
func (w *window) acknowledge(now time.Time) {
	f := w.frames[0]
	w.frames, w.bytes = w.frames[1:], w.bytes-f.cost
	trip := max(now.Sub(f.at), time.Microsecond)
	if w.shortest == 0 || trip < w.shortest {
		w.shortest = trip
	}
	target := min(max(w.shortest*9/8, targetTrip), longestTargetTrip)
	gain := min(max(float64(target)/float64(trip)-1+math.Sqrt(evenShares/w.size), -0.5), 1)
	if f.pressed || gain < 0 {
		w.size = min(max(w.size+gain*float64(f.cost), leastWindow), w.most)
	}
}
