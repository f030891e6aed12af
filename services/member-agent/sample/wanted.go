//go:build linux

package sample

import (
	"github.com/prometheus/procfs"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// Cores that are less busy than fullAbove starve nobody, so what a guest uses there is what it wants.
	fullAbove = 0.8
	// A run that has used plainlyBusy cores in its first part of a second is doing more than starting up.
	plainlyBusy = 0.3
)

// waitingThreads counts a run that is held still as one thread, since the agent does that to guests that want CPU.
func waitingThreads(found map[proc.Tag][]int, supervisor proc.Tag) map[proc.Tag]int {
	waiting := map[proc.Tag]int{}
	for tag, pids := range found {
		if !tag.Guest() || tag.Supervisor() != supervisor {
			continue
		}
		for _, pid := range pids {
			threads, _ := procfs.AllThreads(pid) // A process that has gone has none.
			for _, thread := range threads {
				switch stat, _ := thread.Stat(); stat.State {
				case "R":
					waiting[tag]++
				case "T":
					waiting[tag] = max(waiting[tag], 1)
				}
			}
		}
	}
	return waiting
}

// addWanted says what each run would use if it were not starved. A sleeper is now and then caught awake, so threads
// count only if as many were waiting at the reading before.
func addWanted(uses map[proc.Tag]*pb.GuestUse, before, now reading, cores int) {
	seen := map[proc.Tag]bool{}
	for _, t := range before.tasks {
		seen[t.tag] = true
	}
	for tag, use := range uses {
		waiting := min(before.waiting[tag], now.waiting[tag], cores)
		unsure := !seen[tag] || before.waiting == nil && now.waiting[tag] > 0
		if !unsure || use.GetCores() >= plainlyBusy {
			use.WantedCores = new(max(use.GetCores(), float64(waiting)))
		}
	}
}
