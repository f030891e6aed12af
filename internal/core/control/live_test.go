package control

import (
	"fmt"
	"testing"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// newMixedLab has the members bare, which has no CRIU, and m1 and m2. Those dump whenever their orders allow it.
func newMixedLab(t *testing.T) *lab {
	l := newLab(t, "bare", "m1", "m2")
	l.members["bare"].restoring = &pb.Restoring{Lack: "it has no CRIU"}
	for _, name := range []string{"m1", "m2"} {
		m, report := l.members[name], l.members[name].meddle
		m.restoring = &pb.Restoring{Owners: true, Others: true, Platform: &pb.Platform{}}
		m.meddle = func(order *pb.Order, r *pb.Report) {
			if report(order, r); order.GetGoal() != pb.Goal_GOAL_RECEIVE {
				r.Process = &pb.ProcessReport{Platform: &pb.Platform{}}
				r.Process.Imaged = order.GetGoal() == pb.Goal_GOAL_STOP && !order.GetNoDump()
			}
		}
	}
	l.pass(2 * second)
	return l
}

func (l *lab) moved(to string) string {
	l.move("t", to)
	l.pass(5 * second)
	return fleet.Word(l.lastMove().GetHow())
}

func TestTheWayIsChosenForEachMove(t *testing.T) {
	l := newMixedLab(t)
	l.submit("name: t")
	l.want("t@m1:running#1")
	l.has(l.why("t"), "it moves live to a member such as m2", "bare cannot restore its process, as it has no CRIU")
	l.cordon("m1", pb.Cordon_CORDON_DRAIN)
	l.pass(5 * second)
	l.same(l.lastMove().GetTo()+" "+fleet.Word(l.lastMove().GetHow()), "m2 process")
	l.same(l.moved("bare"), "state")
	l.has(l.why("t"), "it gets its stop signal, since bare cannot dump it")
	l.same(l.moved("m2"), "state")
}

func TestWhyNamesALayerThatRulesOutADump(t *testing.T) {
	l := newMixedLab(t)
	l.members["m1"].libc = "2.36"
	l.pass(2 * second)
	req := l.submitting("name: t")
	req.Definitions[0].Spec.Layers = []*pb.Layer{{Kind: fleet.DataLayer, Path: "/nix/data", Manifest: someManifest}}
	l.do(req)
	l.pass(second)
	l.has(l.why("t"), "it gets its stop signal, since its layer at /nix/data lies among the system's files")
}

func TestProgramsPreferMembersThatTheyCouldLeaveAlive(t *testing.T) {
	l := newMixedLab(t)
	l.start("name: a", "name: b, migrate: state")
	l.want("a@m1:running#1 b@bare:running#1")
}

func TestAFailedRestoreIsFollowedByAMoveWithTheStopSignal(t *testing.T) {
	l := newMixedLab(t)
	l.submit("name: t")
	report := l.members["m2"].meddle
	l.members["m2"].meddle = func(order *pb.Order, r *pb.Report) {
		if report(order, r); order.GetGoal() == pb.Goal_GOAL_RUN && !order.GetNoDump() && order.GetMove() != "" {
			r.Phase, r.Proved, r.Detail = pb.Phase_PHASE_ENDED, false, "could not be restored"
		}
	}
	l.move("t", "m2")
	l.pass(10 * second)
	first, second := l.lastEvent("move.reverted").GetMove(), l.lastMove()
	l.same(fmt.Sprint(first.GetFollowedBy(), " ", second.GetFollows(), " ", fleet.Word(second.GetHow())), "mv2 mv1 state")
	l.has(second.GetOutcome(), "could not be restored")
	l.want("t@m2:running#4")
}

func TestADumpWaitsForAMemberThatCanRestoreIt(t *testing.T) {
	l := newMixedLab(t)
	l.submit("name: t")
	l.ask(fleet.Pause)
	l.cordon("m1", pb.Cordon_CORDON_SET)
	l.cordon("m2", pb.Cordon_CORDON_SET)
	l.ask(fleet.Resume)
	l.pass(minute)
	l.want("t@m1:stopped#1")
	l.has(l.why("t"), "rests as a dump")

	l.refused(&pb.TaskRequest{
		Keyspace: "k", Name: "t", Action: pb.TaskAction_TASK_ACTION_MODIFY,
		Modification: &pb.Modification{Fallback: pb.Fallback_FALLBACK_RESTART},
	}, "migrate: process")
	l.do(&pb.TaskRequest{
		Keyspace: "k", Name: "t", Action: pb.TaskAction_TASK_ACTION_MODIFY,
		Modification: &pb.Modification{Migrate: pb.Migrate_MIGRATE_STATE},
	})
	l.pass(10 * second)
	l.want("t@bare:running#2")
}

func TestAPauseIsByTheStopSignalIfNoOtherMemberCouldRestore(t *testing.T) {
	l := newMixedLab(t)
	l.submit("name: t, avoid: member=m2")
	l.ask(fleet.Pause)
	l.cordon("m1", pb.Cordon_CORDON_SET)
	l.ask(fleet.Resume)
	l.pass(10 * second)
	l.want("t@bare:running#2")
}
