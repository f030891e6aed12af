package control

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// equip gives a member cards of these models.
func (l *lab) equip(name string, models ...string) {
	l.members[name].gpus = len(models)
	l.members[name].describe = func(facts *pb.Facts) {
		for i, model := range models {
			facts.Gpus[i].Model = model
		}
	}
	l.pass(time.Second)
}

func TestFasterCoresAreChosen(t *testing.T) {
	l := newLab(t, "m1", "m2", "m3")
	for name, speed := range map[string]uint32{"m1": 50, "m2": 85, "m3": 100} {
		l.members[name].describe = func(facts *pb.Facts) { facts.Processor, facts.CoreSpeed = name, speed }
	}
	l.pass(time.Second)
	l.start("name: p")
	l.submit("name: t, array: 0-1")
	l.same(l.where("p")+l.where("t"), "m3 m3 m2 ")
	l.set("speed.cores", "m1=400")
	l.submit("name: u")
	l.same(l.where("u"), "m1 ")
	l.pass(15 * time.Second)
	l.same(l.where("p"), "m1 ")
	l.refused(&pb.SetRequest{Values: map[string]string{"speed.cores": "m1=fast"}}, "speed.cores", "NAME=NUMBER")
}

func TestFasterCardsAreChosenAndWorthAMove(t *testing.T) {
	l := newLab(t, "m1", "m2", "m3")
	l.equip("m1", "NVIDIA GeForce GTX 1080", "NVIDIA GeForce GTX 1080")
	l.equip("m2", "NVIDIA GeForce GTX 1080", "NVIDIA GeForce RTX 3090")
	l.submit("name: t, needs: {gpus: 1}, migrate: never")
	l.same(fmt.Sprint(l.state.Doc.Placements.Get("k.t.0").GetGpus()), "[m2-1]")
	l.start("name: p, needs: {gpus: 1}")
	l.pass(time.Minute)
	l.same(l.where("p"), "m1 ")
	l.equip("m3", "NVIDIA H100 80GB HBM3")
	l.pass(15 * time.Second)
	l.same(l.where("p")+fleet.Word(l.lastMove().GetCause()), "m3 gain")
	l.set("speed.gpus", "H100=50, GTX 1080=400")
	l.pass(90 * time.Second)
	l.same(l.where("p"), "m1 ")
}

func TestPortsAreBooked(t *testing.T) {
	l := newLab(t, "m1", "m2")
	for _, m := range l.members {
		m.describe = func(facts *pb.Facts) { facts.PortRange = &pb.PortRange{First: 21000, Count: 3} }
	}
	l.pass(time.Second)
	l.refused(l.submitting("name: t, needs: {ports: 4}"), "lends only 3 ports", "--port-range")
	l.submit("name: t, array: 0-2, needs: {ports: 2}")
	l.wantSubtasks("pending:2 running:0-1")
	l.has(l.why("t"), "is short of ports: 1 unbooked, 2 needed")
	// Rank 0 takes the last of one member's, and the next group has to meet on the other.
	l.start(pair, "name: h, replicas: 2, lockstep: true", "name: i, replicas: 2, lockstep: true")
	l.same(l.where("g")+l.where("h"), "m1 m2 m2 m1 ")
	l.has(l.why("i"), "for rank 0", "short of ports")
	if port := l.state.Doc.Groups.Get("k.g").GetMasterPort(); port < 21000 || port > 21002 {
		t.Errorf("the group meets at %d", port)
	}
	l.takeOver()
	l.same(fmt.Sprint(l.m1().GetBooked().GetPorts()), "3")
}

func TestASubtaskGoesBackToItsMember(t *testing.T) {
	l := newLab(t, "m1", "m2", "m3")
	l.cordon("m1", pb.Cordon_CORDON_SET)
	l.submit("name: t, steps: [{array: 0-1, command: [x]}, {array: 0-2, command: [y]}]")
	l.same(l.where("t"), "m2 m3 ")
	l.cordon("m1", pb.Cordon_CORDON_LIFT)
	l.end(&pb.Outcome{Succeeded: true, Exited: true, Output: someManifest},
		func(r *fakeRun) bool { return r.spec.GetBatch().GetStep() == 1 })
	l.same(l.where("t"), "m2 m3 m1 ")
	l.has(l.why("t/1"), "in the step before")
	l.ask(fleet.Cancel)
	// A hint gives way to a member's being closed, and nothing waits for it.
	l.cordon("m3", pb.Cordon_CORDON_SET)
	l.ask(fleet.Retry)
	l.same(l.where("t"), "m2 m1 m1 ")
	l.has(l.why("t/0"), "it last ran there")
}

func TestSubtasksGoWhereTheirUserHints(t *testing.T) {
	l := newLab(t, "m1", "m2", "m3")
	l.submit("name: t, array: 0-4, hints: {m3: 0-1, m2: [3, 4]}")
	l.same(l.where("t"), "m3 m3 m1 m2 m2 ")
	l.has(l.why("t/1"), "its hints name it")
	l.submit("name: u, steps: [{command: [x], hints: {m3: 0}}], prefer: [member=m2]")
	l.same(l.where("u"), "m2 ")
	l.cordon("m3", pb.Cordon_CORDON_SET)
	l.submit("name: v, hints: {m3: 0}")
	l.same(l.where("v"), "m1 ")

	for why, indexes := range map[string][]uint32{"two members for 2": {2, 4}, "not pairs": {1}} {
		wrong := l.submitting("name: w, array: 0-3, hints: {m1: 0-2, m2: 3}")
		wrong.Definitions[0].Recipe.Steps[0].Hints[1].Indexes = indexes
		l.refused(wrong, "hints", why)
	}
}

func TestATaskFollowsItsProgram(t *testing.T) {
	l := newLab(t, "m1", "m2", "m3")
	l.start("name: db, prefer: [member=m2]")
	l.submit("name: t, array: 0-1, colocate_with: db")
	l.want("db@m2:running#1 t@m2:running#1 t@m2:running#1")
	db, subtask := func() *pb.Order { return l.order(l.state.Doc.Replicas("k.db")[0]) }, l.state.Doc.Replicas("k.t")[1]
	l.same(l.order(subtask).GetUnit(), db().GetUnit())
	l.has(l.why("db"), "a task that is colocated with db runs beside it")
	l.refused(&pb.DeleteRequest{Keyspace: "k", Names: []string{"db"}}, "t colocates with db")

	l.takeOver()
	l.move("db", "m3")
	l.pass(pace)
	if !slices.Contains(db().GetAfter(), subtask.GetDirectory().GetName()) ||
		l.order(subtask).GetGoal() != pb.Goal_GOAL_STOP {
		t.Errorf("%v does not wait for %v", db(), l.order(subtask))
	}
	l.pass(5 * time.Second)
	l.want("db@m3:running#2 t@m3:running#2 t@m3:running#2")

	// A move that fails leaves them all where they were.
	l.members["m1"].meddle = crash
	l.move("db", "m1")
	l.pass(5 * time.Second)
	l.want("db@m3:running#4 t@m3:running#3 t@m3:running#3")

	l.cordon("m3", pb.Cordon_CORDON_DRAIN)
	l.pass(10 * time.Second)
	l.same(l.where("db")+l.where("t"), "m2 m2 m2 ")
	l.end(exit(0), all)
	l.wantSubtasks("succeed:0-1")
	l.do(&pb.DeleteRequest{Keyspace: "k", Names: []string{"db"}})
}

func TestWhatATaskMayBeColocatedWith(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.start(pair, "name: db, replicas: 0")
	l.refused(l.submitting("name: t, colocate_with: dv"), `no program "dv"`)
	l.refused(l.submitting("name: t, colocate_with: g"), "ranks of a group")
	live := l.submitting("name: t, migrate: process")
	live.Definitions[0].Program.ColocateWith = "db"
	l.refused(live, "use state")
	l.submit("name: t, colocate_with: db, idempotent: false")
	l.has(l.why("t"), "has no running replica of db")
	// What may not be stopped runs to its end where it is.
	l.start("name: db")
	l.pass(time.Second)
	l.move("db", map[string]string{"m1 ": "m2", "m2 ": "m1"}[l.where("db")])
	if l.pass(5 * time.Second); l.where("t") == l.where("db") {
		t.Error("it has moved")
	}
	l.wantSubtasks("running:0")
}

func TestCredentialsLeaveTheMetaOfATaskThatHasEnded(t *testing.T) {
	l := newLab(t, "m1")
	shown := func() string {
		detail, err := l.state.Views.Show(&pb.NameRequest{Keyspace: "k", Name: "t"})
		if err != nil {
			t.Fatal(err)
		}
		return detail.String()
	}
	l.submit("name: t, meta: {epochs: 3, token: hunter2}")
	l.has(shown(), "hunter2")
	l.end(exit(1), all)
	if l.has(shown(), "[redacted]", "epochs"); strings.Contains(shown(), "hunter2") {
		t.Errorf("it is still shown: %s", shown())
	}
	l.fate = func(run *fakeRun) *pb.Outcome {
		l.has(run.spec.GetBatch().GetMeta(), "hunter2")
		return exit(0)
	}
	l.ask(fleet.Retry)
	if l.wantSubtasks("succeed:0"); strings.Contains(fmt.Sprint(l.stored), "hunter2") {
		t.Errorf("it is still stored: %v", l.stored)
	}
}

func TestALoweredMaxMembersKeepsTheFullestMembers(t *testing.T) {
	l := newLab(t, "m1", "m2")
	l.submit("name: t, array: 0-99, slots: 20")
	l.same(l.where("t"), "m1 m2 m1 m2 ")
	lower := asking("t", fleet.Modify)
	lower.Modification.MaxMembers = new(uint32(1))
	l.do(lower)
	// The other member is never without a subtask when its next could start.
	for index := range uint32(4) {
		l.end(exit(0), func(r *fakeRun) bool { return r.order.GetIndex() == []uint32{1, 3, 0, 2}[index] })
	}
	l.same(l.where("t"), "m1 m1 ")
}
