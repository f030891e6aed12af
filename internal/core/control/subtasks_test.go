package control

import (
	"fmt"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (l *lab) askOf(name string, cause fleet.Cause) {
	l.t.Helper()
	l.do(asking(name, cause))
	l.pass(time.Second)
}

func (l *lab) wantIn(state pb.SubtaskState, want string) {
	l.t.Helper()
	l.same(fleet.In(l.task("t").GetSubtasks(), state).String(), want)
}

func TestSomeSubtasksAreCancelledAndRetriedWhileTheRestGoOn(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, array: 0-5%3")
	l.askOf("t/1,4", fleet.Cancel)
	l.wantIn(fleet.SubCanceled, "1,4")
	l.want("t@m1:running#1 t@m1:running#1 t@m1:running#1")
	l.refused(asking("t/0", fleet.Retry), "the state of t/0 is running")
	l.refused(asking("t/8-9", fleet.Cancel), "only the subtasks 0-5")
	l.refused(asking("t/x", fleet.Cancel), "t/3-7,12")
	l.takeOver()
	l.askOf("t/1", fleet.Retry)
	l.end(exit(0), all)
	l.wantIn(fleet.SubSucceed, "0-3,5")
	l.same(fmt.Sprint(l.state.Doc.Results.Of(l.task("t"), 1).GetAttempt(),
		l.state.Doc.Results.Of(l.task("t"), 5).GetAttempt()), "2 1")
	l.same(l.task("t").GetError().GetText(), "t/4 was cancelled")
	l.askOf("t/4", fleet.Retry)
	l.end(exit(0), all)
	l.same(fleet.Word(l.task("t").GetState()), "succeed")
}

func TestARetryOfSomeLeavesTheOthersFailure(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, array: 0-2")
	l.askOf("t/2", fleet.Cancel)
	l.end(exit(3), all)
	l.askOf("t/0", fleet.Retry)
	l.end(exit(0), all)
	l.has(l.task("t").GetError().GetText(), "t/1 ")
	l.same(reason.TaskState(l.task("t")), "error (exit 3)")
}

func TestARetryOfTheWholeTaskRunsItsPausedSubtasksToo(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, array: 0-1%1, on_error: wait")
	l.askOf("t/1", fleet.Pause)
	l.end(exit(3), func(r *fakeRun) bool { return r.order.GetIndex() == 0 })
	l.wantIn(fleet.SubPaused, "1")
	l.ask(fleet.Retry)
	l.wantIn(fleet.SubPaused, "")
}

func TestAPausedSubtaskKeepsItsTaskFromEnding(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, array: 0-3%2")
	l.askOf("t/0,3", fleet.Pause)
	l.end(exit(0), func(r *fakeRun) bool { return r.order.GetIndex() != 0 })
	l.wantIn(fleet.SubPaused, "0,3")
	l.has(l.why("t"), "t/0,3 is paused")
	l.ask(fleet.Pause)
	l.askOf("t/3", fleet.Resume)
	l.wantIn(fleet.SubPaused, "0")
	l.end(exit(0), all)
	l.ask(fleet.Resume)
	l.pass(time.Second)
	l.same(fleet.Word(l.task("t").GetState()), "succeed")
}
