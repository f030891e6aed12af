//go:build linux

package enforce

import (
	"cmp"
	"errors"
	"maps"
	"slices"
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

func (e *Enforcer) measure() {
	runs, _ := e.Supervisor.Runs(reconcile.Living)
	e.mu.Lock()
	idle := len(runs) == 0 && len(e.evicted) == 0
	e.mu.Unlock()
	if idle {
		return
	}
	memory, err := spareMemory()
	if err != nil {
		return
	}
	measured := e.weigh(runs, memory < 0)
	measured.overThreads = e.overThreads(runs)
	e.mu.Lock()
	before := maps.Clone(e.evicted)
	e.measured = measured
	maps.DeleteFunc(e.evicted, func(name string, ev eviction) bool {
		return !e.Has(name) || !ev.disk && memory > int64(ev.bytes)
	})
	e.relieveMemory(runs, memory)
	news := !maps.Equal(before, e.evicted)
	e.mu.Unlock()
	if news {
		e.Changed()
	}
}

func (e *Enforcer) weigh(runs []*pb.Run, all bool) measurement {
	m := measurement{at: proc.Now(), memory: map[proc.Tag]uint64{}}
	if !all && !slices.ContainsFunc(runs, func(run *pb.Run) bool { return run.GetLaunch().GetAllowance().GetMemoryBytes() > 0 }) {
		return m
	}
	found, _ := e.finder.Find() // Then nothing is known to be over its limit.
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
func (e *Enforcer) relieveMemory(runs []*pb.Run, memory int64) {
	inMemory, revocable := map[string]uint64{}, fleet.Set{}
	for _, run := range runs {
		name, size := run.GetLaunch().GetDirectory(), e.measured.memory[proc.Tag(run.GetTag())]
		if _, leaving := e.evicted[name]; leaving || run.GetStopAt() != 0 {
			memory += int64(size)
		} else {
			inMemory[name] += size
		}
		if run.GetLaunch().GetAllowance().GetRevocable() {
			revocable.Add(name)
		}
	}
	if name := largest(inMemory, revocable); memory < 0 && name != "" {
		e.evicted[name] = eviction{why: e.Member + " is short of memory", bytes: inMemory[name], at: proc.Now()}
	}
}

// largest takes a revocable guest before any other.
func largest(sizes map[string]uint64, revocable fleet.Set) (name string) {
	for other, size := range sizes {
		if alike := revocable.Has(other) == revocable.Has(name); size >= worthEvicting && (alike && size > sizes[name] || !alike && revocable.Has(other)) {
			name = other
		}
	}
	return name
}
