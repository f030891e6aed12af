//go:build linux

package enforce

import (
	"context"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const settleEvery = 2 * time.Millisecond

// Still holds a run, takes it off its cards and stops its processes, as for a parking.
// Once the hold is lifted it is woken like any parked run.
func (e *Enforcer) Still(ctx context.Context, key string) error {
	if err := e.Supervisor.Hold(&pb.HoldRun{Key: key, Hold: &pb.Hold{}}); err != nil {
		return err
	}
	// Nothing new is begun on a run that is held.
	for e.busyWith(key) {
		if !bus.Pause(ctx, settleEvery) {
			return ctx.Err()
		}
	}
	runs, _ := e.Supervisor.Runs(func(run *pb.Run) bool {
		return reconcile.KeyOf(run) == key && reconcile.Living(run) && run.GetStopAt() == 0
	})
	if len(runs) == 0 {
		return supervisor.ErrNoGuest
	}
	if err := e.read(ctx, e.cardsOf(runs[0].GetLaunch().GetAllowance().GetGpus())...); err != nil {
		return err
	}
	return e.takeAside(ctx, runs[0], runs[0].GetParking().GetWhy(), func(err error) error { return err })
}

func (e *Enforcer) busyWith(key string) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.states[key] != nil && e.states[key].busy
}
