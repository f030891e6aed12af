package control

import (
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var someManifest = strings.Repeat("ab", 32)

// lab is a world whose members run subtasks, each until the test gives it an end.
type lab struct {
	*world
	runs map[string]*fakeRun
	// fate is asked at every beat how a running subtask ends, and returns nil while it does not.
	fate func(run *fakeRun) *pb.Outcome
	// succeeded counts the real successes of each subtask.
	succeeded map[string]int
}

// fakeRun is what a member knows of one directory.
type fakeRun struct {
	member      string
	order       *pb.Order
	spec        *pb.Spec
	outcome     *pb.Outcome
	interrupted bool
}

func (r *fakeRun) subtask() string {
	return fmt.Sprintf("%s/%d/%s/%d", r.order.GetName(), r.spec.GetBatch().GetStep(),
		fleet.Word(r.spec.GetBatch().GetStage()), r.order.GetIndex())
}

func newLab(t failer, members ...string) *lab {
	l := &lab{
		world: newWorld(t, members...), runs: map[string]*fakeRun{}, succeeded: map[string]int{},
		fate: func(*fakeRun) *pb.Outcome { return nil },
	}
	for name, m := range l.members {
		m.meddle = func(order *pb.Order, r *pb.Report) { l.report(name, order, r) }
	}
	return l
}

func (l *lab) report(member string, order *pb.Order, r *pb.Report) {
	key := member + "/" + order.GetDirectory().GetName()
	if !order.GetSubtask() || order.GetGoal() == pb.Goal_GOAL_RECEIVE {
		return
	}
	run := l.runs[key]
	// As an agent does, it never runs a directory again that has succeeded.
	if run == nil || run.order.GetAttempt() != order.GetAttempt() && !run.outcome.GetSucceeded() {
		run = &fakeRun{member: member}
		l.runs[key] = run
	}
	if run.order = order; l.state.Doc.Specs.Get(order.GetSpec()) != nil {
		run.spec = l.state.Doc.Specs.Get(order.GetSpec())
	}
	if order.GetGoal() == pb.Goal_GOAL_RUN && run.outcome == nil && !run.interrupted && run.spec != nil {
		if run.outcome = l.fate(run); run.outcome.GetSucceeded() {
			l.succeeded[run.subtask()]++
		}
	}
	r.Begun = !run.outcome.GetUnstarted()
	if r.RanFor = durationpb.New(time.Second); run.interrupted {
		r.Phase, r.Interrupted, r.Detail = pb.Phase_PHASE_ENDED, true, "ended when its machine restarted"
	}
	switch {
	case run.outcome != nil:
		r.Phase, r.Outcome, r.Detail =
			pb.Phase_PHASE_ENDED, run.outcome, fmt.Sprint("exited with code ", run.outcome.GetExitCode())
		if r.Proved = run.outcome.GetSucceeded(); run.outcome.GetUnstarted() {
			r.Whole, r.Detail = false, "could not start"
		}
	case order.GetCollect() || run.interrupted && run.spec.GetBatch().GetOnce():
		r.Outcome, r.Interrupted = &pb.Outcome{ExitCode: 1}, true
	}
}

func exit(code uint32) *pb.Outcome {
	return &pb.Outcome{Succeeded: code == 0, ExitCode: code, Exited: true}
}

// end has whatever passes end so from now on, and lets a second go by.
func (l *lab) end(outcome *pb.Outcome, which func(*fakeRun) bool) {
	l.fate = func(run *fakeRun) *pb.Outcome {
		if which(run) {
			return outcome
		}
		return nil
	}
	l.pass(time.Second)
}

func all(*fakeRun) bool { return true }

func first(r *fakeRun) bool { return r.order.GetIndex() == 0 && stage(fleet.WorkStage)(r) }

func stage(s pb.Stage) func(*fakeRun) bool {
	return func(r *fakeRun) bool { return r.spec.GetBatch().GetStage() == s }
}

// submitting builds a request from the inside of a task's YAML map.
func (l *lab) submitting(task string) *pb.ApplyRequest {
	l.t.Helper()
	if !strings.Contains(task, "steps:") {
		task += ", command: [x]"
	}
	file, err := spec.Parse("test", []byte("{kind: task, keyspace: k, "+task+"}"))
	if err != nil {
		l.t.Fatalf("%v", err)
	}
	return &pb.ApplyRequest{Definitions: []*pb.Definition{file.Definitions[0].Definition}}
}

func (l *lab) submit(task string) { l.t.Helper(); l.do(l.submitting(task)); l.pass(time.Second) }

func asking(name string, cause fleet.Cause) *pb.TaskRequest {
	req := &pb.TaskRequest{
		Keyspace: "k", Name: name, Action: pb.TaskAction(pb.TaskAction_value["TASK_ACTION_"+strings.ToUpper(string(cause))]),
	}
	if cause == fleet.Modify {
		req.Modification = &pb.Modification{Retries: new(uint32(0))}
	}
	return req
}

// ask is about the task t.
func (l *lab) ask(cause fleet.Cause) { l.t.Helper(); l.do(asking("t", cause)); l.pass(time.Second) }

func (l *lab) task(name string) *pb.Task { return l.state.Doc.Tasks.Get("k." + name) }

// states lists every state that a task has been in, from its events.
func (l *lab) states(name string) []string {
	var states []string
	for _, e := range l.events {
		word, isTask := strings.CutPrefix(e.GetKind(), "task.")
		if word == "submitted" {
			word = "pending"
		}
		if _, isState := pb.TaskState_value["TASK_STATE_"+strings.ToUpper(strings.ReplaceAll(word, "-", "_"))]; isTask &&
			isState && e.GetName() == name {
			states = append(states, word)
		}
	}
	return states
}

func (l *lab) wantStates(want string) { l.t.Helper(); l.same(strings.Join(l.states("t"), " "), want) }

// wantSubtasks checks those of the task t, written as state:indexes.
func (l *lab) wantSubtasks(want string) {
	l.t.Helper()
	var parts []string
	for state := fleet.SubPending; state <= fleet.SubPaused; state++ {
		if in := fleet.In(l.task("t").GetSubtasks(), state); len(in) > 0 {
			parts = append(parts, fleet.Word(state)+":"+in.String())
		}
	}
	l.same(strings.Join(parts, " "), want)
}

func (l *lab) refused(req WriteRequest, parts ...string) {
	l.t.Helper()
	err := l.try(req).Err
	if err == nil {
		l.t.Fatalf("%v was taken", req)
	}
	l.has(err.Error(), parts...)
}
