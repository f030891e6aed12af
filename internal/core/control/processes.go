package control

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// An agent freezes, dumps, thaws and restores a process under the usual orders to stop and to run. What is left to the leader is to know where it fits.

// maxMisfits bounds a placement's record. A member that is forgotten turns the process away again.
const maxMisfits = 16

// absorbProcess and noteMisfit change a record that is being edited.
func absorbProcess(p *pb.Placement, r report) {
	if news := r.GetProcess(); news.GetPlatform() != nil {
		has := max(news.GetPrivilege(), pb.Privilege_PRIVILEGE_CONFINED)
		p.Process = &pb.Process{
			Platform: news.GetPlatform(), Misfits: p.GetProcess().GetMisfits(), Trouble: clip(news.GetTrouble()), Stays: news.GetStays(),
			Privilege: min(has, cmp.Or(p.GetProcess().GetPrivilege(), has)),
		}
	}
}

func noteMisfit(p *pb.Placement, member string, r report) {
	misfit := r.GetProcess().GetMisfit()
	if misfit == nil {
		return
	}
	if p.Process = cmp.Or(p.GetProcess(), &pb.Process{}); p.Process.Misfits == nil || len(p.Process.Misfits) >= maxMisfits {
		p.Process.Misfits = map[string]*pb.Misfit{}
	}
	p.Process.Misfits[member] = &pb.Misfit{Why: clip(misfit.GetWhy()), Stamp: fmt.Sprintf("%.16s", misfit.GetStamp())}
}

// staysPut reports whether a unit has a process that could not be dumped, and would rather run on than be restarted.
func (s *State) staysPut(unit fleet.Unit) bool {
	return slices.ContainsFunc(unit, func(p *pb.Placement) bool {
		can := fleet.MobilityOf(s.doc.Spec(p))
		return can.Live && !can.FallsBack && p.GetProcess().GetTrouble() != ""
	})
}

// lostProcess reports whether a process has gone without an image, as when its machine restarted, while a snapshot has one.
// With the fallback to restart, the work is taken to have more in its directory.
func (s *State) lostProcess(p *pb.Placement, r report) bool {
	return r.GetProcess() != nil && !r.GetProcess().GetImaged() && r.GetYield() == nil && p.GetMove() == "" &&
		latestSnapshot(p).GetImage() != "" && !fleet.MobilityOf(s.doc.Spec(p)).FallsBack
}

func (s *State) processNotes(p *pb.Placement) []string {
	trouble, can := p.GetProcess().GetTrouble(), fleet.MobilityOf(s.doc.Spec(p))
	switch {
	case trouble == "" || !can.Live:
		return nil
	case can.FallsBack:
		return []string{fmt.Sprintf("%s falls back on its directory: last time %s", s.doc.Label(p), trouble)}
	}
	return []string{fmt.Sprintf("%s cannot leave its member, and gets no snapshots: last time %s; with the fallback restart it would start anew from its directory", s.doc.Label(p), trouble)}
}
