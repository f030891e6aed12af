//go:build linux

// Package sample measures a member's load, and tells the owner's use from the guests'.
//
// The owner's use is what is left of the lent cores' busy time after taking off every tagged process:
// this member's guests, a neighbouring member's, and sublet's own services.
package sample

import (
	"errors"
	"os"
	"time"

	"github.com/prometheus/procfs"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Sampler compares each reading with the one before.
type Sampler struct {
	// NoGuests says that the member has none, so that on calm cores there is no use to tell apart.
	NoGuests bool

	fs        procfs.FS
	cpus      []int
	pageBytes uint64
	finder    proc.Finder
	last      reading
	// neighbours remembers how much of each other supervisor's cores are ours,
	// for the moments between its short-lived guests.
	neighbours map[proc.Tag]float64
	// sharing is the part of each run's memory that its processes count more than once, to be measured again at shareAt.
	sharing map[proc.Tag]float64
	shareAt time.Duration
	// mayReuse is how many more readings may do with the last one's processes.
	mayReuse int
}

// New takes a first reading of these cores from the proc file system at root.
func New(root string, cpus []int) (*Sampler, error) {
	fs, err := procfs.NewFS(root)
	if err != nil {
		return nil, err
	}
	s := &Sampler{fs: fs, cpus: cpus, pageBytes: uint64(os.Getpagesize())}
	s.last, err = s.read(0)
	return s, err
}

// MemoryBytes is the size of the machine's memory.
func (s *Sampler) MemoryBytes() uint64 { return s.last.memoryTotal }

// Take returns the load since the last call, and what each run of this supervisor used.
func (s *Sampler) Take(supervisor proc.Tag) (*pb.Sample, map[proc.Tag]*pb.GuestUse, error) {
	now, err := s.read(supervisor)
	if err != nil {
		return nil, nil, err
	}
	before := s.last
	if s.last = now; now.total <= before.total || now.at <= before.at {
		return nil, nil, errors.New("no time has passed on the lent cores")
	}
	sample, uses := s.compare(before, now, supervisor)
	return sample, uses, nil
}

// spent adds up the CPU time that some tasks used between two readings.
type spent struct {
	// A child's time moves to its parent when it is reaped, so the growth of the whole sum includes children that lived
	// only between readings.
	whole float64
	// That fails when a child is reaped by nobody here, so the survivors' own growth is the least that it can be.
	survivors float64
}

func (s spent) seconds() float64 { return max(s.whole, s.survivors) }

func spending(before, now reading, group func(proc.Tag) proc.Tag) map[proc.Tag]spent {
	groups := map[proc.Tag]spent{}
	for _, t := range before.tasks {
		g := groups[group(t.tag)]
		groups[group(t.tag)] = spent{g.whole - t.own - t.reaped, 0}
	}
	for id, t := range now.tasks {
		g := groups[group(t.tag)]
		groups[group(t.tag)] = spent{g.whole + t.own + t.reaped, g.survivors + t.own - before.tasks[id].own}
	}
	return groups
}

func (s *Sampler) compare(before, now reading, supervisor proc.Tag) (*pb.Sample, map[proc.Tag]*pb.GuestUse) {
	elapsed, capacity := (now.at - before.at).Seconds(), now.total-before.total
	sample, uses := &pb.Sample{MemoryTotalBytes: now.memoryTotal}, map[proc.Tag]*pb.GuestUse{}
	byRun, neighbours := spending(before, now, func(t proc.Tag) proc.Tag { return t }), map[proc.Tag]float64{}
	var ours float64
	var tagged uint64
	for id, t := range now.tasks {
		switch tagged += t.memory; {
		case t.tag == proc.Own:
			ours += (t.own - before.tasks[id].own) * t.onLent
		case t.tag.Supervisor() != supervisor && t.tag.Guest():
			neighbours[t.tag.Supervisor()] = t.onLent
		case t.tag.Supervisor() != supervisor:
			if _, ok := neighbours[t.tag]; !ok {
				neighbours[t.tag] = s.neighbours[t.tag]
			}
		case t.tag.Guest():
			sample.MemoryGuestsBytes += t.memory
			uses[t.tag] = &pb.GuestUse{
				Cores: min(byRun[t.tag].seconds(), capacity) / elapsed, MemoryBytes: uses[t.tag].GetMemoryBytes() + t.memory,
			}
		}
	}
	for tag, bytes := range now.doubled {
		if tagged -= bytes; uses[tag] != nil {
			sample.MemoryGuestsBytes, uses[tag].MemoryBytes =
				sample.GetMemoryGuestsBytes()-bytes, uses[tag].GetMemoryBytes()-bytes
		}
	}
	addWanted(uses, before, now, len(s.cpus))
	s.neighbours = neighbours
	bySupervisor := spending(before, now, proc.Tag.Supervisor)
	for tag, onLent := range neighbours {
		ours += bySupervisor[tag].seconds() * onLent
	}

	busy := min((now.busy-before.busy)/capacity, 1)
	sample.CpuGuests, sample.CpuSublet = min(bySupervisor[supervisor].seconds()/capacity, 1), min(ours/capacity, 1)
	sample.CpuOwner = max(busy-sample.GetCpuGuests()-sample.GetCpuSublet(), 0)
	used := now.memoryTotal - now.memoryAvailable
	sample.MemoryOwnerBytes = used - min(used, tagged)
	pressure := func(resource string) *float64 {
		total, ok := now.stalled[resource]
		if !ok {
			return nil
		}
		return new(min(max(total-before.stalled[resource], 0)/elapsed, 1))
	}
	sample.CpuPressure, sample.MemoryPressure, sample.IoPressure = pressure("cpu"), pressure("memory"), pressure("io")
	if sample.CpuPressure != nil {
		// Pressure is the whole machine's, and guests that starve each other raise it too. The owner
		// cannot have stalled anything for longer than it ran, nor on cores that stood idle.
		sample.OwnerPressure = new(min(sample.GetCpuPressure(), sample.GetCpuOwner()*busy))
	}
	return sample, uses
}

const (
	floorShare = 50
	maxFloor   = 2 << 30
)

// SpareDisk is how much guests may still write under dir. The owner keeps a floor of 2 % of the disk, up to 2 GiB,
// below which it is negative.
func SpareDisk(dir string) (int64, error) {
	size, free, err := home.Disk(dir)
	return int64(free) - int64(min(size/floorShare, maxFloor)), err
}
