//go:build linux

// Package calibrate measures how fast this machine's cores are.
package calibrate

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	// budget is short enough to pass while an agent finds out what else its machine can do.
	budget = 15 * time.Millisecond
	// referenceRound is the time that rates 100, about that of a workstation of 2025. Kept figures count in it, so
	// neither it nor the round may change.
	referenceRound = 400 * time.Microsecond
	sorted, side   = 4096, 64
)

// Processor names the kind of this machine's cores, or returns "". The numbers tell apart the generations that a
// virtual machine gives one name.
func Processor() string {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return ""
	}
	cores, _ := fs.CPUInfo() // Then it has no name.
	if len(cores) == 0 || cores[0].ModelName == "" {
		return ""
	}
	return fmt.Sprintf("%.100s (%.8s/%.8s)", cores[0].ModelName, cores[0].CPUFamily, cores[0].Model)
}

// Cores returns the speed of one core, or 0 where the clock is too coarse to tell. It counts CPU time and keeps the
// best of many short rounds, so that other load does not show.
func Cores() uint32 {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var w workload
	best, random := budget, rand.New(rand.NewPCG(1, 1)) //nolint:gosec // Every machine is to sort the same numbers.
	for spent := time.Duration(0); spent < budget; {
		began := threadTime()
		w.round(random)
		took := threadTime() - began
		if took <= 0 {
			return 0
		}
		best, spent = min(best, took), spent+took
	}
	return uint32(math.Round(100 * float64(referenceRound) / float64(best)))
}

// workload is half branches, as in a compiler or an interpreter, and half arithmetic.
type workload struct {
	numbers    [sorted]uint32
	a, product [side][side]float64
}

func (w *workload) round(random *rand.Rand) {
	for i := range w.numbers {
		w.numbers[i] = random.Uint32()
		w.a[i/side][i%side] = float64(w.numbers[i])
	}
	slices.Sort(w.numbers[:])
	for i := range side {
		for k := range side {
			for j := range side {
				w.product[i][j] += w.a[i][k] * w.a[k][j]
			}
		}
	}
}

func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // A clock that stands still leaves the cores unmeasured.
	return time.Duration(now.Nano())
}
