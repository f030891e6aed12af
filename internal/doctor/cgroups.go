package doctor

import (
	"cmp"
	"fmt"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// A cgroup with this weight takes under a tenth of a core that an owner wants.
	lowWeight = 10
	// An idle cgroup gets 0.3 %, and the rest is for the noise of a short measurement.
	idleShare = 0.02

	joinAsRoot = "leave, and join again with `sudo sublet join … --install`"
)

func cgroups(name string, facts *pb.Facts) *pb.Finding {
	const check = "cgroups"
	kind, weight, isolation := cmp.Or(facts.GetCgroups(), "none"), facts.GetCpuWeight(), facts.GetIsolation()
	switch {
	case isolation.GetScopes() && weight > 0 && weight <= lowWeight:
		return Warn(check, fmt.Sprintf("%s; the agent has a CPU weight of %d, so a busy owner starves it", kind, weight),
			"remove the lines Slice= and CPUWeight= from its unit, and run `systemctl daemon-reload` and restart it")
	case isolation.GetScopes() && facts.GetSparesCores():
		return Warn(check, kind+"; guests are idle only beside their agent's own account, so they are kept off the "+
			"cores that the owner uses, which takes a few seconds; nothing limits their use of disks", joinAsRoot)
	case isolation.GetScopes() && !isolation.GetLimitsDisks():
		return Warn(check, kind+"; guests are in an idle scope, but nothing limits their use of disks",
			"use a kernel with the controller io")
	case isolation.GetScopes():
		return OK(check, "%s; guests are in an idle scope, and are slowed on a disk that the owner reads", kind)
	case isolation == nil && facts.GetSparesCores():
		return Warn(check, kind+"; its supervisor is from an earlier release, and gives guests no idle scope",
			renewSupervisor(name))
	case facts.GetSparesCores():
		return Warn(check, kind+"; guests have no idle scope, as "+isolation.GetLack()+
			", so they are kept off the cores that the owner uses", "with cgroups of version 2, "+joinAsRoot)
	case weight > lowWeight:
		return Warn(check,
			fmt.Sprintf("%s; the agent's cgroup has a CPU weight of %d, so guests give way only to what is in it", kind, weight),
			"run the agent under systemd; in a container, lower its CPU shares")
	case weight > 0:
		return OK(check, "%s, with a CPU weight of %d", kind, weight)
	}
	return OK(check, "%s; no CPU weight is in the way of guests' idle priority", kind)
}

// GuestsShare judges the measured part of a core that a guest takes from a busy process of the caller's session.
func GuestsShare(share float64, err error) *pb.Finding {
	const check = "cpu"
	switch {
	case err != nil:
		return Warn(check, "what a guest takes from this session could not be measured: "+err.Error(),
			"see what the check cgroups says")
	case share > idleShare:
		return Warn(check, fmt.Sprintf("by weights alone a guest takes %.0f%% of a core that this session wants, "+
			"as it does until the agent has kept it off that core", share*100), joinAsRoot)
	}
	return OK(check, "a guest takes %.1f%% of a core that this session wants", share*100)
}
