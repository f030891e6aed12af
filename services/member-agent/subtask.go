//go:build linux

package agent

import (
	"cmp"
	"errors"
	"math"
	"time"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/keeper"
	"github.com/sublet/sublet/services/member-agent/proc"
)

// addSubtask adds the facts of work that runs to an end.
func (v *view) addSubtask(bootID string) {
	f, once := &v.facts, v.spec.GetBatch().GetOnce()
	// A restart of the machine may have cut off the files of a run that had ended, so that run does not count.
	cutShort := func(run *pb.Run) bool { return run.GetInterrupted() || run.GetBootId() != bootID }
	// The leader may order another attempt before it has heard that one succeeded.
	if last := v.lastGuest; last.GetEnded() && last.GetSucceeded() && !cutShort(last) {
		v.guest, f.Started, f.Proved = last, true, true
	}
	untraced := once && v.guest == nil && v.record.GetBegunAttempt() == v.order.GetAttempt() && v.order.GetAttempt() > 0
	v.interrupted = untraced || v.guest.GetEnded() && cutShort(v.guest)
	f.Subtask, f.Started, f.SetUp = true, f.Started || untraced, v.setUp || len(v.spec.GetSetup()) == 0
	f.Finished = v.order.GetCollect() || v.guest.GetEnded() && !v.interrupted || v.interrupted && once && v.order.GetGoal() == pb.Goal_GOAL_RUN
	f.Collected, f.Overdue = v.attempt.ending != nil, v.timeLeft() <= 0
	if v.order.GetGoal() == pb.Goal_GOAL_STOP {
		f.SnapshotDue = v.guest != nil && !v.attempt.rested && !f.Finished && snapshotEvery(v.spec) > 0
	}
}

// timeLeft is how long a running subtask has until its limit.
func (v view) timeLeft() time.Duration {
	limit := v.spec.GetBatch().GetTime().AsDuration()
	if limit == 0 || v.guest == nil || v.guest.GetStopAt() != 0 || v.guest.GetParking() != nil {
		return math.MaxInt64
	}
	return limit - v.order.GetRanFor().AsDuration() - keeper.Ran(v.guest, proc.Now())
}

func (w *worker) expire(v view) error {
	why := "ran out of its time of " + units.Duration(v.spec.GetBatch().GetTime().AsDuration())
	return w.agent.keeper.End(&pb.StopRun{Key: v.guest.GetLaunch().GetKey(), Why: why, ExitCode: keeper.ExitOverdue})
}

// addEnding completes the report of a subtask that has no process left.
func (v view) addEnding(r *pb.Report) {
	switch end, failure := v.attempt.ending, v.attempt.failure; {
	case end != nil:
		r.Outcome, r.Detail, r.Interrupted = end.Outcome, end.detail, end.interrupted
	case failure != nil && !v.facts.Started && !r.GetLost() && r.GetGoal() == pb.Goal_GOAL_RUN:
		r.Outcome = &pb.Outcome{ExitCode: 1, Unstarted: true, SetupFailed: errors.Is(failure, errSetup)}
	case v.interrupted && !v.guest.GetInterrupted():
		r.Detail, r.Interrupted = "had ended when its machine restarted, but its files may not have reached the disk", true
	}
	r.Detail = cmp.Or(r.GetDetail(), "was stopped")
}
