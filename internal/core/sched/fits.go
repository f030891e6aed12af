package sched

import (
	"cmp"
	"fmt"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Fits is the one filter. It returns the first reason why the unit cannot be on the member, or nil.
// On the unit's own member it asks only whether the unit may stay, which a cordon or a busy owner does not forbid.
func (v View) Fits(d Demand, m *pb.Member) *Refusal {
	others := v.others(d, m.GetName())
	terms, bookings := fitsTerms(d, m), v.fitsBookings(d, m, others)
	if m.GetName() == d.Here && !d.Resting {
		if v.sameCards(d) {
			return cmp.Or(terms, bookings)
		}
		return cmp.Or(terms, bookings, v.fitsCards(d, m))
	}
	if m.GetName() == d.Here {
		d.DiskBytes = 0
	}
	if refusal := cmp.Or(open(m), lent(m), v.fitsTask(d.Task, m), terms, v.fitsKind(d, m), v.fitsProcess(d, m),
		v.fitsPaths(d, m), hasCards(d.needs(), m), sound(d, m), bookings, v.fitsUse(d, m, others)); refusal != nil {
		return refusal
	}
	// These look at each of the member's guests.
	return cmp.Or(v.fitsCards(d, m), fitsSpread(d, m), v.fitsNeighbours(d, m), v.fitsMeasured(d, m, others), v.fitsRevocable(d, m, others), idle(m))
}

// Misfit says why a unit should leave its member after a change to its programs or the member's labels, or returns nil.
// Bookings count only if the unit asks for other ones: raising the reserve evicts nothing.
func (v View) Misfit(unit fleet.Unit) *Refusal {
	d := v.ownDemand(unit)
	m := v.Doc.Members.Get(d.Here)
	if d.Wants == d.Holds && v.sameCards(d) || d.Resting {
		return fitsTerms(d, m)
	}
	return v.Fits(d, m)
}

// Excluded says why a member is ruled out for a program whatever its load, or returns nil.
func (v View) Excluded(program *pb.Program, member string) *Refusal {
	return fitsTerms(Demand{Programs: []*pb.Program{program}}, v.Doc.Members.Get(member))
}

// NeverFits gives one member's reason if no member could take some work even when empty, or else "". task is nil for a program.
func (v View) NeverFits(work *pb.Program, task *pb.Task, spec *pb.Spec, members []*pb.Member) string {
	d, why, enough := Demand{Task: task}, "", 1
	if d.add(work, spec); work.GetLockstep() {
		enough = int(work.GetReplicas())
	}
	suitable := 0
	for _, m := range members {
		if work.GetPin() != "" && work.GetPin() != m.GetName() {
			continue
		}
		if refusal := v.neverFitsOn(d, m); refusal != nil {
			why = cmp.Or(why, m.GetName()+" "+refusal.Detail+"; "+refusal.Remedy)
		} else if suitable++; suitable >= enough {
			return ""
		}
	}
	if suitable > 0 {
		return fmt.Sprintf("its %d ranks need a member each, and only %d would do; %s", enough, suitable, cmp.Or(why, "add members, or ask for fewer"))
	}
	return why
}

func (v View) neverFitsOn(d Demand, m *pb.Member) *Refusal {
	return cmp.Or(fitsTerms(d, m), v.fitsTask(d.Task, m), v.fitsKind(d, m), v.fitsProcess(d, m), hasCards(d.needs(), m), v.fitsBookings(d, m, fleet.Bookings{}))
}

// Holds is a rough Fits for estimates, in which every card that is asked for counts as taken whole.
func (v View) Holds(m *pb.Member, others, wants fleet.Bookings) bool {
	cpu, memory := v.unbooked(m, others)
	busy := min(wants.CPUMillis+wants.MeasuredMillis, m.GetFacts().GetCores()*oneCore)
	if busy > lightMillis && wants.MeasuredMillis+others.MeasuredMillis > 0 && float64(busy) > unwanted(m, others) {
		return false
	}
	return wants.CPUMillis <= cpu && wants.MemoryBytes <= memory && (wants.GPUs == 0 || int(others.GPUs+wants.GPUs) <= len(m.GetFacts().GetGpus()))
}

// fitsTask holds only for a start, so that a background member which comes or goes moves nothing.
func (v View) fitsTask(t *pb.Task, m *pb.Member) *Refusal {
	if t == nil {
		return nil
	}
	if why, unfit := t.GetUnfit()[m.GetName()]; unfit {
		return never("unable to start it", "has tried, and there it "+why, "mend that, then cancel and retry the task")
	}
	switch has, wanted := fleet.ScopeOf(m), v.Doc.Scope(t); {
	case has == wanted:
		return nil
	case wanted == "":
		return never("of another scope", "takes only tasks of scope "+has, "give the task that scope")
	default:
		return never("of another scope", "is not of scope "+wanted, "start a member with --label scope="+wanted)
	}
}

func fitsSpread(d Demand, m *pb.Member) *Refusal {
	here := d.replicas[m.GetName()]
	switch perMember, members := int(d.Task.GetPerMember()), int(d.Task.GetMaxMembers()); {
	case here > 0 && d.Programs[0].GetLockstep():
		return forNow("with another rank", "already has a rank of this group", "add a member")
	case perMember > 0 && here >= perMember:
		return forNow("at per_member", fmt.Sprintf("already has %s of this task, and per_member is %d", units.Count(here, "subtask"), perMember), "wait for one to end")
	case members > 0 && here == 0 && len(d.replicas) >= members:
		return forNow("beyond max_members", fmt.Sprintf("would be one more than max_members, which is %d", members), "raise that with `sublet modify`")
	}
	return nil
}

// Open reports whether anything at all may start on a member, which may be nil.
func Open(m *pb.Member) bool { return Closed(m) == nil }

// Closed says why nothing may, or returns nil.
func Closed(m *pb.Member) *Refusal { return cmp.Or(open(m), lent(m), idle(m)) }

func open(m *pb.Member) *Refusal {
	name := m.GetName()
	switch {
	case m.GetState() != pb.MemberState_MEMBER_STATE_UP:
		return forNow("down", "is down", "start the agent on "+name)
	case m.GetDraining():
		return forNow("drained", "is drained", "run `sublet uncordon "+name+"`")
	case m.GetCordoned():
		return forNow("cordoned", "is cordoned", "run `sublet uncordon "+name+"`")
	case m.GetFacts().GetFault() != "":
		return forNow("unable to run guests", "cannot run guests: "+m.GetFacts().GetFault(), "see the agent's log on "+name)
	}
	return nil
}

// sound lets in work that names the member, since that has no other to go to and may show that the fault is mended.
func sound(d Demand, m *pb.Member) *Refusal {
	work := d.Programs[0]
	why := fleet.Failing(m, "")
	if why == "" || work.GetPin() != "" || work.GetEverywhere() || work.GetColocateWith() != "" {
		return nil
	}
	return forNow("failing", why, "wait for that to pass, or mend "+m.GetName()+" and run `sublet uncordon "+m.GetName()+"`")
}

func lent(m *pb.Member) *Refusal {
	if why := m.GetFacts().GetWithheld(); why != "" {
		return forNow("not lent now", why, "wait for "+m.GetName()+" to be lent again")
	}
	return nil
}

// sameCards reports whether a unit asks of GPUs what it has been given them for.
func (v View) sameCards(d Demand) bool {
	for i, p := range d.unit {
		has, wants := v.Doc.Spec(p).GetNeeds(), d.specs[i].GetNeeds()
		if has.GetGpus() != wants.GetGpus() || has.GetGpuMemoryBytes() != wants.GetGpuMemoryBytes() || has.GetGpuModel() != wants.GetGpuModel() {
			return false
		}
	}
	return true
}

func idle(m *pb.Member) *Refusal {
	if m.GetBusy() {
		return forNow("busy", "is busy with its owner's work", "wait for the owner of "+m.GetName()+" to finish")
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

func (v View) fitsBookings(d Demand, m *pb.Member, others fleet.Bookings) *Refusal {
	facts, cores := m.GetFacts(), d.Wants.CPUMillis+d.Wants.Revocable.CPUMillis
	cpu, memory := v.unbooked(m, others)
	switch {
	case facts.GetMemoryBytes() == 0:
		return forNow("of unknown memory", "has not reported its memory", "see the agent's log on "+m.GetName())
	case d.Wants.MemoryBytes > facts.GetMemoryBytes() && d.needs().GetGpuMemoryBytes() > 0:
		return never("too small", "has only "+units.Size(facts.GetMemoryBytes())+" of host memory, and needs.gpu_memory books as much of that to be parked in", "ask for less, or for whole GPUs")
	case d.Wants.MemoryBytes > facts.GetMemoryBytes():
		return tooSmall("memory", units.Size(facts.GetMemoryBytes()), units.Size(d.Wants.MemoryBytes))
	case cores > facts.GetCores()*1000:
		return tooSmall("cpu", units.Count(facts.GetCores(), "core"), units.Cores(cores))
	case d.Wants.MemoryBytes > memory:
		return shortOfBytes(m, "memory", "unbooked", memory, d.Wants.MemoryBytes)
	case d.Wants.CPUMillis > cpu:
		return short(m, "cpu", units.Cores(cpu)+" of its cores unbooked", units.Cores(d.Wants.CPUMillis), float64(cpu)/float64(d.Wants.CPUMillis))
	case others.Placements+others.Resting+d.Wants.Placements > v.Doc.PerMember:
		return forNow("full", fmt.Sprintf("has the most placements that a member may, %d", v.Doc.PerMember), "run fewer replicas")
	}
	return nil
}

// fitsMeasured counts what the owner really uses, which no booking shows.
func (v View) fitsMeasured(d Demand, m *pb.Member, others fleet.Bookings) *Refusal {
	load := v.Loads[m.GetName()]
	if load == nil {
		if d.Wants.DiskBytes > 0 {
			return forNow("of unknown disk", "has not reported its disk", "wait for its next sample")
		}
		return nil
	}
	sample, guests := load.Sample, load.Sample.GetMemoryGuestsBytes()
	for _, p := range d.Without {
		guests = room(guests, v.Use(p).GetMemoryBytes())
	}
	memory := room(room(sample.GetMemoryTotalBytes(), sample.GetMemoryOwnerBytes()), max(others.MemoryBytes, guests))
	if d.Wants.MemoryBytes > memory {
		return shortOfBytes(m, "memory", "free beside its owner's use", memory, d.Wants.MemoryBytes)
	}
	if max(d.Wants.DiskBytes, d.DiskBytes) == 0 {
		return nil
	}
	// Free disk already lacks what guests have written, so only the unused part of their bookings comes off it.
	promised := others.DiskBytes
	for _, p := range v.Doc.On(m.GetName()) {
		promised = room(promised, min(v.Use(p).GetDiskBytes(), v.Doc.Spec(p).GetNeeds().GetDiskBytes()))
	}
	if disk, wanted := room(sample.GetDiskRoomBytes(), promised), max(d.Wants.DiskBytes, d.DiskBytes); wanted > disk {
		return shortOfBytes(m, "disk", "free", disk, wanted)
	}
	return nil
}

func room(total, taken uint64) uint64 { return total - min(total, taken) }
