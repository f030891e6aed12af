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

// Carried is the disk that a placement takes along in a move. A process's dump is as large as its memory.
func (v View) Carried(p *pb.Placement) uint64 {
	use := v.Use(p)
	if v.Doc.Mobility(p).Live {
		return use.GetDiskBytes() + use.GetMemoryBytes()
	}
	return use.GetDiskBytes()
}

func (q Query) process() *reason.Refusal {
	name, can := q.m.GetName(), q.m.GetFacts().GetRestoring()
	for i, spec := range q.d.specs {
		if !fleet.MobilityOf(spec).Live {
			continue
		}
		if !can.GetOthers() && (!can.GetOwners() || spec.GetUser() != q.m.GetFacts().GetOwner()) {
			return reason.NoRestore.On(q.m, cmp.Or(can.GetLack(), "its agent is too old"))
		}
		if i >= len(q.d.unit) || name == q.d.Here || !q.hasProcess(q.d.unit[i]) {
			continue
		}
		process, frozenOn := q.d.unit[i].GetProcess(), q.d.unit[i].GetMember()
		// With its member lost, what carries on is a snapshot's dump.
		if process.GetStays() && name != frozenOn && q.Doc.Up(frozenOn) {
			return reason.FrozenElsewhere.On(q.m, frozenOn, process.GetTrouble())
		}
		if !can.GetOthers() && process.GetPrivilege() < can.GetPrivilege() {
			return reason.MorePrivilege.On(q.m, can.GetLack())
		}
		if why := lacks(q.m.GetFacts(), process.GetPlatform()); why != "" {
			return reason.OtherPlatform.On(q.m, why)
		}
		if misfit := process.GetMisfits()[name]; misfit != nil && misfit.GetStamp() == can.GetStamp() {
			return reason.OtherLibraries.On(q.m, misfit.GetWhy())
		}
	}
	return nil
}

// hasProcess reports whether a placement would carry on from a dump elsewhere, and not start anew.
func (v View) hasProcess(p *pb.Placement) bool {
	return p.GetProcess().GetPlatform() != nil && (v.Doc.Up(p.GetMember()) || len(p.GetSnapshots()) > 0 && p.GetSnapshots()[0].GetImage() != "")
}

func lacks(facts *pb.Facts, needs *pb.Platform) string {
	has := facts.GetRestoring().GetPlatform()
	missing := slices.DeleteFunc(slices.Clone(needs.GetCpu()), func(feature string) bool { return slices.Contains(has.GetCpu(), feature) })
	switch {
	case needs == nil:
		return ""
	case len(missing) > namedFeatures:
		return "has a CPU without " + strings.Join(missing[:namedFeatures], ", ") + " and " + units.Count(len(missing)-namedFeatures, "other feature") + " that the process may use"
	case len(missing) > 0:
		return "has a CPU without " + strings.Join(missing, ", ") + ", which the process may use"
	case has.GetLibc() != needs.GetLibc():
		return "has another build of the C library than the process started with"
	case needs.GetGpuModel() == "":
		return ""
	case has.GetGpuDriver() != needs.GetGpuDriver():
		return "has the GPU driver " + cmp.Or(has.GetGpuDriver(), "of no known version") + ", and the process has loaded " + needs.GetGpuDriver()
	case slices.ContainsFunc(facts.GetGpus(), func(card *pb.Gpu) bool { return card.GetModel() != needs.GetGpuModel() }):
		// Any of its cards may be dealt.
		return "lends a GPU that is no " + needs.GetGpuModel() + ", which the process's memory is for"
	}
	return ""
}

// processKey keeps work that moves as a process out of the groups of work that fits more members.
func processKey(d Demand) string {
	switch {
	case !fleet.MobilityOf(d.specs[0]).Live:
		return ""
	case len(d.unit) > 0 && d.unit.Head().GetProcess() != nil:
		return fleet.PlacementID(d.unit.Head())
	}
	return "process"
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
