package sched

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const namedFeatures = 4

// Carried is the disk that a placement takes along in a move. A dump is as large as its process's memory.
// Work that names no mode gets its stop signal where there is no room for that.
func (v View) Carried(p *pb.Placement) uint64 {
	use := v.Use(p)
	if v.Doc.Mobility(p).Insists {
		return use.GetDiskBytes() + use.GetMemoryBytes()
	}
	return use.GetDiskBytes()
}

// process keeps a process that cannot get its stop signal, by its mode or since only its dump is left, to members that
// can restore it.
func (q Query) process() *reason.Refusal {
	can := q.m.GetFacts().GetRestoring()
	for i, spec := range q.d.specs {
		mobility := fleet.MobilityOf(spec)
		if mobility.Insists && !can.GetOthers() && (!can.GetOwners() || !ownersWork(spec, q.m)) {
			return reason.NoRestore.On(q.m, lack(q.m))
		}
		if !mobility.Live || q.d.leavesProcess || i >= len(q.d.unit) || q.m.GetName() == q.d.Here ||
			!q.hasProcess(q.d.unit[i]) {
			continue
		}
		if p := q.d.unit[i]; mobility.Insists || p.GetProcess().GetDumped() && q.Doc.Up(p.GetMember()) {
			if refusal := q.restores(mobility, p, q.m); refusal != nil {
				return refusal
			}
		}
	}
	return nil
}

func ownersWork(spec *pb.Spec, m *pb.Member) bool { return spec.GetUser() == m.GetFacts().GetOwner() }

func lack(m *pb.Member) string {
	return cmp.Or(m.GetFacts().GetRestoring().GetLack(), "its agent is too old")
}

// restores says why a member could not carry on a placement's process, or returns nil.
func (v View) restores(mobility fleet.Mobility, p *pb.Placement, m *pb.Member) *reason.Refusal {
	process, can := p.GetProcess(), m.GetFacts().GetRestoring()
	switch {
	case mobility.Tries() && !can.GetOthers():
		return reason.NoDumps.On(m, lack(m))
	// With its member lost, what carries on is a snapshot's dump.
	case process.GetStays() && m.GetName() != p.GetMember() && v.Doc.Up(p.GetMember()):
		return reason.FrozenElsewhere.On(m, p.GetMember(), process.GetTrouble())
	case !can.GetOthers() && process.GetPrivilege() < can.GetPrivilege():
		return reason.MorePrivilege.On(m, can.GetLack())
	}
	if why := lacks(m.GetFacts(), process.GetPlatform()); why != "" {
		return reason.OtherPlatform.On(m, why)
	}
	if misfit := process.GetMisfits()[m.GetName()]; misfit != nil && misfit.GetStamp() == can.GetStamp() {
		return reason.OtherLibraries.On(m, misfit.GetWhy())
	}
	return nil
}

// FitsAnew reports whether a unit fits a member if its process is left behind.
func (v View) FitsAnew(unit fleet.Unit, m *pb.Member) bool {
	d := v.Demand(unit)
	d.leavesProcess = true
	return v.Fits(d, m) == nil
}

// NotLive says why a placement that names no mode would get its stop signal in a move to a member, or returns "".
func (v View) NotLive(p *pb.Placement, to *pb.Member) string {
	if why := v.undumpable(p); why != "" {
		return why
	}
	if refusal := v.restores(v.Doc.Mobility(p), p, to); refusal != nil {
		return to.GetName() + " " + refusal.String()
	}
	return ""
}

// undumpable is the part of NotLive that holds wherever the placement goes.
func (v View) undumpable(p *pb.Placement) string {
	m := v.Doc.Members.Get(p.GetMember())
	switch can := m.GetFacts().GetRestoring(); {
	case v.Doc.Task(p) == nil && v.Doc.SharesNetwork(p):
		return "it shares a network with the programs beside it, which are stopped in turn"
	case v.Doc.Task(p) == nil && p.GetSpec() != v.Doc.Program(p).GetSpec():
		return "it is to start again with a new spec"
	case p.GetProcess().GetPlatform() != nil:
		return ""
	case !can.GetOthers():
		return m.GetName() + " cannot dump it, as " + lack(m)
	case ownersWork(v.Doc.Spec(p), m) && can.GetPrivilege() != pb.Privilege_PRIVILEGE_CONFINED:
		return "it is the work of the owner of " + m.GetName() + ", which moves live only with migrate: process"
	}
	return "it has only just started, or was started before " + m.GetName() + " could dump it"
}

// Leaving is how a placement that names no mode would leave its member.
type Leaving struct {
	// LiveTo is a member that it could move to alive, if there is one.
	LiveTo string
	// Why says why it would get its stop signal: for every member, or with LiveTo for some.
	Why string
}

// Alive reports whether its process is worth dumping. With no other member to go to, it carries on where it is.
func (l Leaving) Alive() bool { return l.LiveTo != "" || l.Why == "" }

// Leaving looks at the members that could ever take the placement.
func (v View) Leaving(p *pb.Placement) (l Leaving) {
	if l.Why = v.undumpable(p); l.Why != "" {
		return l
	}
	unit := fleet.Unit{p}
	bound, _ := v.Bound(unit)
	d := v.ownDemand(unit)
	// Whether they could take its dump is the question.
	d.leavesProcess = true
	for _, m := range v.Doc.Members.All() {
		name := m.GetName()
		if name == p.GetMember() || bound != "" && bound != name || !v.Doc.Up(name) {
			continue
		}
		why := v.NotLive(p, m)
		switch known := why == "" && l.LiveTo != "" || why != "" && l.Why != ""; {
		case known || v.ask(ever, d, m) != nil:
		case why == "":
			l.LiveTo = name
		default:
			l.Why = why
		}
	}
	return l
}

// losesProcess reports whether a subtask that names no mode has a process that could not carry on at a member.
func (v View) losesProcess(d Demand, m *pb.Member) bool {
	mobility := fleet.MobilityOf(d.specs[0])
	return d.Task != nil && mobility.Tries() && m.GetName() != d.Here && v.hasProcess(d.unit.Head()) &&
		v.restores(mobility, d.unit.Head(), m) != nil
}

// trapsProcess reports whether work that names no mode could not leave a member alive. Its user's own does not count,
// since nobody takes that back from them.
func trapsProcess(d Demand, m *pb.Member) bool {
	return !m.GetFacts().GetRestoring().GetOthers() && fleet.MobilityOf(d.specs[0]).Tries() && !ownersWork(d.specs[0], m)
}

// processKey keeps work that needs its process restored out of the groups of work that fits more members.
func processKey(d Demand) string {
	var process *pb.Process
	if len(d.unit) > 0 {
		process = d.unit.Head().GetProcess()
	}
	switch mobility := fleet.MobilityOf(d.specs[0]); {
	case mobility.Insists && process != nil, mobility.Live && process.GetDumped():
		return fleet.PlacementID(d.unit.Head())
	case mobility.Insists:
		return "process"
	}
	return ""
}

// hasProcess reports whether a placement would carry on from a dump elsewhere, and not start anew.
func (v View) hasProcess(p *pb.Placement) bool {
	return p.GetProcess().GetPlatform() != nil &&
		(v.Doc.Up(p.GetMember()) || len(p.GetSnapshots()) > 0 && p.GetSnapshots()[0].GetImage() != "")
}

func lacks(facts *pb.Facts, needs *pb.Platform) string {
	has := facts.GetRestoring().GetPlatform()
	missing := slices.DeleteFunc(slices.Clone(needs.GetCpu()),
		func(feature string) bool { return slices.Contains(has.GetCpu(), feature) })
	switch {
	case needs == nil:
		return ""
	case len(missing) > namedFeatures:
		return "has a CPU without " + strings.Join(missing[:namedFeatures], ", ") + " and " +
			units.Count(len(missing)-namedFeatures, "other feature") + " that the process may use"
	case len(missing) > 0:
		return "has a CPU without " + strings.Join(missing, ", ") + ", which the process may use"
	case has.GetLibc() != needs.GetLibc():
		return "has another build of the C library than the process started with"
	case needs.GetGpuModel() == "":
		return ""
	case has.GetGpuDriver() != needs.GetGpuDriver():
		return "has the GPU driver " + cmp.Or(has.GetGpuDriver(), "of no known version") + ", and the process has loaded " +
			needs.GetGpuDriver()
	case slices.ContainsFunc(facts.GetGpus(), func(card *pb.Gpu) bool { return card.GetModel() != needs.GetGpuModel() }):
		// Any of its cards may be dealt.
		return "lends a GPU that is no " + needs.GetGpuModel() + ", which the process's memory is for"
	}
	return ""
}

// paths keeps work whose files may hold the path that it has seen from a member that would show it another.
func (q Query) paths() *reason.Refusal {
	if q.m.GetFacts().GetFixedPaths() || q.m.GetName() == q.d.Here {
		return nil
	}
	for _, p := range q.d.unit {
		hasFiles := q.Doc.Up(p.GetMember()) || len(p.GetSnapshots()) > 0
		if p.GetFixedPaths() && hasFiles && q.Doc.Mobility(p).Carries {
			return reason.OtherPaths.On(q.m)
		}
	}
	return nil
}

func (q Query) inPlace() *reason.Refusal {
	for _, spec := range q.d.specs {
		if dir := spec.GetInPlace(); dir != "" && !fleet.RunsInPlace(q.m.GetFacts(), spec) {
			return reason.NotShared.On(q.m, dir)
		}
	}
	return nil
}

// pathsKey keeps such work out of the groups of work that fits more members.
func pathsKey(d Demand) (key string) {
	for _, spec := range d.specs {
		if spec.GetInPlace() != "" {
			key += fmt.Sprintln(spec.GetInPlace(), spec.GetUser(), spec.GetUnixAccount())
		}
	}
	for _, p := range d.unit {
		if p.GetFixedPaths() {
			key += fmt.Sprintln(p.GetMember(), len(p.GetSnapshots()) > 0)
		}
	}
	return key
}
