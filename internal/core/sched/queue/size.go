package queue

import (
	"math"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/plugin"
)

const (
	// A task that is expected to take longest, or names no time, gets no head start for its length.
	longest = 7 * 24 * time.Hour
	// pile is how many waiting tasks make a user's further ones count as a sweep.
	pile = 32
)

// size gives a head start to a short task, which would gain most by it, and to a wide one,
// which would otherwise wait longest. A sweep is neither, however brief its parts, so only a first start gets one.
type size struct {
	plugin.Base
	settings fleet.QueueSettings
	waiting  map[string]int
}

func (s *size) Enter(t *plugin.Task, from, to Stage) {
	if to == Sched {
		s.waiting[t.User]++
	}
	if from == Sched {
		if s.waiting[t.User]--; s.waiting[t.User] == 0 {
			delete(s.waiting, t.User)
		}
	}
}

func (s *size) Precedence(t *plugin.Task) (hours float64, _ error) {
	if t.Started || s.waiting[t.User] >= pile {
		return 0, nil
	}
	if t.Time > 0 {
		hours = s.settings.Length.Hours() * max(math.Log2(float64(longest)/float64(t.Predicted)), 0)
	}
	return hours + s.settings.Width.Hours()*min(t.Width, 1), nil
}
