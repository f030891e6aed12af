//go:build linux

package proc

import (
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// maxAncestors ends a walk that ids changing hands have made circular.
const maxAncestors = 4096

func statOf(pid int) (procfs.ProcStat, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return process.Stat()
}

// Birth tells a living process from all others that have had its id, in any boot.
// It is "" for one that has ended or cannot be seen.
func Birth(pid int) string {
	// While a thread other than the first calls exec, one look may find only the dead first.
	for range 2 {
		if stat, err := statOf(pid); err == nil && Living(pid) {
			return fmt.Sprintf("%s/%d", BootID(), stat.Starttime)
		}
	}
	return ""
}

// OfGuest reports whether a process is a guest's, or has ended and so might have been.
// An unconfined guest can take its tag off, but it stays below its supervisor, which adopts orphans.
func OfGuest(pid int) bool {
	birth := Birth(pid)
	for at, steps := pid, 0; at > 0; steps++ {
		if tag, _ := tagOf(at); tag != 0 && tag != Own || steps == maxAncestors {
			return true
		}
		if stat, err := statOf(at); err == nil {
			at = stat.PPID
		} else if at != pid && errors.Is(unix.Kill(at, 0), unix.ESRCH) {
			at = pid // That ancestor has just ended, and handed its children on.
		} else {
			break // /proc hides other accounts' processes.
		}
	}
	return birth == "" || Birth(pid) != birth
}

// Named returns a process's short name and when it started. The time is zero for one that cannot be seen.
func Named(pid int) (name string, started time.Time) {
	stat, err := statOf(pid)
	if err != nil {
		return "", time.Time{}
	}
	seconds, err := stat.StartTime()
	if err != nil {
		return "", time.Time{}
	}
	return stat.Comm, time.UnixMilli(int64(seconds * 1000))
}
