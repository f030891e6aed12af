package control

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func onM1(r *fakeRun) bool { return r.member == "m1" }

func TestARetryGoesElsewhereWithItsFiles(t *testing.T) {
	l := newLab(t, "m1", "m2", "m3")
	l.submit("name: t, retries: 3")
	var tried []string
	l.fate = func(r *fakeRun) *pb.Outcome {
		tried = append(tried, fmt.Sprint(r.member, ":", r.order.GetDirectory().GetCarriedOver() == someManifest))
		if r.member == "m3" {
			return exit(0)
		}
		return &pb.Outcome{ExitCode: 1, Exited: true, Output: someManifest}
	}
	l.pass(10 * time.Second)
	l.same(fmt.Sprint(tried), "[m1:false m2:true m3:true]")
	l.wantSubtasks("succeed:0")
}

func TestARetryStaysWhereItsFilesOrItsPinAre(t *testing.T) {
	for keys, unstored := range map[string]bool{"pin: m1": false, "migrate: never": false, "priority: 1": true} {
		l := newLab(t, "m1", "m2")
		l.submit("name: t, retries: 1, " + keys)
		l.end(&pb.Outcome{ExitCode: 1, Exited: true, Unstored: unstored},
			func(r *fakeRun) bool { return r.order.GetAttempt() == 1 })
		l.pass(3 * time.Second)
		l.want("t@m1:running#2")
	}
}

func TestARetryHoldsOutForAFullMember(t *testing.T) {
	for _, freed := range []bool{true, false} {
		l := queueLab(t, "m1", "m2")
		l.submit("name: hog, pin: m2, slots: 4")
		l.submit("name: t, retries: 1, slots: 1")
		l.end(exit(1), func(r *fakeRun) bool { return onM1(r) && r.order.GetAttempt() == 1 })
		l.pass(10 * time.Second)
		l.has(l.why("t"), "waits for room on another member", "room on m2")
		if freed {
			l.finish("hog", 0)
			l.want("t@m2:running#2")
			continue
		}
		l.pass(l.state.Doc.Settings().PreferFor)
		l.want("hog@m2:running#1 t@m1:running#2")
	}
}

func TestRetryByHandPrefersAnotherMember(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.submit("name: t")
	l.end(exit(1), onM1)
	l.ask(fleet.Retry)
	l.same(l.where("t"), "m2 ")
}

func TestARetryTakesAnotherCard(t *testing.T) {
	l := newLab(t, "m1")
	l.members["m1"].gpus = 2
	l.pass(time.Second)
	l.submit("name: t, retries: 1, needs: {gpus: 1}")
	l.end(exit(1), func(r *fakeRun) bool { return slices.Contains(r.order.GetGpus(), "m1-0") })
	l.pass(3 * time.Second)
	l.same(fmt.Sprint(l.state.Doc.Placements.Get("k.t.0").GetGpus()), "[m1-1]")
}

// failOnM1 has ann and bob each send m1 some subtasks.
func (l *lab) failOnM1(round string, anns, bobs int) {
	l.submitAs("ann", fmt.Sprintf("name: a%s, pin: m1, array: 1-%d", round, anns))
	l.submitAs("bob", fmt.Sprintf("name: b%s, pin: m1, array: 1-%d", round, bobs))
	l.pass(5 * time.Second)
}

func TestAMemberThatFailsDifferentUsersIsPausedAndRecovers(t *testing.T) {
	l := queueLab(t, "m1", "m2")
	l.end(exit(1), onM1)
	l.failOnM1("1", 3, 2)
	l.has(l.lastEvent("member.failing").GetText(), "m1 is failing: 5 subtasks of 2 users", "1m")
	l.takeOver()
	l.submit("name: t, array: 0-1, slots: 4")
	l.same(l.where("t"), "m2 ")
	l.has(l.m1().GetFailing(), "is failing")
	l.has(l.why("t"), "1 failing")

	l.end(nil, all)
	l.pass(firstPause)
	l.has(l.lastEvent("member.readmitted").GetText(), "m1 is given work again")
	l.same(l.where("t"), "m2 m1 ")
}

func TestAPauseDoublesUntilASuccessAndUncordonEndsIt(t *testing.T) {
	l := queueLab(t, "m1", "m2")
	l.end(exit(1), onM1)
	l.failOnM1("1", 3, 2)
	l.pass(firstPause)
	l.failOnM1("2", 3, 2)
	l.has(l.m1().GetFailing(), "for 2m")
	l.cordon("m1", pb.Cordon_CORDON_LIFT)
	l.same(l.m1().GetFailing(), "")
}

func TestWhatDoesNotPauseAMember(t *testing.T) {
	for name, story := range map[string]func(*lab){
		"one user's sweep, and another's slip": func(l *lab) { l.failOnM1("1", 40, 1) },
		"a success in between": func(l *lab) {
			l.failOnM1("1", 2, 2)
			l.end(exit(0), all)
			l.submit("name: good, pin: m1")
			l.end(exit(1), all)
			l.failOnM1("2", 2, 2)
		},
		"sweeps that fail everywhere": func(l *lab) {
			l.submitAs("ann", "name: a, array: 1-20")
			l.submitAs("bob", "name: b, array: 1-20")
		},
		"their own limits": func(l *lab) {
			l.end(&pb.Outcome{ExitCode: 137}, all)
			l.failOnM1("1", 5, 5)
		},
		"having no other": func(l *lab) {
			l.cordon("m2", pb.Cordon_CORDON_SET)
			l.failOnM1("1", 5, 5)
		},
	} {
		l := queueLab(t, "m1", "m2")
		l.end(exit(1), all)
		story(l)
		if l.pass(5 * time.Second); l.lastEvent("subtask.failed") == nil || l.lastEvent("member.failing") != nil {
			t.Errorf("%s: %s", name, l.story())
		}
	}
}

func TestAFailingCardIsPausedAndItsMemberIsNot(t *testing.T) {
	l := queueLab(t, "m1", "m2")
	l.members["m1"].gpus = 2
	l.end(exit(1), func(r *fakeRun) bool { return slices.Contains(r.order.GetGpus(), "m1-0") })
	for i := range leastFailures {
		l.submitAs([]string{"ann", "bob"}[i%2], fmt.Sprintf("name: f%d, needs: {gpus: 1}", i))
	}
	l.has(l.lastEvent("member.failing").GetText(), "GPU 0 of m1 is failing")
	l.submit("name: t, array: 0-1, needs: {gpus: 1}")
	l.wantSubtasks("pending:1 running:0")
	l.has(l.why("t"), "GPU 0 is failing")
	l.has(l.m1().GetGpus()[0].GetBlocked(), "is failing")
	l.end(nil, all)
	l.pass(firstPause)
	l.wantSubtasks("running:0-1")
}
