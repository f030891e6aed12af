package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func modifying(change *pb.Modification) *pb.TaskRequest {
	return &pb.TaskRequest{Keyspace: "k", Name: "t", Action: pb.TaskAction_TASK_ACTION_MODIFY, Modification: change}
}

func TestTasksStartInOrderOfRankAndOneThatDoesNotFitBlocksNoOther(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: first, slots: 40")
	for _, task := range []string{"name: late, slots: 30, priority: 600", "name: old, slots: 30", "name: young, slots: 30",
		"name: urgent, slots: 30, priority: 1", "name: small, priority: 1000"} {
		l.submit(task)
	}
	l.takeOver()
	l.want("first@m1:running#1 small@m1:running#1")
	l.has(l.why("urgent"), "short of cpu")
	var order []string
	l.end(exit(0), func(r *fakeRun) bool { order = append(order, r.order.GetName()); return true })
	l.pass(time.Second)
	l.same(strings.Join(order, " "), "first small urgent old young late")
}

func TestSubmissionsAreRefusedByName(t *testing.T) {
	l := newLab(t, "m1")
	l.start("name: cache")
	l.submit("name: t, key: nightly")
	l.end(exit(3), all)
	l.takeOver()
	l.refused(l.submitting("name: u, key: nightly"), `"nightly" is already the key of t (error (exit 3))`)
	l.refused(l.submitting("name: t"), "already a task t")
	l.refused(l.applying("name: t"), "already a task t")
	l.refused(l.submitting("name: cache"), "already a program cache")
	l.refused(l.submitting("name: u, slots: 65"), "no member could take u", "m1 has only 64 cores")
	l.refused(l.submitting("name: u, scope: gpu"), "m1 is not of scope gpu")
	l.refused(l.submitting("name: u, on: m9"), `no member "m9"`)
	l.refused(l.submitting("name: u, after: tt"), `no task "tt"; did you mean "t"?`)
	l.refused(l.submitting("name: u, after: t"), "t ended as error (exit 3)")
	l.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"t"}})
	l.submit("name: t, key: nightly")
}

func TestRuntimeSlotsAreCappedInTheTargetSteps(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, slots: 8, max_runtime_slots: 2, target_steps: [2], steps: [{command: [x]}, {command: [x]}, " +
		"{command: [x]}]")
	var seen []string
	l.end(exit(0), func(r *fakeRun) bool {
		seen = append(seen, fmt.Sprint(definition.GuestVariables(r.order, r.spec, definition.Local{})["SUBLET_SLOTS"], " of ",
			l.state.Doc.Ledger.Booked("m1").CPUMillis))
		return true
	})
	l.same(strings.Join(seen, ", "), "8 of 8000, 2 of 8000, 8 of 8000")
}

func TestScope(t *testing.T) {
	l := newLab(t, "plain", "gpu", "back")
	l.members["gpu"].labels, l.members["back"].labels =
		map[string]string{"scope": "gpu"}, map[string]string{"scope": "background"}
	l.pass(time.Second)
	l.submit("name: a")
	l.submit("name: b, scope: background")
	l.submit("name: c, scope: gpu")
	l.members["back"].silent = true
	l.pass(5 * time.Second)
	l.submit("name: d")
	l.submit("name: e, scope: background")
	l.members["back"].silent = false
	l.pass(5 * time.Second)
	l.want("a@back:running#1 b@back:running#1 c@gpu:running#1 d@plain:running#1 e@plain:running#1")
}

func TestSpreadAndItsLimits(t *testing.T) {
	for task, want := range map[string]string{
		"": "3 2 2", ", per_member: 1": "1 1 1", ", max_members: 2": "4 3 0", ", max_members: 2, per_member: 3": "3 3 0",
	} {
		l := newLab(t, "m1", "m2", "m3")
		l.submit("name: t, array: 1-7" + task)
		l.same(fmt.Sprint(len(l.state.Doc.On("m1")), len(l.state.Doc.On("m2")), len(l.state.Doc.On("m3"))), want)
	}
}

func TestMaxTasksAndAfter(t *testing.T) {
	l := newLab(t, "m1")
	l.do(&pb.SetRequest{Values: map[string]string{"max_tasks": "1"}})
	l.submit("name: a")
	l.submit("name: b, after: a, priority: 1")
	l.submit("name: c")
	l.has(l.why("b"), "waits for a to succeed")
	l.has(l.why("c"), "max_tasks is 1")
	l.end(exit(0), func(r *fakeRun) bool { return r.order.GetName() == "a" })
	l.want("b@m1:running#1")
}

func TestAResumedOrRetriedTaskWaitsUnderMaxTasks(t *testing.T) {
	for stop, carryOn := range map[fleet.Cause]fleet.Cause{fleet.Pause: fleet.Resume, fleet.Cancel: fleet.Retry} {
		l := newLab(t, "m1")
		l.set("max_tasks", "1")
		l.submit("name: t")
		l.submit("name: u")
		l.ask(stop)
		l.ask(carryOn)
		l.takeOver()
		l.wantSubtasks("pending:0")
		l.has(l.why("t"), "max_tasks is 1")
		l.end(exit(0), func(r *fakeRun) bool { return r.order.GetName() == "u" })
		l.wantSubtasks("running:0")
		l.submit("name: v")
		l.has(l.why("v"), "max_tasks is 1")
	}
}

func TestRetriesAreSpentOnlyOnFailures(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.submit("name: t, retries: 1")
	for _, run := range l.runs {
		run.interrupted = true
	}
	l.pass(time.Second)
	l.cordon("m1", pb.Cordon_CORDON_DRAIN)
	l.pass(2 * time.Second)
	l.want("t@m2:running#3")
	l.same(l.state.Doc.Placements.Get("k.t.0").GetRanFor().AsDuration().String(), "2s")
	l.end(exit(7), all)
	l.want("t@m2:restarting#3")
	l.pass(time.Second)
	l.same(fmt.Sprint(reason.TaskState(l.task("t")), " in attempt ", l.state.Doc.Results.Of(l.task("t"), 0).GetAttempt()),
		"error (exit 7) in attempt 4")
}

func TestWhatIsNotIdempotentNeverStartsTwice(t *testing.T) {
	for name, interrupt := range map[string]func(*lab){
		"a reboot": func(l *lab) {
			for _, run := range l.runs {
				run.interrupted = true
			}
		},
		"a drain that is lifted": func(l *lab) {
			l.cordon("m1", pb.Cordon_CORDON_DRAIN)
			l.cordon("m1", pb.Cordon_CORDON_LIFT)
		},
		"a lost member": func(l *lab) { l.members["m1"].silent = true },
	} {
		l := newLab(t, "m1", "m2")
		l.submit("name: t, idempotent: false, retries: 3")
		interrupt(l)
		l.pass(4 * time.Minute)
		l.has(name+": "+l.task("t").GetError().GetText(), "not idempotent")
		l.same(fmt.Sprint(len(l.runs), " run, attempt ", l.state.Doc.Results.Of(l.task("t"), 0).GetAttempt()),
			"1 run, attempt 1")
	}
}

func TestAPauseFreesRoomAndAResumeMovesToWhereThereIsSome(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.submit("name: t, slots: 64")
	l.ask(fleet.Pause)
	l.submit("name: other, slots: 64, on: m1")
	l.ask(fleet.Resume)
	l.pass(time.Second)
	l.want("other@m1:running#1 t@m2:running#2")
	l.same(l.lastMove().GetLegs()[0].GetTarget().GetFromHolder().GetMember(), "m1")
}

func TestASubtaskThatCannotGrowCompetesAgain(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, slots: 4")
	l.submit("name: other, slots: 30")
	l.do(modifying(&pb.Modification{CpuMillis: new(uint32(8000)), MaxMembers: new(uint32(0))}))
	l.same(fmt.Sprint(l.state.Doc.Ledger.Booked("m1").CPUMillis), "38000")
	l.want("other@m1:running#1 t@m1:running#1")
	l.refused(modifying(&pb.Modification{CpuMillis: new(uint32(99000))}), "only 64 cores")
	l.do(modifying(&pb.Modification{CpuMillis: new(uint32(40000))}))
	l.pass(time.Second)
	l.want("other@m1:running#1 t@m1:stopped#1")
	l.end(exit(0), func(r *fakeRun) bool { return r.order.GetName() == "other" })
	l.want("t@m1:running#2")
}

func TestASubtaskThatEndsAsItIsMovedIsNotRunAgain(t *testing.T) {
	for step := range 2 {
		l := newLab(t, "m1", "m2")
		l.submit("name: t")
		l.move("t", "m2")
		l.pass(time.Duration(step) * pace)
		for _, run := range l.runs {
			run.outcome = exit(0)
		}
		l.pass(2 * time.Second)
		l.wantStates("pending running succeed")
		l.same(fmt.Sprint(len(l.runs), " run; ", l.lastMove().GetOutcome()), "1 run; t came to its end first")
	}
}

func TestAMemberThatLacksTheCommandIsPassedOver(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.do(l.submitting("name: t, array: 1-6"))
	l.fate = func(r *fakeRun) *pb.Outcome {
		if r.member == "m1" {
			return &pb.Outcome{Unstarted: true}
		}
		return exit(0)
	}
	l.pass(2 * time.Second)
	l.wantSubtasks("succeed:1-6")
}

func TestOnlyTasksThatSaveAreMovedForGain(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.cordon("m2", pb.Cordon_CORDON_SET)
	l.submit("name: plain")
	l.submit("name: saves, migrate: state")
	l.cordon("m2", pb.Cordon_CORDON_LIFT)
	l.members["m1"].owner = 1
	l.pass(time.Minute)
	l.want("plain@m1:running#1 saves@m2:running#2")
}

func TestAHookThatKeepsFailingIsGivenUpOn(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, on_revert: x")
	l.end(exit(4), all)
	l.pass(10 * time.Second)
	l.wantStates("pending running reverting reverted")
	l.has(l.why("t"), "t exited with code 4", "on_revert exited")
}

func TestAMillionSubtasksAreARange(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, array: 1-1000000%100")
	l.story()
	l.end(exit(0), all)
	l.wantSubtasks("pending:465-1000000 running:365-464 succeed:1-364")
	if l.wantStory(""); len(l.stored) > 120 || proto.Size(l.task("t")) > 300 {
		t.Errorf("it takes %d keys, and a record of %d bytes", len(l.stored), proto.Size(l.task("t")))
	}
}

func TestHistoryKeepsOutputsForTwoWeeksFromTheirFetch(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, array: 1-100")
	l.end(&pb.Outcome{Succeeded: true, Output: someManifest}, all)
	l.now.Wall = l.now.Wall.Add(365 * 24 * time.Hour)
	l.pass(time.Second)
	l.fetch("k.t")
	l.takeOver()
	l.now.Wall = l.now.Wall.Add(13 * 24 * time.Hour)
	l.pass(time.Second)
	l.same(fmt.Sprint(l.state.Views.Roots("").GetManifests(), l.state.Doc.Results.Len()), "[k."+someManifest+"] 4")
	l.now.Wall = l.now.Wall.Add(24 * time.Hour)
	l.pass(time.Second)
	doc := l.state.Doc
	l.same(fmt.Sprint(l.state.Views.Roots("").GetManifests(), doc.Tasks.Len(), doc.Recipes.Len(), doc.Results.Len(),
		doc.Specs.Len()), "[] 0 0 0 0")
}

func TestASnapshotIsTheOutputOfWhatEndsOutOfReach(t *testing.T) {
	for name, lost := range map[string]time.Duration{"down": 5 * time.Second, "queued again": 3 * time.Minute} {
		l := newLab(t, "m1")
		l.members["m1"].meddle = func(o *pb.Order, r *pb.Report) {
			r.Snapshot = &pb.Snapshot{Manifest: someManifest, Attempt: o.GetAttempt()}
		}
		l.submit("name: t")
		l.members["m1"].silent = true
		l.ask(fleet.Pause)
		l.pass(lost)
		l.ask(fleet.Cancel)
		l.same(name+" "+reason.TaskState(l.task("t"))+" "+l.state.Doc.Results.Of(l.task("t"), 0).GetOutput(),
			name+" cancelled "+someManifest)
	}
}

func TestAPauseKeepsADirectoryInWhichARetryCouldNotStart(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, retries: 5")
	directory := l.state.Doc.Placements.Get("k.t.0").GetDirectory().GetName()
	l.end(&pb.Outcome{Unstarted: true}, all)
	l.ask(fleet.Pause)
	l.wantSubtasks("paused:0")
	l.same(l.state.Doc.Placements.Get("k.t.0").GetDirectory().GetName(), directory)
}

func TestWhatIsNotIdempotentFailsIfItRanAtTheTargetOfARevertedMove(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.submit("name: t, idempotent: false, migrate: state")
	l.move("t", "m2")
	l.end(exit(1), func(r *fakeRun) bool { return r.member == "m2" })
	l.pass(time.Second)
	l.has(l.task("t").GetError().GetText(), "may have run on m2", "not run again")
}

func TestAReportCannotSwellTheDocument(t *testing.T) {
	l := newLab(t, "m1")
	l.members["m1"].meddle = func(o *pb.Order, r *pb.Report) {
		r.Snapshot = &pb.Snapshot{Manifest: strings.Repeat("x", 600<<10), Attempt: o.GetAttempt()}
	}
	l.submit("name: t")
	if size := proto.Size(l.stored["placement.k.t.0"]); size == 0 || size > 1000 {
		t.Errorf("its placement has %d bytes", size)
	}
}

func TestNoMoreSubtasksRunThanTheirRecordCanTellApart(t *testing.T) {
	var members []string
	for i := range 30 {
		members = append(members, fmt.Sprint("m", i))
	}
	l := newLab(t, members...)
	l.submit("name: t, array: 1-11000, needs: {cpu: 0.01}")
	if placed := l.state.Doc.Placed("k.t"); placed != fleet.MaxStretches {
		t.Errorf("%d are placed", placed)
	}
}
