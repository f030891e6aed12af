package control

import (
	"maps"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (w *world) backUp() map[string]proto.Message { return maps.Clone(w.stored) }

// restore starts a leader on an earlier document. Members stay away until they are told to return.
func (w *world) restore(backup map[string]proto.Message) {
	head := proto.CloneOf(backup[fleet.HeadKey].(*pb.Head))
	head.Incarnation, head.Restored = "restored", true
	w.stored = backup
	w.stored[fleet.HeadKey] = head
	for _, m := range w.members {
		m.silent = true
	}
	w.story()
	w.takeOver()
}

func (m *member) holdings() (held []*pb.Holding) {
	for _, o := range m.assignment.GetOrders() {
		if o.GetGoal() == pb.Goal_GOAL_RUN {
			held = append(held, &pb.Holding{
				Directory: o.GetDirectory().GetName(), Placement: fleet.ReplicaID(o.GetKeyspace()+"."+o.GetName(), o.GetIndex()),
				Serial: o.GetSerial(), Spec: o.GetSpec(), Attempt: o.GetAttempt(), Alive: true,
			})
		}
	}
	return held
}

func (w *world) claim(name string, held ...*pb.Holding) {
	m := w.members[name]
	beat := m.beat(name, w.now.Elapsed)
	beat.Beat.Incarnation, beat.Beat.Holdings = "test", &pb.Holdings{Directories: held}
	w.step(beat)
	m.silent, m.assignment = false, nil
}

func (w *world) returns(names ...string) {
	for _, name := range names {
		w.claim(name, w.members[name].holdings()...)
	}
	w.pass(time.Second)
}

func TestARestoredLeaderFollowsWhatMovedSinceTheBackup(t *testing.T) {
	for _, order := range [][]string{{"m1", "m2"}, {"m2", "m1"}} {
		w := newWorld(t, "m1", "m2")
		w.start("name: a, prefer: [member=m1]")
		backup := w.backUp()
		w.move("a", "m2")
		w.pass(2 * time.Second)
		w.want("a@m2:running#2")

		w.restore(backup)
		w.returns(order[0])
		w.pass(10 * time.Second)
		if got := w.members[order[0]].assignment; got != nil {
			t.Fatalf("%s was told %v before all had been heard", order[0], got)
		}
		w.returns(order[1])
		w.want("a@m2:running#2")
		w.has(w.story(), "fleet.restoring", "fleet.restored")
		if orders := w.members["m1"].assignment.GetOrders(); len(orders) > 0 {
			t.Errorf("the stale copy is to run: %v", orders)
		}
	}
}

func TestAMoveCaughtByABackupEndsWhereItReallyDid(t *testing.T) {
	for _, held := range []pb.Goal{pb.Goal_GOAL_RECEIVE, pb.Goal_GOAL_RUN} {
		w := newWorld(t, "m1", "m2")
		w.start("name: a, prefer: [member=m1]")
		w.members["m2"].meddle = stall(held)
		w.move("a", "m2")
		w.pass(2 * time.Second)
		backup := w.backUp()
		w.members["m2"].meddle = nil
		w.pass(2 * time.Second)

		w.restore(backup)
		w.returns("m1", "m2")
		w.want("a@m2:running#2")
	}
}

func TestWorkThatTheBackupLacksIsLeftToRunUntilADrain(t *testing.T) {
	w := newWorld(t, "m1")
	backup := w.backUp()
	w.start("name: later")
	directory := w.members["m1"].holdings()[0].GetDirectory()

	w.restore(backup)
	w.returns("m1")
	w.has(w.lastEvent("member.cordoned").GetText(), "1 guest", "k.later.0")
	if spared := w.members["m1"].assignment.GetSpared(); len(spared) != 1 || spared[0] != directory {
		t.Fatalf("it is to spare %v", spared)
	}
	w.cordon("m1", pb.Cordon_CORDON_DRAIN)
	if spared := w.members["m1"].assignment.GetSpared(); len(spared) != 0 {
		t.Errorf("after a drain it is to spare %v", spared)
	}
}

func TestARestoredFleetGivesUpOnAMemberAndThenDoesNotBelieveIt(t *testing.T) {
	w := newWorld(t, "m1", "m2")
	w.start("name: a, prefer: [member=m1]")
	claimed := w.members["m1"].holdings()[0]
	claimed.Attempt, claimed.Directory = 9, "elsewhere"

	w.restore(w.backUp())
	w.returns("m1")
	w.pass(w.state.Doc.Settings().LostAfter)
	w.has(w.lastEvent("fleet.restored").GetText(), "except for m2")
	w.claim("m2", claimed)
	w.pass(time.Second)
	w.want("a@m1:running#1")
}

func TestSubtasksThatStartedSinceTheBackupAreAdopted(t *testing.T) {
	l := newLab(t, "m1")
	l.cordon("m1", pb.Cordon_CORDON_SET)
	l.submit("name: t, array: 0-1")
	backup := l.backUp()
	l.cordon("m1", pb.Cordon_CORDON_LIFT)
	l.pass(time.Second)

	l.restore(backup)
	l.returns("m1")
	l.wantSubtasks("running:0-1")
	l.end(exit(0), all)
	if task := l.task("t"); task.GetState() != fleet.Succeed || len(l.runs) != 2 {
		t.Errorf("it is %s after %d runs", task.GetState(), len(l.runs))
	}
}

func TestWhatMayNotRunTwiceIsPausedByARestore(t *testing.T) {
	l := newLab(t, "m1")
	l.submit("name: t, array: 0-1%1, idempotent: false")
	backup := l.backUp()
	l.end(exit(0), all)

	l.restore(backup)
	l.returns("m1")
	l.pass(2 * time.Second)
	for subtask, times := range l.succeeded {
		if times != 1 {
			t.Errorf("%s ran %d times", subtask, times)
		}
	}
	l.has(l.lastEvent("task.pausing").GetText(), "not idempotent")
}
