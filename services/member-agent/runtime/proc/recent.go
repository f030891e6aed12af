//go:build linux

package proc

import (
	"bytes"
	"os"
	"strconv"
	"sync"
	"time"
)

const (
	// recentFor is far less than process ids take to come round.
	recentFor = 250 * time.Millisecond
	// maxRecent is as many ids as are quicker to ask about than /proc is to list.
	maxRecent = 256
)

// lastID is kept open, and is nil where the kernel has no such file.
var lastID = sync.OnceValue(func() *os.File {
	f, _ := os.Open("/proc/sys/kernel/ns_last_pid")
	return f
})

func lastPID() int {
	var text [16]byte
	n, _ := lastID().ReadAt(text[:], 0) // With no number in it, the answer is 0.
	pid, _ := strconv.Atoi(string(bytes.TrimSpace(text[:n])))
	return pid
}

// SurelyAlone reports that a process which was brief has left nothing with its tag, without a search of the machine.
// Whatever it started has a later id. False means that only a search can tell.
func SurelyAlone(first int, tag Tag, age time.Duration) bool {
	// Going round again catches a process that forks and exits between two questions.
	for asked := first; first != 0 && age < recentFor; {
		last := lastPID()
		if last == asked {
			return true
		}
		if last < asked || last-first > maxRecent {
			return false
		}
		for ; asked < last; asked++ {
			if has, _ := tagOf(asked + 1); has == tag {
				return false
			}
		}
	}
	return false
}
