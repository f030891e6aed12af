package assign

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// An assignment lists all of a member's work, and so does the beat that answers it.
// When a large fleet is being filled, telling each member of each subtask as it is placed costs many times the placing.
// So while the leader has more to decide than its commits can hold, it lets the starts of wide steps gather.
// To a member that is a late message, and anything else that it must hear ends the wait.

// The wait ends with the fill, and is bounded by about what one takes: a second, and 10 more at 5,000 members.
const gatherFor, gatherPerMember = time.Second, 2 * time.Millisecond

func (s *Assigner) gatheredEnough(since time.Duration) bool {
	return s.Now.Elapsed-since >= gatherFor+time.Duration(s.Doc.Members.Len())*gatherPerMember
}

func (s *Assigner) awaits(member string) bool {
	return s.Settling() && s.members.LastBeat(member) == nil
}

// dueMembers lists those whose assignment may have changed, and those that have waited enough for one that has.
func (s *Assigner) dueMembers(swamped bool) []string {
	members := s.Doc.TouchedMembers()
	touched := len(members)
	for member, since := range s.gathering {
		if !swamped || s.gatheredEnough(since) {
			members = append(members, member)
		}
	}
	for member := range s.unheard {
		if !s.awaits(member) {
			members = append(members, member)
		}
	}
	if len(members) > touched {
		slices.Sort(members)
	}
	return slices.Compact(members)
}

// gathers reports whether a member's next assignment is to wait.
func (s *Assigner) gathers(member string, sent, next *pb.Assignment) bool {
	since, waiting := s.gathering[member]
	if !waiting {
		since = s.Now.Elapsed
	}
	if sent == nil || s.gatheredEnough(since) || !s.onlyStarts(sent, next) {
		return false
	}
	s.gathering[member] = since
	return true
}

// onlyStarts reports whether all that is new is subtasks of wide steps, and word of what has been stored of them.
func (s *Assigner) onlyStarts(sent, next *pb.Assignment) bool {
	old := sent.GetOrders()
	for _, order := range next.GetOrders() {
		switch known := len(old) > 0 && old[0].GetDirectory().GetName() == order.GetDirectory().GetName(); {
		case !known && s.routine(order):
		case known && (old[0] == order || sameRun(old[0], order) && s.routine(order) || proto.Equal(old[0], order)):
			old = old[1:]
		default:
			return false
		}
	}
	return len(old) == 0 && sameButOrders(sent, next)
}

func sameRun(a, b *pb.Order) bool {
	return a.GetGoal() == b.GetGoal() && a.GetAttempt() == b.GetAttempt() && a.GetSpec() == b.GetSpec() &&
		a.GetMove() == b.GetMove()
}

func (s *Assigner) routine(order *pb.Order) bool {
	return order.GetSubtask() && order.GetGoal() == pb.Goal_GOAL_RUN && order.GetMove() == "" &&
		!fleet.Narrow(s.Doc.Tasks.Get(fleet.Qualify(order.GetKeyspace(), order.GetName())))
}
