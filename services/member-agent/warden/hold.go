//go:build linux

package warden

import (
	"context"
	"time"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const settleEvery = 2 * time.Millisecond

// Still holds a run, takes it off its cards and stops its processes, as for a parking. Once the hold is lifted it is woken like any parked run.
func (w *Warden) Still(ctx context.Context, key string) error {
	if err := w.Keeper.Hold(&pb.HoldRun{Key: key, Hold: &pb.Hold{}}); err != nil {
		return err
	}
	// Nothing new is begun on a run that is held.
	for w.busyWith(key) {
		if !bus.Pause(ctx, settleEvery) {
			return ctx.Err()
		}
	}
	runs, _ := w.Keeper.Runs(func(run *pb.Run) bool { return keyOf(run) == key && living(run) && run.GetStopAt() == 0 })
	if len(runs) == 0 {
		return supervisor.ErrNoGuest
	}
	if err := w.read(ctx, w.cardsOf(runs[0].GetLaunch().GetAllowance().GetGpus())...); err != nil {
		return err
	}
	return w.takeAside(ctx, runs[0], runs[0].GetParking().GetWhy(), func(err error) error { return err })
}

func (w *Warden) busyWith(key string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.wards[key] != nil && w.wards[key].busy
}

// Evicts says why a directory's guest has to give way to a shortage, or returns "". A portable one is left to its agent, which dumps it first.
func (w *Warden) Evicts(directory string) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.evicted[directory].why
}
