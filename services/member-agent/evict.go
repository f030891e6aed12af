//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/keeper"
	"github.com/sublet/sublet/services/member-agent/owner"
)

// Order gives an owner's order to the member in dir, whether or not its agent runs. waiting hears of what a reclaim waits for.
func Order(ctx context.Context, dir string, keeperCommand []string, req *pb.OwnerRequest, waiting func([]string)) (*pb.OwnerReply, error) {
	return owner.Ask(ctx, dir, req, waiting, func() error { return evict(ctx, dir, keeperCommand, waiting) })
}

// evict has all guests save and stop, since only an agent can park them. Its caller holds the agent's lock.
func evict(ctx context.Context, dir string, keeperCommand []string, waiting func([]string)) error {
	k := &keeper.Client{Dir: filepath.Join(dir, "keeper"), Command: keeperCommand, Changed: func([]string, bool) {}}
	if _, err := os.Stat(k.Dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	keeping, release := context.WithCancel(ctx)
	var kept sync.WaitGroup
	defer kept.Wait()
	defer release()
	kept.Go(func() { k.Keep(keeping) })
	for bus.Pause(ctx, vacateEvery) && k.Fault() == nil {
		// One that is parked is out of the way already, and without an agent could not be woken to save.
		runs, current := k.Runs(func(run *pb.Run) bool { return living(run) && !run.GetParking().GetStill() })
		if current && len(runs) == 0 {
			return nil
		}
		for _, run := range runs {
			if run.GetStopAt() == 0 {
				_ = k.Stop(run.GetLaunch().GetKey(), "was stopped, as its member was reclaimed by its owner") // The next round tries again.
			}
		}
		if current {
			waiting([]string{units.Count(len(runs), "guest") + " to save and stop"})
		}
	}
	return cmp.Or(ctx.Err(), k.Fault())
}
