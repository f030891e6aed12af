package sched

import (
	"cmp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const namedFeatures = 4

// Carried is the disk that a placement takes along in a move. A process's image is as large as its memory.
func (v View) Carried(p *pb.Placement) uint64 {
	use := v.Use(p)
	if v.Doc.Mobility(p).Live {
		return use.GetDiskBytes() + use.GetMemoryBytes()
	}
	return use.GetDiskBytes()
}

// fitsProcess holds only for a start, so that an upgrade of its member moves nothing.
func (v View) fitsProcess(d Demand, m *pb.Member) *Refusal {
	name, can := m.GetName(), m.GetFacts().GetRestoring()
	for i, spec := range d.specs {
		if !fleet.MobilityOf(spec).Live {
			continue
		}
		if !can.GetOthers() && (!can.GetOwners() || spec.GetUser() != m.GetFacts().GetOwner()) {
			return never("unable to move processes", "cannot take work with migrate: process, as "+cmp.Or(can.GetLack(), "its agent is too old"),
				"do as `sublet doctor "+name+"` says, or use migrate: state")
		}
		if i >= len(d.unit) || name == d.Here || !v.hasProcess(d.unit[i]) {
			continue
		}
		process, frozenOn := d.unit[i].GetProcess(), d.unit[i].GetMember()
		// With its member lost, what carries on is a snapshot's image.
		if process.GetStays() && name != frozenOn && v.Doc.Up(frozenOn) {
			return never("not where its process is frozen", "cannot be given the process, which is frozen on "+frozenOn+": "+process.GetTrouble(), "wait for room there, or cancel it")
		}
		if !can.GetOthers() && process.GetPrivilege() < can.GetPrivilege() {
			return never("unable to confine processes", "would give the process more privilege than it has had, as "+can.GetLack(), "do as `sublet doctor "+name+"` says")
		}
		if why := lacks(m.GetFacts(), process.GetPlatform()); why != "" {
			return never("unlike the process's machine", why, "add a member like the one on which it started")
		}
		if misfit := process.GetMisfits()[name]; misfit != nil && misfit.GetStamp() == can.GetStamp() {
			return never("without its libraries", misfit.GetWhy(), "install or share the same file on "+name+", and restart its agent")
		}
	}
	return nil
}

// hasProcess reports whether a placement would carry on from an image elsewhere, and not start anew.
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
