package control

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// wide reports whether a task has several placements, of which each is judged by itself.
func (s *State) wide(id string) bool { return s.doc.Placed(id) > 1 && !s.doc.Work(id).GetLockstep() }

// toTend lists the placements of a task that need a look. One subtask's end should cost the same however many others run.
func (s *State) toTend(id string) []*pb.Placement {
	t, touched := s.doc.Tasks.Get(id), s.doc.TouchedReplicas(id)
	if s.wide(id) && asksTheSame(s.tendedAs[id], t) {
		return touched
	}
	s.tendedAs[id] = t
	return s.doc.Replicas(id)
}

// asksTheSame compares all that a task's record means for a subtask whose own record has not changed.
func asksTheSame(a, b *pb.Task) bool {
	return a.GetState() == b.GetState() && a.GetStep() == b.GetStep() && a.GetStage() == b.GetStage() && a.GetRetries() == b.GetRetries() &&
		slices.Equal(fleet.Current(a).GetCanceled(), fleet.Current(b).GetCanceled()) &&
		proto.Equal(a.GetChangedAt(), b.GetChangedAt()) && proto.Equal(a.GetWork(), b.GetWork())
}

// revisit has the next sweep look at a placement again.
func (s *State) revisit(p *pb.Placement) { s.revisits.Add(fleet.PlacementID(p)) }

// recall makes due all that waits for time or for room.
func (s *State) recall() {
	for id := range s.unsettled {
		s.due.Add(id)
	}
	for id := range s.revisits {
		if p := s.doc.Placements.Get(id); p != nil {
			s.doc.Touch(p)
		}
	}
	clear(s.revisits)
}
