//go:build linux

package enforce

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/procfs"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// The owner keeps a twentieth of the memory, up to maxMemoryFloor.
	memoryFloorShare, maxMemoryFloor = 20, 4 * units.GiB
	// worthEvicting spares guests whose leaving would help nobody.
	worthEvicting = 16 * units.MiB
)

// Shortages measures memory, threads and disk, and says which guests have to give way when one of them runs short.
type Shortages struct {
	Config
	// review has the enforcer look at every run.
	review func()
	finder proc.Finder

	mu       sync.Mutex
	measured measurement
	// evicted holds the directories whose guests have given way to a shortage that lasts.
	evicted map[string]eviction
	// stoppedForDisk holds those that have ever done so for disk, and overDisk the users who may start nothing.
	stoppedForDisk map[string]bool
	overDisk       fleet.Set
}

// hold says which shortage keeps a user's guest out of a directory.
func (sh *Shortages) hold(directory, user string) reconcile.Hold {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if ev, ok := sh.evicted[directory]; ok {
		return reconcile.Hold{Kind: reconcile.Evicted, Why: ev.why}
	}
	if sh.overDisk.Has(user) {
		return withheld(sh.shortOfDisk(user))
	}
	return reconcile.Hold{}
}

// latest returns a measurement, which is never changed afterwards.
func (sh *Shortages) latest() measurement {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	return sh.measured
}

// measurement is the memory of each run, taken only when some run has a limit or the machine is short.
type measurement struct {
	at     time.Duration
	memory map[proc.Tag]uint64
	// overThreads says, by key, why a run is to be killed.
	overThreads map[string]string
}

// eviction keeps a guest from starting again here until there is room for what it had.
type eviction struct {
	why   string
	disk  bool
	bytes uint64
	at    time.Duration
}

// spareMemory is what is available above the owner's floor, and negative when the machine is short.
func spareMemory() (int64, error) {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	info, err := fs.Meminfo()
	if err != nil || info.MemAvailableBytes == nil || info.MemTotalBytes == nil {
		return 0, errors.Join(errors.New("the kernel does not say how much memory is available"), err)
	}
	return int64(*info.MemAvailableBytes) - int64(min(*info.MemTotalBytes/memoryFloorShare, maxMemoryFloor)), nil
}

func (sh *Shortages) measure() {
	runs, _ := sh.Supervisor.Runs(reconcile.Living)
	sh.mu.Lock()
	idle := len(runs) == 0 && len(sh.evicted) == 0
	sh.mu.Unlock()
	if idle {
		return
	}
	memory, err := spareMemory()
	if err != nil {
		return
	}
	measured := sh.weigh(runs, memory < 0)
	measured.overThreads = sh.overThreads(runs)
	sh.mu.Lock()
	before := maps.Clone(sh.evicted)
	sh.measured = measured
	maps.DeleteFunc(sh.evicted, func(name string, ev eviction) bool {
		return !sh.Has(name) || !ev.disk && memory > int64(ev.bytes)
	})
	sh.relieveMemory(runs, memory)
	news := !maps.Equal(before, sh.evicted)
	sh.mu.Unlock()
	if news {
		sh.Changed()
	}
}

func (sh *Shortages) weigh(runs []*pb.Run, all bool) measurement {
	m := measurement{at: proc.Now(), memory: map[proc.Tag]uint64{}}
	if !all && !slices.ContainsFunc(runs,
		func(run *pb.Run) bool { return run.GetLaunch().GetAllowance().GetMemoryBytes() > 0 }) {
		return m
	}
	found, _ := sh.finder.Find() // Then nothing is known to be over its limit.
	for _, run := range runs {
		if tag, limit := proc.Tag(run.GetTag()), run.GetLaunch().GetAllowance().GetMemoryBytes(); all || limit > 0 {
			// Workers that come or go during a count have their shared pages counted again, so one count kills nobody.
			if m.memory[tag] = proc.Memory(found[tag], cmp.Or(limit, worthEvicting)); limit > 0 && m.memory[tag] > limit {
				m.memory[tag] = min(m.memory[tag], proc.Memory(found[tag], limit))
			}
		}
	}
	return m
}

// relieveMemory picks the largest guest, if those already on their way out will not end a shortage.
func (sh *Shortages) relieveMemory(runs []*pb.Run, memory int64) {
	inMemory, revocable := map[string]uint64{}, fleet.Set{}
	for _, run := range runs {
		name, size := run.GetLaunch().GetDirectory(), sh.measured.memory[proc.Tag(run.GetTag())]
		if _, leaving := sh.evicted[name]; leaving || run.GetStopAt() != 0 {
			memory += int64(size)
		} else {
			inMemory[name] += size
		}
		if run.GetLaunch().GetAllowance().GetRevocable() {
			revocable.Add(name)
		}
	}
	if name := largest(inMemory, revocable); memory < 0 && name != "" {
		sh.evicted[name] = eviction{why: sh.Member + " is short of memory", bytes: inMemory[name], at: proc.Now()}
	}
}

// largest takes a revocable guest before any other.
func largest(sizes map[string]uint64, revocable fleet.Set) (name string) {
	for other, size := range sizes {
		if alike := revocable.Has(other) == revocable.Has(name); size >= worthEvicting &&
			(alike && size > sizes[name] || !alike && revocable.Has(other)) {
			name = other
		}
	}
	return name
}
