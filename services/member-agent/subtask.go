//go:build linux

package agent

import (
	"cmp"
	"errors"
	"math"
	"time"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/setups"
)

// addTimes adds what falls due for work that runs to an end.
func (v *view) addTimes() {
	f := &v.facts
	f.Overdue = v.timeLeft() <= 0
	if v.order.GetGoal() == pb.Goal_GOAL_STOP {
		f.SnapshotDue = v.Guest != nil && !v.attempt.rested && !f.Finished && snapshotEvery(v.spec) > 0
	}
}

// timeLeft is how long a running subtask has until its limit.
func (v view) timeLeft() time.Duration {
	limit := v.spec.GetBatch().GetTime().AsDuration()
	if limit == 0 || v.Guest == nil || v.Guest.GetStopAt() != 0 || v.Guest.GetParking() != nil {
		return math.MaxInt64
	}
	return limit - v.order.GetRanFor().AsDuration() - supervisor.Ran(v.Guest, proc.Now())
}

func (w *worker) expire(v view) error {
	why := "ran out of its time of " + units.Duration(v.spec.GetBatch().GetTime().AsDuration())
	return w.agent.keeper.End(&pb.StopRun{Key: v.Guest.GetLaunch().GetKey(), Why: why, ExitCode: supervisor.ExitOverdue})
}

func (v view) addEnding(r *pb.Report) {
	end := cmp.Or(v.attempt.ending, &ending{})
	if reconcile.AddEnding(r, v.Runs, v.facts, end.Outcome); end.Outcome != nil {
		r.Detail = end.detail
	} else if r.GetOutcome() != nil {
		r.Outcome.SetupFailed = errors.Is(v.attempt.failure, setups.ErrFailed)
	}
	if v.Guest != nil && v.record.GetVoidAttempt() == v.order.GetAttempt() {
		r.Detail = voided
	}
	r.Detail = cmp.Or(r.GetDetail(), "was stopped")
}
