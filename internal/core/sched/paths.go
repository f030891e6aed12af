package sched

import (
	"fmt"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// fitsPaths keeps work whose files may hold the path that it has seen from a member that would show it another.
func (v View) fitsPaths(d Demand, m *pb.Member) *Refusal {
	if m.GetFacts().GetFixedPaths() || m.GetName() == d.Here {
		return nil
	}
	for _, p := range d.unit {
		hasFiles := v.Doc.Up(p.GetMember()) || len(p.GetSnapshots()) > 0
		if p.GetFixedPaths() && hasFiles && v.Doc.Mobility(p).Carries {
			return never("without fixed paths", "cannot show the working directory at the path that the work has seen",
				"do as `sublet doctor "+m.GetName()+"` says")
		}
	}
	return nil
}

// pathsKey keeps such work out of the groups of work that fits more members.
func pathsKey(d Demand) (key string) {
	for _, p := range d.unit {
		if p.GetFixedPaths() {
			key += fmt.Sprintln(p.GetMember(), len(p.GetSnapshots()) > 0)
		}
	}
	return key
}
