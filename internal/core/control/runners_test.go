package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/reason"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	startRunner  = pb.RunnerAction_RUNNER_ACTION_START
	updateRunner = pb.RunnerAction_RUNNER_ACTION_UPDATE
	stopRunner   = pb.RunnerAction_RUNNER_ACTION_STOP
	forgetRunner = pb.RunnerAction_RUNNER_ACTION_FORGET

	// wholeMember is a pool of whose runners one fits a member.
	wholeMember = "command: [x], needs: {cpu: 40}"
)

// poolFile is given the inside of a pool's YAML map, and has defaults for the keys that every pool needs.
func poolFile(pool string) []byte {
	for _, usual := range [][2]string{{"name:", "ci"}, {"repository:", "lab/code"}, {"credential:", "TOKEN"}} {
		if !strings.Contains(pool, usual[0]) {
			pool = usual[0] + " " + usual[1] + ", " + pool
		}
	}
	return []byte("{kind: pool, keyspace: k, " + pool + "}")
}

func (w *world) pooling(pool string) *pb.ApplyRequest {
	w.t.Helper()
	file, err := spec.Parse("test", poolFile(pool))
	if err != nil {
		w.t.Fatalf("%v", err)
	}
	return &pb.ApplyRequest{Definitions: []*pb.Definition{file.Definitions[0].Definition}}
}

// pooled is a lab with the pool ci, in which a test plays the warm-pool service.
func pooled(t *testing.T, pool string, members ...string) *lab {
	l := newLab(t, members...)
	l.do(secretIn("k", "TOKEN", "sealed"))
	l.do(l.pooling(pool))
	return l
}

func aboutRunner(action pb.RunnerAction, name string, r *pb.Runner) *pb.RunnerRequest {
	r.Pool = "ci"
	return &pb.RunnerRequest{PoolKeyspace: "k", Action: action, Name: name, Runner: r}
}

func (l *lab) serve(action pb.RunnerAction, name string, r *pb.Runner) {
	l.t.Helper()
	l.wantCode(l.writeAs(fleet.WarmPool, aboutRunner(action, name, r)), 0, action, name)
	l.pass(time.Second)
}

// wantRunners checks what the service is told, written as name@member:state, then any reason to give way.
func (l *lab) wantRunners(want string) {
	l.t.Helper()
	var all []string
	for _, r := range l.runners() {
		text := fmt.Sprintf("%s@%s:%s", r.GetName(), r.GetMember(), fleet.Word(r.GetState()))
		if r.GetRunner().GetOusted() {
			text += " ousted"
		}
		all = append(all, text+reason.Aside(r.GetRunner().GetYield()))
	}
	l.same(strings.Join(all, " "), want)
}

func (l *lab) runners() (all []*pb.RunnerView) {
	list, _ := l.state.Views.Pools("")
	for _, entry := range list.GetPools() {
		all = append(all, entry.GetRunners()...)
	}
	return all
}

// park has a member say that its guests have been parked for this long.
func (l *lab) park(member string, since time.Duration) {
	l.members[member].meddle = func(order *pb.Order, r *pb.Report) {
		l.report(member, order, r)
		r.Yield = &pb.Yield{Why: "its owner is back", Since: durationpb.New(since)}
	}
	l.pass(time.Second)
}

func TestARunnerRunsOnceAndIsChargedToItsPoolsAccount(t *testing.T) {
	l := newLab(t, "m1")
	l.members["m1"].gpus = 1
	l.pass(time.Second)
	l.do(secretIn("k", "TOKEN", "sealed"))
	file, err := spec.Parse("test", []byte("{kind: account, name: builds, users: [admin]}"))
	l.wantCode(err, 0)
	l.do(&pb.ApplyRequest{Definitions: []*pb.Definition{file.Definitions[0].Definition}})
	l.do(l.pooling("command: [x], needs: {gpus: 1}, account: builds, max: 2"))
	l.serve(startRunner, "", &pb.Runner{})
	l.serve(startRunner, "", &pb.Runner{})
	l.wantCode(l.writeAs(fleet.WarmPool, aboutRunner(startRunner, "", &pb.Runner{})), fleet.TryLater, "beyond max")
	l.takeOver()
	l.pass(time.Second)
	l.wantRunners("ci-1@m1:running ci-2@:waiting")
	order := l.members["m1"].assignment.GetOrders()[0]
	given := l.state.Doc.Specs.Get(order.GetSpec())
	l.same(fmt.Sprint(order.GetGpus(), given.GetPool(), given.GetBatch().GetOnce(), given.GetExclusive()),
		"[m1-0]citrue false")

	l.wantCode(l.writeAs(fleet.WarmPool, aboutRunner(forgetRunner, "ci-1", &pb.Runner{})), fleet.Conflict,
		"forgetting one that runs")
	l.end(exit(0), func(r *fakeRun) bool { return r.order.GetName() == "ci-1" })
	l.wantRunners("ci-1@m1:ended ci-2@m1:running")
	l.same(fmt.Sprint(l.runners()[0].GetSucceeded()), "true")
	l.serve(forgetRunner, "ci-1", &pb.Runner{})
	l.end(exit(3), all)
	l.pass(time.Minute)
	l.wantRunners("ci-2@m1:ended")
	l.has(l.runners()[0].GetDetail(), "exited with code 3")
	l.want("")

	payers := fleet.Set{}
	for _, e := range l.events {
		for _, c := range e.GetCharges() {
			payers.Add(fmt.Sprint(c.GetUser(), " ", c.GetAccount(), " ", c.GetGpuSeconds() > 0))
		}
	}
	l.same(strings.Join(payers.Sorted(), ", "), "admin builds true")
}

func TestARunnerNeedsAMemberThatConfinesEvenItsOwner(t *testing.T) {
	l := newLab(t, "m1")
	l.members["m1"].exposed = true
	l.pass(time.Second)
	l.do(secretIn("k", "TOKEN", "sealed"))
	l.has(l.do(l.pooling("command: [x]")).GetEffects()[0].GetNote(), "cannot confine")
	l.wantCode(l.writeAs(fleet.WarmPool, aboutRunner(startRunner, "", &pb.Runner{})), fleet.Invalid)
}

func TestGitHubsRunnerIsOnlyFetchedWithAChecksum(t *testing.T) {
	l := pooled(t, "env: {A: b}", "m1")
	req := aboutRunner(startRunner, "", &pb.Runner{})
	req.Downloads = []*pb.RunnerDownload{{Architecture: "x64", Url: "http://127.0.0.1/runner"}}
	l.wantCode(l.writeAs(fleet.WarmPool, req), fleet.Invalid)
	req.Downloads[0].Sha256 = strings.ToUpper(someManifest)
	l.wantCode(l.writeAs(fleet.WarmPool, req), 0)
	given := l.state.Doc.Specs.Get(l.task("ci-1").GetWork().GetSpec())
	l.has(fmt.Sprint(given.GetCommand(), given.GetSetup(), given.GetEnv()), "[./run.sh]",
		"x64 http://127.0.0.1/runner "+someManifest, "A:b")
}

func TestAnIdleRunnerGivesWayToATaskOnceItIsDeregistered(t *testing.T) {
	l := pooled(t, wholeMember, "m1")
	l.serve(startRunner, "", &pb.Runner{})
	l.serve(updateRunner, "ci-1", &pb.Runner{Id: 7})
	l.submit("name: t, slots: 40, priority: 1024")
	l.serve(startRunner, "", &pb.Runner{})
	l.pass(time.Minute)
	l.wantRunners("ci-1@m1:running (a task waits for its room) ci-3@:waiting")
	l.wantCode(l.writeAs(fleet.WarmPool, aboutRunner(stopRunner, "ci-1", &pb.Runner{})), fleet.Conflict,
		"a stop by one who missed its registration")
	l.serve(stopRunner, "ci-1", &pb.Runner{Id: 7})
	l.want("t@m1:running#1")
	l.same(fmt.Sprint(l.runners()[0].GetStopped(), l.runners()[0].GetInterrupted()), "true false")
	l.wantCode(l.writeAs(fleet.WarmPool, aboutRunner(updateRunner, "ci-1", &pb.Runner{Id: 8})), fleet.Conflict,
		"registering one that was stopped")
}

func TestARunnerThatTookAJobMeanwhileStays(t *testing.T) {
	l := pooled(t, wholeMember, "m1")
	l.serve(startRunner, "", &pb.Runner{})
	l.submit("name: t, slots: 40, priority: 1")
	l.wantRunners("ci-1@m1:running (a task waits for its room)")
	l.serve(updateRunner, "ci-1", &pb.Runner{Busy: true})
	l.serve(updateRunner, "ci-1", &pb.Runner{})
	l.pass(time.Hour)
	l.wantRunners("ci-1@m1:running")
	l.want("ci-1@m1:running#1")
}

func TestARunnerThatAJobWaitsForQueuesLikeATask(t *testing.T) {
	l := pooled(t, wholeMember+", priority: 100", "m1")
	l.submit("name: first, slots: 40, priority: 1")
	l.serve(startRunner, "", &pb.Runner{})
	l.serve(startRunner, "", &pb.Runner{})
	l.submit("name: t, slots: 40")
	l.serve(updateRunner, "ci-3", &pb.Runner{Wanted: true})
	var order []string
	l.end(exit(0), func(r *fakeRun) bool { order = append(order, r.order.GetName()); return true })
	l.pass(time.Second)
	l.same(strings.Join(order, " "), "first ci-3 t ci-2")
}

func TestWhatMakesARunnerGiveWay(t *testing.T) {
	for name, c := range map[string]struct {
		happens    func(*lab)
		idle, busy string
	}{
		"a drain":          {func(l *lab) { l.cordon("m1", pb.Cordon_CORDON_DRAIN) }, " (m1 is drained)", ""},
		"a cordon":         {func(l *lab) { l.cordon("m1", pb.Cordon_CORDON_SET) }, "", ""},
		"the owner's load": {func(l *lab) { l.members["m1"].owner = 0.99 }, " (the owner of m1 is back)", ""},
		"a brief parking":  {func(l *lab) { l.park("m1", time.Second) }, " (its owner is back)", ""},
		"the owner staying": {func(l *lab) { l.park("m1", time.Minute) }, " ousted (its owner is back)",
			" ousted (its owner is back)"},
		"new labels":    {func(l *lab) { l.do(l.pooling("command: [x], labels: [gpu]")) }, " (its pool has changed)", ""},
		"a new command": {func(l *lab) { l.do(l.pooling("command: [y]")) }, " (its pool has changed)", ""},
		"another warm":  {func(l *lab) { l.do(l.pooling("command: [x], warm: 3")) }, "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			l := pooled(t, "command: [x]", "m1", "m2")
			l.cordon("m2", pb.Cordon_CORDON_SET)
			l.serve(startRunner, "", &pb.Runner{})
			l.serve(startRunner, "", &pb.Runner{})
			l.serve(updateRunner, "ci-2", &pb.Runner{Id: 7, JobId: 70})
			l.cordon("m2", pb.Cordon_CORDON_LIFT)
			c.happens(l)
			l.pass(5 * time.Minute)
			// The leader has neither stopped nor moved one.
			l.wantRunners("ci-1@m1:running" + c.idle + " ci-2@m1:running" + c.busy)
			if move := l.lastMove(); move != nil {
				t.Fatalf("a runner was moved: %v", move)
			}
		})
	}
}

func TestARunnerThatIsCutShortIsNotStartedAgain(t *testing.T) {
	for name, happens := range map[string]func(*lab){
		"its member is lost": func(l *lab) { l.members["m1"].silent = true },
		"its machine restarts": func(l *lab) {
			for _, run := range l.runs {
				run.interrupted = true
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := pooled(t, "command: [x], prefer: [member=m1]", "m1", "m2")
			l.serve(startRunner, "", &pb.Runner{})
			l.serve(updateRunner, "ci-1", &pb.Runner{Id: 7, JobId: 70})
			happens(l)
			l.pass(5 * time.Minute)
			l.wantRunners("ci-1@m1:ended")
			l.same(fmt.Sprint(l.runners()[0].GetInterrupted()), "true")
		})
	}
}

func TestAnIdleRunnerIsNotCountedOnWhileItsMemberIsDown(t *testing.T) {
	l := pooled(t, "command: [x]", "m1")
	l.serve(startRunner, "", &pb.Runner{})
	l.serve(startRunner, "", &pb.Runner{})
	l.serve(updateRunner, "ci-2", &pb.Runner{Id: 7, JobId: 70})
	l.members["m1"].silent = true
	l.pass(10 * time.Second)
	l.wantRunners("ci-1@m1:running (m1 is down) ci-2@m1:running")
	l.serve(stopRunner, "ci-1", &pb.Runner{})
	l.members["m1"].silent = false
	l.pass(5 * time.Second)
	l.wantRunners("ci-1@m1:ended (m1 is down) ci-2@m1:running")
}

func TestUsersMayOnlyCancelARunner(t *testing.T) {
	l := pooled(t, "command: [x]", "m1", "m2")
	l.serve(startRunner, "", &pb.Runner{})
	for _, cause := range []fleet.Cause{fleet.Pause, fleet.Modify, fleet.Retry} {
		l.refused(asking("ci-1", cause), "it is a runner")
	}
	l.refused(&pb.DeleteRequest{Keyspace: "k", Names: []string{"ci-1"}}, "is a runner of the pool ci")
	l.refused(&pb.MoveRequest{Keyspace: "k", Name: "ci-1", Member: "m2"}, "is a runner, which never moves")
	l.refused(&pb.PinRequest{Keyspace: "k", Name: "ci-1", Member: "m2"}, "is a runner, which never moves")
	l.refused(asking("ci", fleet.Cancel), "ci is a pool")
	l.do(asking("ci-1", fleet.Cancel))
	l.pass(time.Second)
	l.wantRunners("ci-1@m1:ended")
}
