package control

import (
	"slices"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestALargeFleetIsTakenOverInPartsAndLosesNoOrder(t *testing.T) {
	names := manyMembers(200)
	l := newLab(t, names...)
	l.step(Write{fleet.Admin, l.submitting("name: wide, slots: 1, array: 1-4400")})
	before := map[string]*pb.Assignment{}
	for _, name := range names {
		before[name] = l.state.assigner.Of(name)
	}
	sameOrders := func(name string, a *pb.Assignment) {
		t.Helper()
		if !slices.EqualFunc(a.GetOrders(), before[name].GetOrders(), func(x, y *pb.Order) bool {
			return x.GetDirectory().GetName() == y.GetDirectory().GetName() && x.GetAttempt() == y.GetAttempt() &&
				x.GetGoal() == y.GetGoal()
		}) {
			t.Fatalf("%s has the orders %v, and had %v", name, a.GetOrders(), before[name].GetOrders())
		}
	}
	l.takeOver()
	sameOrders(names[0], l.state.assigner.Of(names[0]))

	var beats []Input
	for _, name := range names[1:] {
		beats = append(beats, l.members[name].beat(name, l.now.Elapsed))
	}
	replies := Step(l.state, beats, l.now).Replies
	if len(replies) == len(beats) {
		t.Error("one step took every member's reports")
	}
	for i, reply := range append(replies, l.step(beats[len(replies):]...)...) {
		assignment := reply.Message.(*pb.BeatReply).GetAssignment()
		if sameOrders(names[1+i], assignment); assignment.GetMark().GetEpoch() != 2 {
			t.Fatalf("%s is answered with the mark %v", names[1+i], assignment.GetMark())
		}
	}

	l.members[names[0]].silent = true
	l.story()
	l.now.Elapsed += 3 * time.Second
	l.step()
	l.has(l.story(), "member.down")
}
