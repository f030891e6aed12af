package control

import (
	"fmt"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func manyMembers(count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprintf("m%03d", i))
	}
	return names
}

func TestAFillTellsEachMemberOnceUnlessItCannotWait(t *testing.T) {
	l := newLab(t, manyMembers(200)...)
	step := func(inputs ...Input) (told int, more bool) {
		out := Step(l.state, inputs, l.now)
		return len(out.Deliveries), out.More
	}
	wide := l.submitting("name: wide, slots: 1, array: 1-4000")
	if told, more := step(Write{fleet.Admin, wide}); told != 0 || !more {
		t.Fatalf("the first commit told %d members, and more is %v", told, more)
	}
	if told, _ := step(Write{fleet.Admin, l.submitting("name: single, priority: 1")}); told != 1 {
		t.Fatalf("%d members were told when a single task was placed", told)
	}
	l.now.Elapsed += gatherFor + 200*gatherPerMember
	if told, more := step(); told < 199 || !more {
		t.Fatalf("after the longest wait %d were told, and more is %v", told, more)
	}
	total := 0
	for more := true; more; {
		var told int
		told, more = step()
		total += told
	}
	orders := 0
	for name := range l.members {
		orders += len(l.state.assigner.Of(name).GetOrders())
	}
	if total != 200 || orders != 4001 {
		t.Fatalf("the rest took %d assignments, and they hold %d orders", total, orders)
	}
}

func TestNobodyIsDownWhileOthersAreStillComingBack(t *testing.T) {
	names := manyMembers(10)
	w := newWorld(t, names...)
	for _, m := range w.members {
		m.silent = true
	}
	w.takeOver()
	for _, name := range names[1:] {
		w.members[name].silent = false
		w.pass(1500 * time.Millisecond)
	}
	w.wantStory("leader.elected")
	w.pass(time.Second)
	w.wantStory("member.down")
	w.same(fleet.Word(w.state.Doc.Members.Get(names[0]).GetState()), fleet.Word(pb.MemberState_MEMBER_STATE_DOWN))
}

func TestSilenceCountsForLessWhileManyBeatsAreLate(t *testing.T) {
	for late, patience := range map[int]time.Duration{leastLate - 1: 3 * time.Second, leastLate: 12 * time.Second} {
		names := manyMembers(30)
		w := newWorld(t, names...)
		delay := func() {
			for _, silent := range []bool{true, false} {
				for _, name := range names[1 : 1+late] {
					w.members[name].silent = silent
				}
				w.pass(map[bool]time.Duration{true: 9 * pace, false: pace}[silent])
			}
		}
		delay()
		w.members[names[0]].silent = true
		for range patience / (10 * pace) {
			delay()
		}
		if !w.state.Doc.Up(names[0]) {
			t.Errorf("with %d late, a member is down before %s", late, patience)
		}
		if delay(); w.state.Doc.Up(names[0]) {
			t.Errorf("with %d late, a member is still up after %s", late, patience)
		}
	}
}
