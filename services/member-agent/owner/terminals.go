//go:build linux

package owner

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// terminals follows their access times, which the kernel moves when input is read, at most every 8 seconds.
type terminals struct {
	dev  string
	seen map[string]unix.Timespec
}

// read returns the latest input to a person's terminal that it has not told of before.
func (t *terminals) read() (latest time.Time) {
	consoles, _ := filepath.Glob(filepath.Join(t.dev, "tty[0-9]*")) // The patterns are good.
	ptys, _ := filepath.Glob(filepath.Join(t.dev, "pts", "[0-9]*"))
	seen, touched := map[string]unix.Timespec{}, map[uint64]unix.Stat_t{}
	for _, path := range append(consoles, ptys...) {
		var stat unix.Stat_t
		if unix.Stat(path, &stat) != nil {
			continue
		}
		if seen[path] = stat.Atim; t.seen[path] != stat.Atim {
			touched[stat.Rdev] = stat
		}
	}
	if t.seen = seen; len(touched) == 0 {
		return latest
	}
	// A terminal must be shown to be a person's: a guest can open one that is nobody's controlling terminal.
	processes, _ := procfs.AllProcs() // Then none is.
	for _, process := range processes {
		stat, err := process.Stat()
		terminal, ok := touched[uint64(stat.TTY)]
		if err != nil || !ok || stat.TTY == 0 || stat.Session != process.PID {
			continue
		}
		if at := time.Unix(terminal.Atim.Unix()); at.After(latest) && sees(process.PID, terminal) &&
			!proc.OfGuest(process.PID) {
			latest = at
		}
	}
	return latest
}

// sees is false for a process in a container, whose own ptys have the same numbers as the machine's.
func sees(pid int, terminal unix.Stat_t) bool {
	const consoleMajor = 4
	if unix.Major(terminal.Rdev) == consoleMajor {
		return true
	}
	mounts, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid)) // It has ended.
	device := ""
	for line := range strings.Lines(string(mounts)) {
		if fields := strings.Fields(line); len(fields) > 4 && fields[4] == "/dev/pts" {
			device = fields[2]
		}
	}
	return device == fmt.Sprintf("%d:%d", unix.Major(terminal.Dev), unix.Minor(terminal.Dev))
}
