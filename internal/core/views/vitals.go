package views

import (
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const namedStates = 1000

// Vitals counts what is in the document and the queue.
func (s *Views) Vitals() *pb.Vitals {
	v := &pb.Vitals{
		Epoch: s.Doc.Head.GetEpoch(), MovesRunning: uint32(s.Doc.Moves.Len()), Waits: proto.CloneOf(s.dispatcher.Waits),
		Members: map[string]uint32{}, MemberStates: map[string]string{}, Placements: map[string]uint32{},
		QueuedTasks: map[string]uint32{},
	}
	placements, placed := map[pb.PlacementState]uint32{}, 0
	for _, m := range s.Doc.Members.All() {
		if state := memberState(m); !m.GetRemoved() {
			if v.Members[state]++; state != "up" && len(v.GetMemberStates()) < namedStates {
				v.MemberStates[m.GetName()] = state
			}
		}
		for state, count := range s.members.ShownOn(m.GetName()) {
			placements[state] += count
			placed += int(count)
		}
	}
	placements[pb.PlacementState_PLACEMENT_STATE_PENDING] += uint32(max(s.Doc.Placements.Len()-placed, 0))
	for state, n := range placements {
		v.Placements[fleet.Word(state)] = n
	}
	var longest time.Duration
	for e := range s.queue.All() {
		if e.Stage != queue.Run {
			v.QueuedTasks[string(e.Stage)]++
		}
		if e.Stage == queue.Sched {
			v.QueuedSubtasks += uint64(fleet.In(fleet.Current(s.Doc.Tasks.Get(e.ID)), fleet.SubPending).Len())
			longest = max(longest, s.Now.Wall.Sub(e.Since))
		}
	}
	v.LongestWait = durationpb.New(longest)
	return v
}

// memberState is the first reason why a member takes no new work, or "up".
func memberState(m *pb.Member) string {
	switch {
	case m.GetState() != pb.MemberState_MEMBER_STATE_UP:
		return "down"
	case m.GetFacts().GetFault() != "":
		return "faulty"
	case m.GetCordoned():
		return "cordoned"
	case m.GetFacts().GetWithheld() != "":
		return "withheld"
	case m.GetBusy():
		return "busy"
	}
	return "up"
}
