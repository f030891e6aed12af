package control

import (
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	namedStates = 1000
	// finishedText keeps a finished task's record small, since every task leaves one.
	finishedText = 160
)

// Vitals counts what is in the document and the queue.
func (s *State) Vitals() *pb.Vitals {
	v := &pb.Vitals{
		Epoch: s.doc.Head.GetEpoch(), MovesRunning: uint32(s.doc.Moves.Len()), Waits: proto.CloneOf(s.waits),
		Members: map[string]uint32{}, MemberStates: map[string]string{}, Placements: map[string]uint32{}, QueuedTasks: map[string]uint32{},
	}
	placements, placed := map[pb.PlacementState]uint32{}, 0
	for _, m := range s.doc.Members.All() {
		if state := memberState(m); !m.GetRemoved() {
			if v.Members[state]++; state != "up" && len(v.GetMemberStates()) < namedStates {
				v.MemberStates[m.GetName()] = state
			}
		}
		for state, count := range s.shownOn(m.GetName()) {
			placements[state] += count
			placed += int(count)
		}
	}
	placements[pb.PlacementState_PLACEMENT_STATE_PENDING] += uint32(max(s.doc.Placements.Len()-placed, 0))
	for state, n := range placements {
		v.Placements[fleet.Word(state)] = n
	}
	var longest time.Duration
	for e := range s.queue.All() {
		if e.Stage != queue.Run {
			v.QueuedTasks[string(e.Stage)]++
		}
		if e.Stage == queue.Sched {
			v.QueuedSubtasks += uint64(fleet.In(fleet.Current(s.doc.Tasks.Get(e.ID)), fleet.SubPending).Len())
			longest = max(longest, s.now.Wall.Sub(e.Since))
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

// finished returns nil for a task that has not ended.
func (s *State) finished(t *pb.Task) *pb.FinishedTask {
	if !fleet.Ended(t) {
		return nil
	}
	work, needs := t.GetWork(), s.doc.Recipe(t).GetSpec().GetNeeds()
	return &pb.FinishedTask{
		Keyspace: work.GetKeyspace(), Name: work.GetName(), Kind: kindOf(t), User: work.GetUser(), Account: work.GetAccount(),
		Result: result(t), ExitCode: t.GetError().GetExitCode(), Error: clipTo(t.GetError().GetText(), finishedText),
		Command: clipTo(strings.Join(s.doc.Step(t).GetCommand(), " "), finishedText), Subtasks: fleet.Total(t.GetSubtasks()),
		CpuMillis: needs.GetCpuMillis(), Gpus: needs.GetGpus(), CreatedAt: work.GetCreatedAt(), StartedAt: t.GetStartedAt(), EndedAt: t.GetEndedAt(),
	}
}
