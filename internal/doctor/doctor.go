// Package doctor judges what the fleet reports of itself, and says how to mend what is wrong.
package doctor

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	slowLink   = 100 * time.Millisecond
	littleDisk = 1 * units.GiB
	fullShare  = 0.9
)

// OK is a finding that needs nothing done.
func OK(check, format string, args ...any) *pb.Finding {
	return &pb.Finding{Check: check, Verdict: pb.Verdict_VERDICT_OK, Detail: fmt.Sprintf(format, args...)}
}

// Warn is a finding about something that works less well than it could.
func Warn(check, detail, fix string) *pb.Finding {
	return &pb.Finding{Check: check, Verdict: pb.Verdict_VERDICT_WARN, Detail: detail, Fix: fix}
}

// Fail is a finding about something that does not work.
func Fail(check, detail, fix string) *pb.Finding {
	return &pb.Finding{Check: check, Verdict: pb.Verdict_VERDICT_FAIL, Detail: detail, Fix: fix}
}

// Version compares a release with the leader's.
func Version(release, leaders, where string) *pb.Finding {
	if release == leaders {
		return OK("version", "%s, as the leader", release)
	}
	return Warn("version", fmt.Sprintf("%s, and the leader has %s", release, leaders),
		"if the leader's is older, upgrade the fleet's own machine first; otherwise install that release "+where)
}

// Stores judges how the bus holds the fleet's data.
func Stores(stores []*pb.StoreView) *pb.Finding {
	var lagging []string
	replicas := uint32(1)
	for _, store := range stores {
		if !store.GetDropsOldest() && store.GetMaxBytes() > 0 &&
			float64(store.GetBytes()) > fullShare*float64(store.GetMaxBytes()) {
			return Fail("stores", fmt.Sprintf("%s holds %s of its %s",
				store.GetName(), units.Size(store.GetBytes()), units.Size(store.GetMaxBytes())),
				"delete work, or raise the cap with `nats stream edit "+store.GetName()+" --max-bytes SIZE`")
		}
		lagging, replicas = append(lagging, store.GetLagging()...), max(replicas, store.GetReplicas())
	}
	if lagging = slices.Compact(slices.Sorted(slices.Values(lagging))); len(lagging) > 0 {
		return Warn("stores", "the copies on "+strings.Join(lagging,
			" and ")+" are away or behind, so losing another server would stop the fleet",
			"start that server again; it catches up by itself")
	}
	return OK("stores", "%s, each on %s", units.Count(len(stores), "store"), units.Count(replicas, "server"))
}

// Member judges one member by its latest beat and sample.
func Member(m *pb.MemberView, leadersRelease string) []*pb.Finding {
	name, facts := m.GetName(), m.GetFacts()
	findings := []*pb.Finding{connectivity(m)}
	if m.GetState() == pb.MemberState_MEMBER_STATE_UP {
		findings = append(findings, Version(facts.GetRelease(), leadersRelease,
			"on "+name+", and restart its agent; its guests carry on"))
		if load := m.GetLoad(); load != nil {
			findings = append(findings, pressure(load), disk(load))
		}
		findings = append(findings, cgroups(name, facts), confinement(facts), paths(name, facts), processes(facts))
		findings = append(findings, layers(name, facts))
		findings = append(findings, gpus(name, facts)...)
	}
	if fault := facts.GetFault(); fault != "" {
		findings = append(findings, Fail("keeper", fault, "mend that on "+name+"; its agent keeps trying"))
	}
	for _, finding := range findings {
		finding.Member = name
	}
	return findings
}

func connectivity(m *pb.MemberView) *pb.Finding {
	const check = "connectivity"
	name, rtt := m.GetName(), m.GetLoad().GetRtt().AsDuration()
	switch {
	case m.GetRemoved():
		return Warn(check, "it has been revoked, and work is still placed on it",
			"none is needed: it is forgotten once that work is placed anew or deleted")
	case m.GetState() != pb.MemberState_MEMBER_STATE_UP:
		return Fail(check, "it is down", "start `sublet serve agent` on "+name+", or run `sublet doctor` there; "+
			"if it is gone for good, `sublet revoke "+name+"`")
	case m.GetLoad() == nil:
		return Warn(check, "it counts as up, but this leader has no sample of its load",
			"ask again in a few seconds; if it stays so, see in the agent's log whether it reaches this bus")
	case rtt > slowLink:
		return Warn(check, "a round trip to the bus takes "+units.Duration(rtt.Round(time.Millisecond))+", so moves are slow",
			"give it a wired link, or a server nearby")
	}
	return OK(check, "a round trip to the bus takes %.1f ms", rtt.Seconds()*1000)
}

func pressure(load *pb.Sample) *pb.Finding {
	if load.CpuPressure == nil {
		return Warn("psi", "the kernel reports no pressure, so only its owner's share of the CPU makes it busy",
			"add psi=1 to the kernel's command line, and reboot")
	}
	return OK("psi", "CPU pressure is %.0f%%", load.GetCpuPressure()*100)
}

func disk(load *pb.Sample) *pb.Finding {
	const fix = "free some, or give the agent a SUBLET_HOME on a larger disk"
	room := load.GetDiskRoomBytes()
	switch {
	case room == 0:
		return Fail("disk", "the disk is at its owner's floor, so no directory can be copied to it", fix)
	case room < littleDisk:
		return Warn("disk", "guests have only "+units.Size(room), fix)
	}
	return OK("disk", "guests have %s", units.Size(room))
}

func confinement(facts *pb.Facts) *pb.Finding {
	const check = "confinement"
	c := facts.GetConfinement()
	switch {
	case !fleet.Confines(c) && facts.GetOwner() == "":
		return Fail(check, "it cannot confine and has no owner, so it takes no work: "+c.GetLack(), c.GetFix())
	case !fleet.Confines(c):
		return Warn(check, "it cannot confine, so it takes only the work of "+facts.GetOwner()+": "+c.GetLack(), c.GetFix())
	case c.GetLack() != "":
		return Warn(check, Layers(c)+"; "+c.GetLack(), c.GetFix())
	}
	return OK(check, "%s, on Linux %s", Layers(c), facts.GetKernel())
}

// Layers says in a few words how a member confines.
func Layers(c *pb.Confinement) string {
	var layers []string
	if c.GetUids() {
		layers = append(layers, "separate uids")
	}
	if c.GetNamespaces() {
		layers = append(layers, "namespaces")
	}
	if c.GetLandlock() > 0 {
		layers = append(layers, fmt.Sprint("Landlock ", c.GetLandlock()))
	}
	switch ports := c.GetSharedPorts(); {
	case !c.GetNetwork():
		layers = append(layers, "the machine's own network")
	case len(ports) > 0:
		layers = append(layers, "private networks with the shared ports "+strings.Trim(fmt.Sprint(ports), "[]"))
	default:
		layers = append(layers, "private networks")
	}
	return strings.Join(layers, ", ")
}

// processes never warns: most fleets have no use for live moves, and one that has is told when it asks for them.
func processes(facts *pb.Facts) *pb.Finding {
	const check = "processes"
	switch can := facts.GetRestoring(); {
	case can.GetUntried():
		return OK(check, "it has CRIU %s, whose trial dump and restore have yet to end", can.GetCriu())
	case can.GetOthers() && can.GetLack() != "":
		return OK(check, "it moves only processes that have no network socket, as %s; for the rest, %s",
			can.GetLack(), can.GetFix())
	case can.GetOthers():
		return OK(check, "it takes work with migrate: process, with CRIU %s", can.GetCriu())
	case can.GetOwners():
		return OK(check, "it takes migrate: process only from its owner, as %s; for others' too, %s",
			can.GetLack(), can.GetFix())
	default:
		return OK(check, "it takes no work with migrate: process, as %s; for that, %s", can.GetLack(), can.GetFix())
	}
}

func paths(name string, facts *pb.Facts) *pb.Finding {
	const check = "paths"
	const harm = ", so guests see a path of its own, and it takes no work that has run at its submitter's"
	switch c := facts.GetConfinement(); {
	case facts.GetFixedPaths():
		return OK(check, "guests see their directory at their submitter's path")
	case c.GetNamespaces():
		return Warn(check, "its supervisor was started without mount namespaces"+harm,
			renewSupervisor(name))
	case c.GetUids():
		return Warn(check, "it can make no mount namespace"+harm,
			"run the agent outside a container, or give that CAP_SYS_ADMIN")
	default:
		return Warn(check, "it can make no mount namespace"+harm, c.GetFix())
	}
}

// renewSupervisor names the way that loses nothing first, since an earlier supervisor may not move a process live.
func renewSupervisor(member string) string {
	return "`sublet cordon " + member + "` and let its guests end, or `sublet drain " + member + "`, which costs them " +
		"what they have not saved; restart its agent once no guest is left, and `sublet uncordon " + member + "`"
}
