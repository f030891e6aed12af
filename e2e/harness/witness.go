//go:build linux

package harness

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

// Sighting is one line of the test guest's witness file.
type Sighting struct {
	// What is started, spinning, stopping, saved, overlap or broken.
	What, Name, Member string
	Attempt            uint32
	PID                int
	Count              uint64
	// At is on the machine's monotonic clock. For stopping, it is the time of the last tick.
	At time.Duration
}

// Witnessed returns the test guests' lines of these kinds, or of all kinds, in order.
func (f *Fleet) Witnessed(kinds ...string) []Sighting {
	f.t.Helper()
	text, _ := os.ReadFile(f.Path("witness")) // No guest has started yet.
	var sightings []Sighting
	for line := range strings.Lines(string(text[:strings.LastIndexByte(string(text), '\n')+1])) {
		var s Sighting
		_, err := fmt.Sscan(line, &s.What, &s.Name, &s.Member, &s.Attempt, &s.PID, &s.Count, &s.At)
		f.Must(err)
		if len(kinds) == 0 || slices.Contains(kinds, s.What) {
			sightings = append(sightings, s)
		}
	}
	return sightings
}

// AwaitSighting waits for the nth line of a kind, counting from 1.
func (f *Fleet) AwaitSighting(kind string, nth int) Sighting {
	f.t.Helper()
	f.Await(fmt.Sprintf("sighting %d of %q", nth, kind), func() bool { return len(f.Witnessed(kind)) >= nth })
	return f.Witnessed(kind)[nth-1]
}
