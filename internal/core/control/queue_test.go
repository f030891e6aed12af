package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// queueLab has four cores on each member, all of which may be booked, and the users ann and bob in the keyspace k.
func queueLab(t *testing.T, members ...string) *lab {
	l := newLab(t, members...)
	for _, m := range l.members {
		m.cores = 4
	}
	for _, user := range []string{"ann", "bob"} {
		l.enrolling(&pb.InviteRequest{Name: user, Role: pb.Role_ROLE_USER, Keyspaces: []string{"k"}})
	}
	l.set("reserve", "0")
	l.pass(time.Second)
	return l
}

func (l *lab) submitAs(user, task string) {
	l.t.Helper()
	l.wantCode(l.writeAs(user, l.submitting(task)), 0, task)
	l.pass(time.Second)
}

func (l *lab) accounts(accounts ...string) *pb.ApplyRequest {
	l.t.Helper()
	req := &pb.ApplyRequest{}
	for _, account := range accounts {
		file, err := spec.Parse("test", []byte("{kind: account, "+account+"}"))
		if err != nil {
			l.t.Fatalf("%v", err)
		}
		req.Definitions = append(req.Definitions, file.Definitions[0].Definition)
	}
	return req
}

func (l *lab) favourBob() {
	l.t.Helper()
	const ann, bob = 0.5, 1.0
	l.wantCode(l.writeAs(fleet.Priority, &pb.FairShares{
		Digest: fmt.Sprint(ann, bob), Values: []*pb.FairShare{{User: "ann", Value: ann}, {User: "bob", Value: bob}},
	}), 0)
}

// wantQueue checks the waiting tasks in order. Those in a stage other than sched are written name:stage.
func (l *lab) wantQueue(want string) {
	l.t.Helper()
	var rows []string
	for _, row := range l.state.Views.Queue(l.state.Doc.Rights(fleet.Admin)).GetTasks() {
		rows = append(rows, strings.TrimSuffix(row.GetName()+":"+row.GetStage(), ":sched"))
	}
	l.same(strings.Join(rows, " "), want)
}

// wantRunning names the task of each running subtask.
func (l *lab) wantRunning(want string) {
	l.t.Helper()
	var names []string
	for _, p := range l.state.Doc.Placements.All() {
		if p.GetMember() != "" && !fleet.Resting(p) && !fleet.Stopping(p) {
			names = append(names, p.GetProgram())
		}
	}
	l.same(strings.Join(names, " "), want)
}

func (l *lab) finish(name string, code uint32) {
	l.end(exit(code), func(r *fakeRun) bool { return r.order.GetName() == name })
}

func TestTheOrderIsPriorityThenFairShareThenAge(t *testing.T) {
	l := queueLab(t, "m1")
	l.submit("name: hog, slots: 4")
	l.submitAs("ann", "name: a1, slots: 4")
	l.submitAs("bob", "name: b1, slots: 4")
	l.submitAs("ann", "name: a2, slots: 4")
	l.submitAs("bob", "name: humble, slots: 4, priority: 600")
	l.wantQueue("a1 b1 a2 humble")
	l.favourBob()
	l.wantQueue("b1 a1 a2 humble")

	// The table outlives both the service and the leader.
	l.takeOver()
	l.pass(time.Second)
	l.wantQueue("b1 a1 a2 humble")
	l.set("plugins", "none")
	l.wantQueue("a1 b1 a2 humble")
	l.set("plugins", "Age, FairShare")
	l.finish("hog", 0)
	l.wantRunning("b1")
}

func TestAgeMakesUpForAPoorShare(t *testing.T) {
	l := queueLab(t, "m1")
	l.set("precedence.fairshare", "20s")
	l.submit("name: hog, slots: 4")
	l.favourBob()
	l.submitAs("ann", "name: old, slots: 4")
	l.pass(7 * time.Second)
	l.submitAs("bob", "name: soon, slots: 4")
	l.pass(3 * time.Second)
	l.submitAs("bob", "name: late, slots: 4")
	l.wantQueue("soon old late")
}

func TestASweepDoesNotKeepANewcomerWaiting(t *testing.T) {
	l := queueLab(t, "m1")
	l.submitAs("ann", "name: sweep, array: 0-999, slots: 2, time: 1m")
	l.submitAs("bob", "name: one, slots: 2")
	l.favourBob()
	l.end(exit(0), func(r *fakeRun) bool { return r.subtask() == "sweep/1/work/0" })
	l.wantRunning("one sweep")
}

func TestOthersTasksAreListedWithoutTheirNames(t *testing.T) {
	l := queueLab(t, "m1")
	l.enrolling(&pb.InviteRequest{Name: "cyd", Role: pb.Role_ROLE_USER})
	l.submit("name: hog, slots: 4")
	l.submitAs("ann", "name: secret, slots: 4")
	l.submitAs("ann", "name: later, after: [secret]")
	rows := l.state.Views.Queue(l.state.Doc.Rights("cyd")).GetTasks()
	if len(rows) != 1 || rows[0].GetUser() != "ann" || strings.Contains(rows[0].String(), "secret") {
		t.Errorf("an outsider sees %v", rows)
	}
}

func TestStartsAreEstimatedFromEachUsersPast(t *testing.T) {
	l := queueLab(t, "m1")
	l.submitAs("ann", "name: past, slots: 4")
	l.pass(99 * time.Second)
	l.finish("past", 0)
	l.submitAs("ann", "name: now, slots: 4")
	l.submitAs("bob", "name: next, slots: 4, time: 10m")
	l.submitAs("bob", "name: last, slots: 4, time: 10m")
	var waits []string
	for _, row := range l.state.Views.Queue(l.state.Doc.Rights("bob")).GetTasks() {
		waits = append(waits, row.GetEstimatedStart().AsTime().Sub(l.now.Wall).Round(10*time.Second).String())
	}
	l.same(strings.Join(waits, " "), "1m40s 11m40s")
}

func TestDependencies(t *testing.T) {
	for _, c := range []struct {
		after                string
		whileItRuns, ok, bad string
	}{
		{"first", "pending", "running", "failed"},
		{"start:first", "running", "running", "running"},
		{"ANY:first", "pending", "running", "running"},
		{"failed:first", "pending", "failed", "running"},
	} {
		for code, want := range []string{c.ok, c.bad} {
			l := queueLab(t, "m1")
			l.submit("name: hog, slots: 4")
			l.submit("name: first, slots: 1")
			l.submit("name: t, after: ['" + c.after + "']")
			l.wantQueue("first t:depend")
			l.has(l.story(), "queue.depend")
			l.finish("hog", 0)
			l.same(fleet.Word(l.task("t").GetState()), c.whileItRuns)
			l.finish("first", uint32(code))
			if l.same(fleet.Word(l.task("t").GetState()), want); want == "failed" {
				l.has(l.task("t").GetError().GetText(), "it was to run after "+c.after, "first ended as")
			}
		}
	}
}

func TestDependenciesThatCannotBeMet(t *testing.T) {
	l := queueLab(t, "m1")
	circle := l.submitting("name: a, after: [b]")
	circle.Definitions = append(circle.Definitions, l.submitting("name: b, after: ['any:a']").GetDefinitions()...)
	l.refused(circle, "makes a circle, a after b after a")
	l.refused(l.submitting("name: a, after: [a]"), "circle")
	l.wantQueue("")

	l.submit("name: first")
	l.submit("name: t, after: [first]")
	l.has(l.why("t"), "it waits for first to succeed")
	l.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"first"}})
	l.pass(2 * time.Second)
	l.has(l.task("t").GetError().GetText(), "first was deleted")
}

func TestABeginTimeOutlastsATakeover(t *testing.T) {
	l := queueLab(t, "m1")
	l.submit("name: t, begin: " + l.now.Wall.Add(20*time.Second).Format(time.RFC3339))
	l.takeOver()
	l.pass(18 * time.Second)
	l.wantQueue("t:depend")
	l.pass(2 * time.Second)
	l.wantRunning("t")
}

func TestAFormulaOrdersTheQueueOrSaysWhyItCannot(t *testing.T) {
	l := queueLab(t, "m1")
	for formula, want := range map[string]string{
		"gpu > 1 ? 1 : 0": "undeclared reference to 'gpu'", "user": "must give a number", "1 +": "at character 4",
	} {
		l.refused(&pb.SetRequest{Values: map[string]string{"formula": formula, "hold": "1s"}}, want)
	}
	l.same(l.state.Doc.Settings().Text("hold"), "10s")

	l.set("formula", "double(labels['rush'])")
	l.submit("name: hog, slots: 4, labels: {rush: 0}")
	l.submit("name: calm, slots: 4, labels: {rush: 0}")
	l.submit("name: rushed, slots: 4, labels: {rush: 2}")
	l.story()
	l.submit("name: t, slots: 4")
	l.wantQueue("rushed calm t:priority")
	l.has(l.story(), "queue.priority")
	l.has(l.why("t"), "waits for the formula plugin", "no such key: rush")
	l.end(exit(0), all)
	l.pass(2 * time.Second)
	l.wantQueue("t:priority")
	l.set("formula", "")
	l.has(l.story(), "queue.sched")
	l.wantRunning("t")
}

func TestBadAccountsChangeNothing(t *testing.T) {
	l := queueLab(t, "m1")
	l.do(l.accounts("name: lab", "name: vision, parent: lab, users: [ann]"))
	l.refused(l.accounts("name: other", "name: lab, parent: vision"), "makes a circle, lab in vision in lab")
	l.refused(l.accounts("name: other, parent: lba"), `did you mean "lab"`)
	l.refused(&pb.DeleteRequest{Keyspace: "k", Names: []string{"lab"}}, "has vision in it")
	l.wantCode(l.writeAs("ann", l.accounts("name: vision, parent: lab, users: [ann], shares: 99")), fleet.Forbidden)
	l.wantCode(l.writeAs("ann", &pb.FairShares{}), fleet.Forbidden)
	l.same(fmt.Sprint(l.state.Doc.Accounts.IDs(), l.state.Doc.Accounts.Get("vision").GetShares()), "[lab vision] 1")
}

func TestWhoMayUseAnAccountOrAnUrgentPriority(t *testing.T) {
	l := queueLab(t, "m1")
	l.do(l.accounts("name: lab, urgent: true", "name: vision, parent: lab, users: [ann]"))
	l.has(l.writeAs("bob", l.submitting("name: t, account: vision")).Error(), "bob is in no account")
	l.has(l.writeAs("bob", l.submitting("name: t, priority: 511")).Error(), "under 512 is for admins")
	l.submit("name: hog, slots: 4, priority: 1")
	l.submitAs("bob", "name: b")
	modify := asking("b", fleet.Modify)
	modify.Modification.Priority = new(uint32(1))
	l.has(l.writeAs("bob", modify).Error(), "under 512 is for admins")
	l.submitAs("ann", "name: t, priority: 511, account: vision")
	l.wantQueue("t b")

	l.do(l.accounts("name: vision, parent: lab"))
	l.wantQueue("b t:priority")
	l.has(l.why("t"), "the account vision no longer lists ann")
}

func TestLimits(t *testing.T) {
	l := queueLab(t, "m1", "m2")
	l.do(l.accounts("name: lab, limits: {cpu: 3}",
		"name: vision, parent: lab, users: [ann, bob], user_limits: {tasks: 2}"))
	l.has(l.writeAs("ann", l.submitting("name: wide, slots: 4")).Error(), "could never start",
		"the account lab may have 3 cores")
	l.submitAs("ann", "name: a, array: 1-9, slots: 1")
	l.submitAs("bob", "name: b, array: 1-9, slots: 1")
	l.set("limit.tasks", "3")
	l.submit("name: c, array: 1-9, slots: 1")
	l.wantRunning("a a b c c c")
	l.wantQueue("a:depend b:depend c:depend")
	l.has(l.why("a")+l.why("b"), "ann in vision may have 2 subtasks at once", "the account lab may have 3 cores at once")
	l.do(l.accounts("name: lab"))
	l.pass(time.Second)
	l.wantRunning("a a b b c c c")
}

func TestATaskCannotBeModifiedPastALimit(t *testing.T) {
	l := newLab(t, "m1")
	l.set("limit.cpu", "4")
	l.submit("name: t, slots: 2")
	l.refused(modifying(&pb.Modification{CpuMillis: new(uint32(8000))}), "cannot modify t")
	l.do(modifying(&pb.Modification{CpuMillis: new(uint32(4000))}))
}

func TestAnAccountIsNotOrphanedByWorkOfItsName(t *testing.T) {
	l := newLab(t, "m1")
	l.do(l.accounts("name: lab", "name: vision, parent: lab"))
	l.start("name: vision")
	l.refused(&pb.DeleteRequest{Keyspace: "k", Names: []string{"lab", "vision"}}, "the account lab has vision in it")
}
