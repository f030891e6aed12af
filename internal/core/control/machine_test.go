package control

import (
	"slices"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	plannedStep = "{plan: p, command: [x]}"
	twoSteps    = "name: t, steps: [{command: [x]}, {command: [y]}]"
)

func (l *lab) submitWaiting(task string) {
	l.cordon("m1", pb.Cordon_CORDON_SET)
	l.submit(task)
}

func failing(l *lab, task string) { l.submit(task); l.end(exit(3), first) }

func TestEveryRowOfTheTaskTable(t *testing.T) {
	unstarted := &pb.Outcome{Unstarted: true, ExitCode: 127}
	for name, c := range map[string]struct {
		story func(*lab)
		want  string
	}{
		"pending to running, once placed": {func(l *lab) { l.submit("name: t") }, "pending running"},
		"pending to running, once planned": {func(l *lab) {
			l.submit("name: t, steps: [" + plannedStep + "]")
			l.wantStates("pending")
			l.end(&pb.Outcome{Succeeded: true, Items: 2, Output: someManifest}, stage(fleet.PlanStage))
			l.wantSubtasks("running:0-1")
		}, "pending running"},
		"pending to reverting, as its plan fails": {
			func(l *lab) { l.submit("name: t, steps: [" + plannedStep + "]"); l.end(exit(1), all) },
			"pending reverting reverted",
		},
		"pending to cancelling": {
			func(l *lab) { l.submitWaiting("name: t, on_revert: x"); l.ask(fleet.Cancel) },
			"pending cancelling reverting reverted",
		},
		"pending to pausing": {func(l *lab) { l.submitWaiting("name: t"); l.ask(fleet.Pause) },
			"pending pausing paused"},
		"pending to modifying and back": {func(l *lab) { l.submitWaiting("name: t"); l.ask(fleet.Modify) },
			"pending modifying pending"},
		"pending to failed": {
			func(l *lab) { l.submit("name: a"); l.submit("name: t, after: a"); l.end(exit(1), all) }, "pending failed",
		},
		"pending to succeed, with nothing to do": {func(l *lab) { l.submit("name: t, each: []") }, "pending succeed"},
		"running to running, and to succeed": {func(l *lab) { l.submit(twoSteps); l.end(exit(0), all) },
			"pending running running succeed"},
		"running to reverting, as a subtask fails": {func(l *lab) { failing(l, "name: t") },
			"pending running reverting reverted"},
		"running to reverting, as a later plan fails": {func(l *lab) {
			l.submit("name: t, on_error: wait, steps: [{command: [x]}, " + plannedStep + "]")
			l.end(exit(0), stage(fleet.WorkStage))
			l.end(exit(1), all)
		}, "pending running running reverting reverted"},
		"running to awaiting-resolution": {func(l *lab) { failing(l, "name: t, on_error: wait") },
			"pending running awaiting-resolution"},
		"running to cancelling": {func(l *lab) { l.submit("name: t"); l.ask(fleet.Cancel) },
			"pending running cancelling reverting reverted"},
		"running to pausing": {func(l *lab) { l.submit("name: t"); l.ask(fleet.Pause) },
			"pending running pausing paused"},
		"running to modifying and back": {func(l *lab) { l.submit("name: t"); l.ask(fleet.Modify) },
			"pending running modifying running"},
		"running to failed, as it cannot start": {func(l *lab) { l.do(l.submitting("name: t")); l.end(unstarted, all) },
			"pending running failed"},
		"running to failed, after the rest": {
			func(l *lab) { failing(l, "name: t, array: 0-1"); l.wantStates("pending running"); l.end(exit(0), all) },
			"pending running failed",
		},
		"reverting waits for subtasks, then for the hook": {func(l *lab) {
			l.submit("name: t, array: 0-1, on_revert: x")
			running := l.members["m1"].meddle
			l.members["m1"].meddle = func(o *pb.Order, r *pb.Report) { running(o, r); stall(pb.Goal_GOAL_STOP)(o, r) }
			l.end(exit(1), first)
			l.same(fleet.Word(l.task("t").GetStage()), "work")
			l.members["m1"].meddle = running
			l.pass(time.Second)
			l.wantStates("pending running reverting")
			l.end(exit(0), stage(fleet.RevertStage))
		}, "pending running reverting reverted"},
		"pausing waits for subtasks": {func(l *lab) {
			l.submit("name: t")
			l.members["m1"].meddle = stall(pb.Goal_GOAL_STOP)
			l.ask(fleet.Pause)
		}, "pending running pausing"},
		"pausing to cancelling": {
			func(l *lab) { l.submit("name: t, idempotent: false"); l.ask(fleet.Pause); l.ask(fleet.Cancel) },
			"pending running pausing cancelling reverting reverted",
		},
		"paused to resuming to running": {
			func(l *lab) { l.submitWaiting("name: t"); l.ask(fleet.Pause); l.ask(fleet.Resume) },
			"pending pausing paused resuming running",
		},
		"paused to modifying and back": {func(l *lab) { l.submit("name: t"); l.ask(fleet.Pause); l.ask(fleet.Modify) },
			"pending running pausing paused modifying paused"},
		"paused to cancelling": {func(l *lab) { l.submit("name: t"); l.ask(fleet.Pause); l.ask(fleet.Cancel) },
			"pending running pausing paused cancelling reverting reverted"},
		"awaiting-resolution to running": {func(l *lab) {
			failing(l, "name: t, on_error: wait")
			l.end(exit(0), all)
			l.ask(fleet.Retry)
		}, "pending running awaiting-resolution running succeed"},
		"awaiting-resolution to cancelling": {func(l *lab) { failing(l, "name: t, on_error: wait"); l.ask(fleet.Cancel) },
			"pending running awaiting-resolution cancelling reverting reverted"},
		"failed to running": {
			func(l *lab) { failing(l, "name: t, array: 0"); l.takeOver(); l.end(nil, all); l.ask(fleet.Retry) },
			"pending running failed running",
		},
		"reverted to running": {
			func(l *lab) { failing(l, "name: t"); l.takeOver(); l.end(nil, all); l.ask(fleet.Retry) },
			"pending running reverting reverted running",
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, "m1")
			c.story(l)
			l.wantStates(c.want)
		})
	}
}

func TestARequestInTheWrongStateNamesIt(t *testing.T) {
	for state, c := range map[string]struct {
		reach   func(*lab)
		allowed []fleet.Cause
	}{
		"pending": {func(l *lab) { l.submitWaiting("name: t") },
			[]fleet.Cause{fleet.Cancel, fleet.Pause, fleet.Modify}},
		"running": {func(l *lab) { l.submit("name: t") }, []fleet.Cause{fleet.Cancel, fleet.Pause, fleet.Modify}},
		"pausing": {func(l *lab) { l.submit("name: t"); l.do(asking("t", fleet.Pause)) },
			[]fleet.Cause{fleet.Cancel}},
		"paused": {func(l *lab) { l.submit("name: t"); l.ask(fleet.Pause) },
			[]fleet.Cause{fleet.Cancel, fleet.Resume, fleet.Modify}},
		"reverting": {func(l *lab) { l.submit("name: t"); l.do(asking("t", fleet.Cancel)) }, nil},
		"awaiting-resolution": {func(l *lab) { failing(l, "name: t, on_error: wait") },
			[]fleet.Cause{fleet.Cancel, fleet.Retry}},
		"succeed":  {func(l *lab) { l.submit("name: t"); l.end(exit(0), all) }, nil},
		"failed":   {func(l *lab) { failing(l, "name: t, array: 0") }, []fleet.Cause{fleet.Retry}},
		"reverted": {func(l *lab) { failing(l, "name: t") }, []fleet.Cause{fleet.Retry}},
	} {
		l := newLab(t, "m1")
		c.reach(l)
		for _, cause := range []fleet.Cause{fleet.Cancel, fleet.Pause, fleet.Resume, fleet.Modify, fleet.Retry} {
			if !slices.Contains(c.allowed, cause) {
				l.refused(asking("t", cause), "cannot "+string(cause)+" t: its state is "+state+",")
			}
		}
	}
}

func TestEveryRowOfTheSubtaskTable(t *testing.T) {
	const one = "name: t, array: 0-1%1"
	lose := func(l *lab) {
		l.members[l.state.Doc.Placements.Get("k.t.0").GetMember()].silent = true
		l.pass(4 * time.Minute)
	}
	for name, c := range map[string]struct {
		task  string
		story func(*lab)
		want  string
	}{
		"pending to running":              {one, func(*lab) {}, "pending:1 running:0"},
		"pending and running to paused":   {one, func(l *lab) { l.ask(fleet.Pause) }, "paused:0-1"},
		"pending and running to canceled": {one, func(l *lab) { l.ask(fleet.Cancel) }, "canceled:0-1"},
		"pending to failed, as it can never start again": {"name: t, idempotent: false, migrate: state", func(l *lab) {
			l.ask(fleet.Pause)
			lose(l)
			l.ask(fleet.Resume)
		}, "failed:0"},
		"running to succeed": {one, func(l *lab) { l.end(exit(0), first) }, "running:1 succeed:0"},
		"running to failed":  {one, func(l *lab) { l.end(exit(1), first) }, "running:1 failed:0"},
		"running to pending, on failover": {one, func(l *lab) {
			l.ask(fleet.Pause)
			l.ask(fleet.Resume)
			l.do(&pb.TaskRequest{
				Keyspace: "k", Name: "t", Action: pb.TaskAction_TASK_ACTION_MODIFY,
				Modification: &pb.Modification{AtOnce: new(uint32(2))},
			})
			l.do(&pb.TaskRequest{
				Keyspace: "k", Name: "t", Action: pb.TaskAction_TASK_ACTION_MODIFY,
				Modification: &pb.Modification{AtOnce: new(uint32(1))},
			})
			lose(l)
		}, "pending:0 running:1"},
		"no failover if it is not idempotent": {"name: t, idempotent: false", lose, "failed:0"},
		"paused to pending": {one, func(l *lab) {
			l.ask(fleet.Pause)
			l.cordon("m1", pb.Cordon_CORDON_SET)
			l.cordon("m2", pb.Cordon_CORDON_SET)
			l.ask(fleet.Resume)
		}, "pending:0-1"},
		"paused to canceled": {one, func(l *lab) { l.ask(fleet.Pause); l.ask(fleet.Cancel) }, "canceled:0-1"},
		"failed and canceled to pending": {one + ", on_error: revert",
			func(l *lab) { l.end(exit(1), all); l.end(nil, all); l.ask(fleet.Retry) }, "pending:1 running:0"},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, "m1", "m2")
			l.submit(c.task)
			c.story(l)
			l.wantSubtasks(c.want)
		})
	}
}
