package gpu

import (
	"slices"
	"time"
)

const (
	window      = 3 * time.Second
	sampleEvery = 200 * time.Millisecond
)

// Shares averages one card's samples. When several processes are busy a sample names only one of them,
// so no single sample says who has how much. The zero value is ready.
type Shares struct {
	spans               []span
	lastRead, lastHeard time.Duration
	begun               bool
}

type span struct {
	from, to time.Duration
	uses     []Use
}

// Add takes every reading of the card, those without samples too. at is on any clock that never goes back.
func (s *Shares) Add(at time.Duration, r Reading) {
	if !s.begun {
		s.begun, s.lastRead, s.lastHeard = true, at, at-sampleEvery
	}
	if len(r.Samples) > 0 {
		// A sample speaks for the time since the one before, unless a silence lay between.
		s.spans = append(s.spans, span{max(s.lastHeard, s.lastRead-sampleEvery), at, slices.Clone(r.Samples)})
		s.lastHeard = at
	}
	s.lastRead = at
	s.spans = slices.DeleteFunc(s.spans, func(old span) bool { return old.to <= at-window })
}

// Of is the mean share, from 0 to 1, that some processes had over the three seconds before the last reading.
func (s *Shares) Of(which func(pid int) bool) float64 {
	var busy float64
	for _, span := range s.spans {
		var share float64
		for _, use := range span.uses {
			if which(use.PID) {
				share += use.Share
			}
		}
		busy += min(share, 1) * (span.to - max(span.from, s.lastRead-window)).Seconds()
	}
	return min(busy/window.Seconds(), 1)
}
