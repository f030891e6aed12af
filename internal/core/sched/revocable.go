package sched

import (
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// idleNoise is the thousandths of a core that an idle machine may seem to use.
const idleNoise = 100

// Slack is the CPU, in thousandths of a core, that neither a member's owner nor its firm guests use, and that no revocable guest has booked.
// It is negative when those have come to want it back. A guest that has not been measured counts for what it booked.
func (v View) Slack(m *pb.Member) float64 {
	slack := float64(m.GetFacts().GetCores()) * 1000
	if load := v.Loads[m.GetName()]; load != nil {
		slack *= 1 - load.Owner
	}
	for _, p := range v.Doc.Guests(m.GetName()) {
		switch needs, use := v.Doc.Spec(p).GetNeeds(), v.Use(p); {
		case needs.GetRevocable() && p.GetHalt() != pb.Halt_HALT_UNSPECIFIED:
		case needs.GetRevocable() || use == nil || p.GetState() != pb.PlacementState_PLACEMENT_STATE_RUNNING:
			slack -= float64(needs.GetCpuMillis())
		default:
			slack -= use.GetCores() * 1000
		}
	}
	return slack + idleNoise
}

func (v View) fitsRevocable(d Demand, m *pb.Member, others fleet.Bookings) *Refusal {
	wants := d.Wants.Revocable
	if wants.CPUMillis == 0 {
		return nil
	}
	if slack := max(v.Slack(m), 0); float64(wants.CPUMillis) > slack {
		return short(m, "cpu", units.Cores(uint32(max(slack-idleNoise, 0)))+" of its cores unused", units.Cores(wants.CPUMillis), slack/float64(wants.CPUMillis))
	}
	share := v.Doc.Settings().RevocableShare
	if left := room(uint64(float64(m.GetFacts().GetMemoryBytes())*share), others.Revocable.MemoryBytes); wants.MemoryBytes > left {
		return shortOfBytes(m, "memory", "left for revocable work", left, wants.MemoryBytes)
	}
	if load := v.Loads[m.GetName()]; load != nil {
		if left := room(uint64(float64(load.Sample.GetDiskRoomBytes())*share), others.Revocable.DiskBytes); wants.DiskBytes > left {
			return shortOfBytes(m, "disk", "left for revocable work", left, wants.DiskBytes)
		}
	}
	return nil
}
