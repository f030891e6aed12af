package sched

import (
	"github.com/sublet/sublet/internal/core/reason"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// idleNoise is the thousandths of a core that an idle machine may seem to use.
const idleNoise = 100

// Slack is the CPU, in thousandths of a core, that neither a member's owner nor its firm guests use,
// and that no revocable guest has booked. It is negative when those have come to want it back.
// A guest that has not been measured counts for what it booked.
func (v View) Slack(m *pb.Member) float64 {
	slack := float64(m.GetFacts().GetCores()) * 1000
	if load := v.Loads[m.GetName()]; load != nil {
		slack *= 1 - load.Owner
	}
	for _, p := range v.Doc.Ledger.Guests(m.GetName()) {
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

func (q Query) revocable() *reason.Refusal {
	wants := q.d.Wants.Revocable
	if wants.CPUMillis == 0 {
		return nil
	}
	if slack := max(q.Slack(q.m), 0); float64(wants.CPUMillis) > slack {
		unused := uint32(max(slack-idleNoise, 0))
		return shortOfCPU(q.m, "of its cores unused", unused, wants.CPUMillis).Having(slack, float64(wants.CPUMillis))
	}
	share := q.Doc.Settings().RevocableShare
	if left := room(uint64(float64(q.m.GetFacts().GetMemoryBytes())*share),
		q.others.Revocable.MemoryBytes); wants.MemoryBytes > left {
		return shortOfBytes(q.m, "memory", "left for revocable work", left, wants.MemoryBytes)
	}
	if load := q.Loads[q.m.GetName()]; load != nil {
		if left := room(uint64(float64(load.Sample.GetDiskRoomBytes())*share),
			q.others.Revocable.DiskBytes); wants.DiskBytes > left {
			return shortOfBytes(q.m, "disk", "left for revocable work", left, wants.DiskBytes)
		}
	}
	return nil
}
