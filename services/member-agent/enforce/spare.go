//go:build linux

package enforce

import (
	"math"
	"os"
	"sync"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/cgroup"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// A cgroup with lowWeight takes under a tenth of a core that an owner wants.
	lowWeight = 10
	// ownerWorksFrom is in cores. Less is a desktop at rest, whose brief turns come first in any case.
	ownerWorksFrom = 0.25
)

// ownWeightCounts is false in a container, which takes the load of all that it cannot see for its owner's.
var ownWeightCounts = sync.OnceValue(func() bool {
	_, weight := proc.Cgroups()
	return weight > lowWeight && cgroup.UnderSystemd()
})

// SparesCores reports whether the weights let guests compete with the owner, so that they are kept off the cores which
// the owner uses. A user's scope is idle only beside that user's other units, and not beside a login over SSH.
func (e *Enforcer) SparesCores() bool {
	if e.Supervisor.Isolation().GetScopes() {
		return os.Geteuid() != 0
	}
	return ownWeightCounts()
}

// toSpare leaves the owner more than they use, since beside guests they get less than they want. So it grows with each
// sample until they have room left over, which sublet's own work must not fill.
func toSpare(s *pb.Sample, lent int) *pb.Spare {
	used := s.GetCpuOwner() * float64(lent)
	if used < ownerWorksFrom {
		return &pb.Spare{}
	}
	cores := min(int(math.Ceil(used+s.GetCpuSublet()*float64(lent)+ownerWorksFrom)), lent)
	return &pb.Spare{Cores: uint32(cores), All: cores == lent}
}
