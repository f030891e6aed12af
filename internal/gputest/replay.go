//go:build linux

package gputest

import (
	"fmt"
	"strings"
	"time"
)

// ReplayFrom has a card play the Recording from an offset on, in real time, with two live processes in its roles.
// They still vanish when they die or are parked, and have no samples while locked.
func (m *Machine) ReplayFrom(offset time.Duration, card, guestPID, ownerPID int) {
	m.t.Helper()
	m.enrol(guestPID)
	m.enrol(ownerPID)
	var lines strings.Builder
	cast, frames := map[int]int{RecordedGuest: guestPID, RecordedOwner: ownerPID}, Recording()
	began := time.Now().Add(-offset)
	for _, f := range frames {
		mib, named, percent := map[int]int{}, 0, 0
		for _, p := range f.Processes {
			mib[p.PID] = p.MiB
		}
		for _, s := range f.Samples {
			named, percent = cast[s.PID], s.Percent
		}
		fmt.Fprintln(&lines, began.Add(f.At()).UnixMicro(), f.Percent, guestPID, mib[RecordedGuest], ownerPID,
			mib[RecordedOwner], named, percent)
	}
	m.must(write(m.path("replay", card), lines.String()))
}
