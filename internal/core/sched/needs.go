package sched

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (q Query) task() *reason.Refusal {
	t := q.d.Task
	if t == nil {
		return nil
	}
	if why, unfit := t.GetUnfit()[q.m.GetName()]; unfit {
		return reason.Tried.On(q.m, why)
	}
	switch has, wanted := fleet.ScopeOf(q.m), q.Doc.Scope(t); {
	case has == wanted, wanted == "" && fleet.IsBackground(q.m):
		return nil
	case wanted == "":
		return reason.HasScope.On(q.m, has)
	default:
		return reason.LacksScope.On(q.m, wanted)
	}
}

func (q Query) spread() *reason.Refusal {
	here := q.d.replicas[q.m.GetName()]
	switch perMember, members := int(q.d.Task.GetPerMember()), int(q.d.Task.GetMaxMembers()); {
	case here > 0 && q.d.Programs[0].GetLockstep():
		return reason.HasRank.On(q.m)
	case perMember > 0 && here >= perMember:
		return reason.PerMember.On(q.m, units.Count(here, "subtask"), perMember)
	case members > 0 && here == 0 && len(q.d.replicas) >= members,
		members > 0 && len(q.d.replicas) > members && q.d.membersAhead(q.m.GetName()) >= members:
		return reason.MaxMembers.On(q.m, members)
	}
	return nil
}

// membersAhead counts those that have more of the head's like, or as many and a lower name. Once max_members has been
// lowered, the rest are given no more.
func (d Demand) membersAhead(member string) (ahead int) {
	for other, count := range d.replicas {
		if count > d.replicas[member] || count == d.replicas[member] && other < member {
			ahead++
		}
	}
	return ahead
}

// Open reports whether anything at all may start on a member, which may be nil.
func Open(m *pb.Member) bool { return Closed(m) == nil }

// Closed says why nothing may, or returns nil.
func Closed(m *pb.Member) *reason.Refusal { return cmp.Or(open(m), lent(m), idle(m)) }

func open(m *pb.Member) *reason.Refusal {
	switch {
	case m.GetState() != pb.MemberState_MEMBER_STATE_UP:
		return reason.Down.On(m)
	case m.GetDraining():
		return reason.Drained.On(m)
	case m.GetCordoned():
		return reason.Cordoned.On(m)
	case m.GetFacts().GetFault() != "":
		return reason.Faulty.On(m, m.GetFacts().GetFault())
	}
	return nil
}

// sound lets in work that names the member, since that has no other to go to and may show that the fault is mended.
func (q Query) sound() *reason.Refusal {
	work := q.d.Programs[0]
	why := fleet.Failing(q.m, "")
	if why == "" || work.GetPin() != "" || work.GetEverywhere() || work.GetColocateWith() != "" {
		return nil
	}
	return reason.Failing.On(q.m, why)
}

func lent(m *pb.Member) *reason.Refusal {
	if why := m.GetFacts().GetWithheld(); why != "" {
		return reason.Withheld.On(m, why)
	}
	return nil
}

// sameCards reports whether a unit asks of GPUs what it has been given them for.
func (v View) sameCards(d Demand) bool {
	for i, p := range d.unit {
		has, wants := v.Doc.Spec(p).GetNeeds(), d.specs[i].GetNeeds()
		if has.GetGpus() != wants.GetGpus() || has.GetGpuMemoryBytes() != wants.GetGpuMemoryBytes() ||
			has.GetGpuModel() != wants.GetGpuModel() {
			return false
		}
	}
	return true
}

func idle(m *pb.Member) *reason.Refusal {
	if m.GetBusy() {
		return reason.Busy.On(m)
	}
	return nil
}

func (v View) unbooked(m *pb.Member, others fleet.Bookings) (cpuMillis uint32, memoryBytes uint64) {
	// The reserve yields to work that is alone, or a one-core program would never fit a one-core member.
	bookable := 1 - v.Doc.Settings().Reserve
	if others.Placements == others.Revocable.Placements {
		bookable = 1
	}
	return uint32(room(uint64(float64(m.GetFacts().GetCores()*1000)*bookable+0.5), uint64(others.CPUMillis))),
		room(uint64(float64(m.GetFacts().GetMemoryBytes())*bookable), others.MemoryBytes)
}

func (q Query) bookings() *reason.Refusal {
	facts, cores := q.m.GetFacts(), q.d.Wants.CPUMillis+q.d.Wants.Revocable.CPUMillis
	cpu, memory := q.unbooked(q.m, q.others)
	switch {
	case facts.GetMemoryBytes() == 0:
		return reason.UnknownMemory.On(q.m)
	case q.d.Wants.MemoryBytes > facts.GetMemoryBytes() && q.d.needs().GetGpuMemoryBytes() > 0:
		return reason.TooSmallToPark.On(q.m, units.Size(facts.GetMemoryBytes()))
	case q.d.Wants.MemoryBytes > facts.GetMemoryBytes():
		return reason.TooSmall.On(q.m, "memory", units.Size(facts.GetMemoryBytes()), units.Size(q.d.Wants.MemoryBytes))
	case cores > facts.GetCores()*1000:
		return reason.TooSmall.On(q.m, "cpu", units.Count(facts.GetCores(), "core"), units.Cores(cores))
	case q.d.Wants.MemoryBytes > memory:
		return shortOfBytes(q.m, "memory", "unbooked", memory, q.d.Wants.MemoryBytes)
	case q.d.Wants.CPUMillis > cpu:
		return shortOfCPU(q.m, "of its cores unbooked",
			cpu, q.d.Wants.CPUMillis).Having(float64(cpu), float64(q.d.Wants.CPUMillis))
	case q.others.Placements+q.others.Resting+q.d.Wants.Placements > q.Doc.PerMember:
		return reason.Full.On(q.m, q.Doc.PerMember)
	}
	return nil
}

func (q Query) ports() *reason.Refusal {
	wanted := q.d.Wants.Ports
	if wanted == 0 {
		return nil
	}
	all := fleet.GuestPorts(q.m.GetFacts().GetPortRange()).GetCount()
	switch left := all - min(all, q.others.Ports); {
	case wanted > all:
		return reason.FewPorts.On(q.m, units.Count(all, "port"), wanted)
	case wanted > left:
		return reason.ShortOf.On(q.m, "ports", left, "unbooked", wanted).Having(float64(left), float64(wanted))
	}
	return nil
}

// measured counts what the owner really uses, which no booking shows.
func (q Query) measured() *reason.Refusal {
	load := q.Loads[q.m.GetName()]
	if load == nil {
		if q.d.Wants.DiskBytes > 0 {
			return reason.UnknownDisk.On(q.m)
		}
		return nil
	}
	sample := load.Sample
	if memory := q.freeMemory(); q.d.Wants.MemoryBytes > memory {
		return shortOfBytes(q.m, "memory", "free beside its owner's use", memory, q.d.Wants.MemoryBytes)
	}
	lacking, _ := q.d.lacks(q.m)
	wanted := max(q.d.Wants.DiskBytes, q.d.DiskBytes) + lacking
	if wanted == 0 {
		return nil
	}
	// Free disk already lacks what guests have written, so only the unused part of their bookings comes off it.
	promised := q.others.DiskBytes
	for _, p := range q.Doc.On(q.m.GetName()) {
		promised = room(promised, min(q.Use(p).GetDiskBytes(), q.Doc.Spec(p).GetNeeds().GetDiskBytes()))
	}
	if disk := room(sample.GetDiskRoomBytes(), promised); wanted > disk {
		return shortOfBytes(q.m, "disk", "free", disk, wanted)
	}
	return nil
}

// freeMemory is what neither the owner uses, nor guests use or have booked. It is for a member whose load is known.
func (q Query) freeMemory() uint64 {
	sample := q.Loads[q.m.GetName()].Sample
	guests := sample.GetMemoryGuestsBytes()
	for _, p := range q.d.Without {
		guests = room(guests, q.Use(p).GetMemoryBytes())
	}
	return room(room(sample.GetMemoryTotalBytes(), sample.GetMemoryOwnerBytes()), max(q.others.MemoryBytes, guests))
}

func room(total, taken uint64) uint64 { return total - min(total, taken) }

func shortOfCPU(m *pb.Member, how string, has, wanted uint32) *reason.Refusal {
	return reason.ShortOf.On(m, "cpu", units.Cores(has), how, units.Cores(wanted))
}

func shortOfBytes(m *pb.Member, resource, how string, has, wanted uint64) *reason.Refusal {
	return reason.ShortOf.On(m, resource, units.Size(has), how, units.Size(wanted)).Having(float64(has), float64(wanted))
}

// layers asks whether a member can show the work its environment, data and image.
func (q Query) layers() *reason.Refusal {
	facts := q.m.GetFacts()
	for _, spec := range q.d.specs {
		for _, layer := range spec.GetLayers() {
			name, isImage := layer.GetPath(), layer.GetKind() == fleet.ImageLayer
			if isImage {
				name = "the image"
			}
			switch arch, libc := layer.GetArchitecture(), layer.GetLibc(); {
			case facts.GetArchitecture() == "":
				return reason.NoLayers.On(q.m, "its agent is from an earlier release")
			case facts.GetNoLayers() != "":
				return reason.NoLayers.On(q.m, facts.GetNoLayers())
			case arch != "" && arch != facts.GetArchitecture():
				return reason.OtherArchitecture.On(q.m, facts.GetArchitecture(), name, arch)
			case libc != "" && facts.GetLibc() == "":
				return reason.OldLibc.On(q.m, "another C library", name, libc)
			case slices.Compare(version(facts.GetLibc()), version(libc)) < 0:
				return reason.OldLibc.On(q.m, "glibc "+facts.GetLibc(), name, libc)
			case isImage && spec.GetNeeds().GetGpus() > 0 && facts.GetNoImageDriver() != "":
				return reason.NoImageDriver.On(q.m, facts.GetNoImageDriver())
			}
		}
	}
	return nil
}

func version(text string) (numbers []int) {
	for part := range strings.SplitSeq(text, ".") {
		number, _ := strconv.Atoi(part) // No version at all is the oldest.
		numbers = append(numbers, number)
	}
	return numbers
}

// layersKey keeps work apart whose layers make it fit other members.
func layersKey(d Demand) (key string) {
	for _, layer := range d.specs[0].GetLayers() {
		key += layer.GetManifest()
	}
	return key
}

// lacks returns how much of the work's layers a member would have to fetch, and the size of them all. A member that
// has it or its like already has them, or is fetching them.
func (d Demand) lacks(m *pb.Member) (lacking, all uint64) {
	for _, spec := range d.specs {
		for _, layer := range spec.GetLayers() {
			all += layer.GetBytes()
			id := fleet.LayerID(spec.GetKeyspace(), layer.GetManifest())
			if m.GetName() != d.Here && d.replicas[m.GetName()] == 0 && !slices.Contains(m.GetLayers(), id) {
				lacking += layer.GetBytes()
			}
		}
	}
	return lacking, all
}

// lackedPart is that as a fraction.
func (d Demand) lackedPart(m *pb.Member) float64 {
	lacking, all := d.lacks(m)
	return float64(lacking) / float64(max(all, 1))
}

// holdsLayers reports whether the work has layers, and a member all of them.
func (d Demand) holdsLayers(m *pb.Member) bool {
	d.replicas = nil
	lacking, all := d.lacks(m)
	return all > 0 && lacking == 0
}
