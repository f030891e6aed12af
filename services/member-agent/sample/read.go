//go:build linux

package sample

import (
	"slices"
	"time"

	"github.com/prometheus/procfs"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// reading is the machine's counters at one moment. Times are in seconds.
type reading struct {
	at time.Duration
	// busy and total are the lent cores' time.
	busy, total float64
	// stalled has each resource's pressure total, where the kernel has PSI.
	stalled                      map[string]float64
	memoryTotal, memoryAvailable uint64
	tasks                        map[taskID]task
	// waiting counts each run's threads that want a core. It is taken only while the lent cores are full.
	waiting map[proc.Tag]int
	// doubled is the memory that each run's tasks count more than once.
	doubled map[proc.Tag]uint64
}

// taskID tells a process or thread from a later one with the same number.
type taskID struct {
	id      int
	started uint64
}

// task is a tagged process, or one thread of one of sublet's own services.
type task struct {
	tag proc.Tag
	// reaped is the time of the children that it has waited for.
	own, reaped float64
	// onLent is the part of its time that is taken to be on the lent cores.
	onLent float64
	memory uint64
}

// ticksPerSecond is USER_HZ, which is the same on every architecture that Go supports.
const ticksPerSecond = 100

func (s *Sampler) read(supervisor proc.Tag) (reading, error) {
	r := reading{at: proc.Now(), stalled: map[string]float64{}, tasks: map[taskID]task{}}
	stat, err := s.fs.Stat()
	if err != nil {
		return r, err
	}
	for _, cpu := range s.cpus {
		// Interrupts and time stolen by a hypervisor are nobody's use.
		t := stat.CPU[int64(cpu)]
		busy := t.User + t.Nice + t.System
		r.busy, r.total = r.busy+busy, r.total+busy+t.Idle+t.Iowait+t.IRQ+t.SoftIRQ+t.Steal
	}
	calm := r.busy-s.last.busy <= fleet.CalmOwner*(r.total-s.last.total)
	if s.NoGuests && calm && s.mayReuse > 0 {
		s.mayReuse--
		r.tasks, r.doubled = s.last.tasks, s.last.doubled
	} else if err := s.readProcesses(&r, supervisor, len(s.cpus) >= len(stat.CPU)); err != nil {
		return r, err
	}
	for _, resource := range []string{"cpu", "memory", "io"} {
		if psi, err := s.fs.PSIStatsForResource(resource); err == nil && psi.Some != nil {
			r.stalled[resource] = float64(psi.Some.Total) / 1e6
		}
	}
	memory, err := s.fs.Meminfo()
	if err == nil && memory.MemTotalBytes != nil && memory.MemAvailableBytes != nil {
		r.memoryTotal, r.memoryAvailable = *memory.MemTotalBytes, *memory.MemAvailableBytes
	}
	return r, err
}

// readProcesses is most of what a reading costs.
func (s *Sampler) readProcesses(r *reading, supervisor proc.Tag, allLent bool) error {
	if s.mayReuse = 0; s.NoGuests {
		s.mayReuse = fleet.QuietBeats
	}
	found, err := s.finder.Find()
	if err != nil {
		return err
	}
	for tag, pids := range found {
		for _, pid := range pids {
			s.readProcess(tag, pid, allLent, r.tasks)
		}
		if tag.Guest() && tag.Supervisor() == supervisor {
			// No process of the run need have these mapped, so they stand as a task of their own.
			if files, _ := proc.SharedFiles(pids); files > 0 {
				r.tasks[taskID{id: pids[0]}] = task{tag: tag, memory: files}
			}
		}
	}
	if s.last.tasks != nil && r.busy-s.last.busy >= fullAbove*(r.total-s.last.total) {
		r.waiting = waitingThreads(found, supervisor)
	}
	r.doubled = s.doubled(found, *r)
	return nil
}

// readProcess skips whatever ends while it is being read.
func (s *Sampler) readProcess(tag proc.Tag, pid int, allLent bool, tasks map[taskID]task) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return
	}
	stat, errStat := process.Stat()
	statm, errStatm := process.Statm()
	if errStat != nil || errStatm != nil {
		return
	}
	// Pages backed by files count as available memory already.
	memory := (statm.Resident - min(statm.Resident, statm.Shared)) * s.pageBytes
	if tag != proc.Own {
		allowed := proc.Affinity(pid)
		lent := slices.DeleteFunc(slices.Clone(allowed), func(cpu int) bool { return !slices.Contains(s.cpus, cpu) })
		tasks[taskID{pid, stat.Starttime}] = task{
			tag, stat.CPUTime(), float64(stat.CUTime+stat.CSTime) / ticksPerSecond,
			float64(len(lent)) / float64(max(len(allowed), 1)), memory,
		}
		return
	}
	if allLent {
		// The negative id keeps it apart from its first thread, should a core come online.
		tasks[taskID{-pid, stat.Starttime}] = task{tag: tag, own: stat.CPUTime(), onLent: 1, memory: memory}
		return
	}
	// sublet's services run on any core, so each thread's time goes to the core that it last ran on.
	threads, _ := procfs.AllThreads(pid)
	for _, thread := range threads {
		stat, err := thread.Stat()
		if err != nil {
			continue
		}
		t := task{tag: tag, own: stat.CPUTime(), memory: memory}
		if memory = 0; slices.Contains(s.cpus, int(stat.Processor)) {
			t.onLent = 1
		}
		tasks[taskID{thread.PID, stat.Starttime}] = t
	}
}
