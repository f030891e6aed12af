package work

import (
	"fmt"
	"hash/crc32"
	"maps"
	"net/netip"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// masterAddr is the address from which rank 0's member reaches the bus. On the bus's own machine that is loopback,
// which is of no use to a rank elsewhere, so that one is given the machine's address that is nearest to its own.
func (s *Groups) masterAddr(members []string) string {
	master := s.Doc.Members.Get(members[0]).GetFacts()
	if own, _ := netip.ParseAddr(master.GetAddress()); !own.IsLoopback() {
		return master.GetAddress()
	}
	for _, member := range members[1:] {
		other, err := netip.ParseAddr(s.Doc.Members.Get(member).GetFacts().GetAddress())
		if err != nil || other.IsLoopback() {
			continue
		}
		for bits := other.BitLen(); bits >= 0; bits-- {
			for _, text := range master.GetAddresses() {
				if address, _ := netip.ParseAddr(text); netip.PrefixFrom(other, bits).Contains(address) {
					return text
				}
			}
		}
	}
	return master.GetAddress()
}

// masterPort passes over the ports of the member's guests, and those of other groups at the same address, whose ranks
// would otherwise meet this one's. Only the agent can tell whether anything else has it.
func (s *Groups) masterPort(work *pb.Program, g *pb.Group, member string) uint32 {
	taken := map[uint32]bool{}
	for _, other := range s.Doc.Groups.All() {
		if other.GetMasterAddr() == g.GetMasterAddr() {
			taken[other.GetMasterPort()] = true
		}
	}
	for _, p := range s.Doc.On(member) {
		for _, port := range s.members.ReportOf(p).GetPorts() {
			taken[port] = true
		}
	}
	ports := fleet.MasterPorts(s.Doc.Members.Get(member).GetFacts().GetPortRange())
	n := crc32.ChecksumIEEE(fmt.Append(nil, s.Doc.Head.GetIncarnation(), fleet.ProgramID(work))) + g.GetGeneration()
	port := func() uint32 { return ports.GetFirst() + n%max(ports.GetCount(), 1) }
	for tries := len(taken); tries > 0 && taken[port()]; tries-- {
		n++
	}
	return port()
}

// peers says from where the ranks on these members will call each other.
func (s *Groups) peers(work *pb.Program, members []string) *pb.Peers {
	machines, confined, open := fleet.Set{}, fleet.Set{}, fleet.Set{}
	for _, member := range members {
		facts, addresses := s.Doc.Members.Get(member).GetFacts(), confined
		if !facts.GetConfinement().GetNetwork() || work.GetUser() == facts.GetOwner() {
			addresses = open
		}
		machines.Add(facts.GetMachine())
		for _, address := range facts.GetAddresses()[:min(len(facts.GetAddresses()), fleet.MaxAddresses)] {
			addresses.Add(address)
		}
	}
	return &pb.Peers{
		Addresses: slices.Sorted(maps.Keys(confined)), OpenAddresses: slices.Sorted(maps.Keys(open)),
		PortSet: s.portSet(work, machines),
	}
}

// portSet passes over those of the other groups on these machines, whose ranks call from the same addresses.
func (s *Groups) portSet(work *pb.Program, machines fleet.Set) uint32 {
	users := make([]int, fleet.PortSets)
	for _, m := range s.Doc.Members.All() {
		if !machines.Has(m.GetFacts().GetMachine()) {
			continue
		}
		for _, p := range s.Doc.On(m.GetName()) {
			id := fleet.Qualify(p.GetKeyspace(), p.GetProgram())
			if peers := s.Doc.Groups.Get(id).GetPeers(); peers != nil && id != fleet.ProgramID(work) {
				users[peers.GetPortSet()%fleet.PortSets]++
			}
		}
	}
	return uint32(slices.Index(users, slices.Min(users)))
}
