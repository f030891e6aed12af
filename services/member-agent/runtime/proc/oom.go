//go:build linux

package proc

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// OOMKills counts the processes of a cgroup that the kernel has killed for want of memory, whoever's limit was hit.
func OOMKills(cgroup string) (kills uint64, counted bool) {
	for _, file := range []string{"memory.oom_control", "memory.events"} {
		text, _ := os.ReadFile(filepath.Join(cgroup, file)) // Each version has one of the two.
		if _, rest, found := strings.Cut(string(text), "\noom_kill "); found {
			_, err := fmt.Sscan(rest, &kills)
			return kills, err == nil
		}
	}
	return 0, false
}

// OnOOM calls notify whenever a cgroup is about to lose a process for want of memory, until it is dissolved.
// Only v1 has this, and only v1 needs it: v2 kills the whole cgroup by itself.
func OnOOM(cgroup string, notify func()) {
	control, err := os.Open(filepath.Join(cgroup, "memory.oom_control"))
	if err != nil {
		return
	}
	defer control.Close()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return
	}
	events := os.NewFile(uintptr(fd), "eventfd")
	if write(filepath.Join(cgroup, "cgroup.event_control"), fmt.Sprint(fd, " ", control.Fd())) != nil {
		_ = events.Close() // The kill is still found by its count.
		return
	}
	go func() {
		defer events.Close()
		for {
			// The cgroup's removal is an event too.
			if _, err := events.Read(make([]byte, 8)); err != nil || unix.Access(cgroup, unix.F_OK) != nil {
				return
			}
			notify()
		}
	}()
}

// leastVictim is less than the kernel's victim holds, and more than most processes that end by themselves.
const leastVictim = 48 << 20

// OOMWatch finds the runs that lose a process to the kernel while they are in this process's own cgroup.
//
// Without privilege the kernel tells only how many it has killed there. They are guests, which die first, and it takes
// the largest. So the victim is a process that is still dying, or else the largest that has gone since the last look.
type OOMWatch struct {
	cgroup string
	kills  uint64
	last   map[int]footprint
}

// footprint is a process's resident memory, and all that the children which it has reaped ever touched.
type footprint struct {
	tag         Tag
	own, reaped uint64
}

// NewOOMWatch counts from now.
func NewOOMWatch() *OOMWatch {
	for _, c := range ownCgroups() {
		// Where the controller is not on, or in a container, the count is further up.
		for _, dir := range c.dirs("memory") {
			if kills, counted := OOMKills(dir); counted {
				return &OOMWatch{cgroup: dir, kills: kills}
			}
		}
	}
	return &OOMWatch{}
}

// Risen reports whether there has been a kill since the last look.
func (w *OOMWatch) Risen() bool { return w.count() > w.kills }

func (w *OOMWatch) count() (kills uint64) {
	if w.cgroup != "" {
		kills, _ = OOMKills(w.cgroup)
	}
	return kills
}

// Look returns the runs that have had a process killed since the last look. They may be another supervisor's.
// peaks has the most memory that any process had in each run whose first process has been reaped since then.
func (w *OOMWatch) Look(find func() map[Tag][]int, peaks map[Tag]uint64) (victims []Tag) {
	// The count comes first, so that every kill in it shows among the processes.
	kills, before := w.count(), w.last
	news, now := int(kills-min(kills, w.kills)), footprints(find())
	if w.kills, w.last = kills, now; news == 0 {
		return nil
	}
	losses := lossesOf(before, now, peaks)
	for pid, f := range now {
		if dying(pid) {
			losses[f.tag] = ^uint64(0)
		}
	}
	return largestLosses(losses, news)
}

func footprints(found map[Tag][]int) map[int]footprint {
	all := map[int]footprint{}
	for tag, pids := range found {
		for _, pid := range pids {
			if process, err := procfs.NewProc(pid); err == nil && tag.Guest() {
				stat, _ := process.Stat() // A process that has gone holds nothing.
				all[pid] = footprint{tag, uint64(stat.ResidentMemory()), uint64(stat.CMinFlt) * uint64(os.Getpagesize())}
			}
		}
	}
	return all
}

// dying reports whether a process has been sent SIGKILL, which shows until it is reaped.
func dying(pid int) bool {
	return has(mask(Status(pid)["ShdPnd"]), syscall.SIGKILL)
}

// lossesOf sizes the largest process that each run has lost. One that lived only between two looks shows in its parent.
func lossesOf(before, now map[int]footprint, peaks map[Tag]uint64) map[Tag]uint64 {
	losses := map[Tag]uint64{}
	maps.Copy(losses, peaks)
	for pid, f := range before {
		if now[pid].own == 0 {
			losses[f.tag] = max(losses[f.tag], f.own)
		}
	}
	for pid, f := range now {
		losses[f.tag] = max(losses[f.tag], f.reaped-min(f.reaped, before[pid].reaped))
	}
	return losses
}

func largestLosses(losses map[Tag]uint64, most int) []Tag {
	maps.DeleteFunc(losses, func(_ Tag, bytes uint64) bool { return bytes < leastVictim })
	tags := slices.SortedFunc(maps.Keys(losses), func(a, b Tag) int { return cmp.Compare(losses[b], losses[a]) })
	return tags[:min(most, len(tags))]
}
