//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const vacateEvery = 20 * time.Millisecond

// Vacate waits for a member's agent to end, and returns once no guest and no keeper is left there.
func Vacate(ctx context.Context, dir string, keeperCommand []string) error {
	unlock, err := awaitLock(ctx, dir, "agent")
	if err != nil {
		return err
	}
	defer unlock()
	// Guests may have outlived an agent, and even a keeper, whose successor then finds them.
	if err := stopWithoutAgent(ctx, dir, keeperCommand, living, "was stopped, as its member has left", func(int) {}); err != nil {
		return err
	}
	unlock, err = awaitLock(ctx, keeperDir(dir), "keeper")
	if err == nil {
		unlock()
	}
	return err
}

// stopWithoutAgent takes the agent's place with its keeper until no run passes. The caller holds the agent's lock.
func stopWithoutAgent(ctx context.Context, dir string, keeperCommand []string, passes func(*pb.Run) bool, why string, waiting func(left int)) error {
	k := &supervisor.Client{Dir: keeperDir(dir), Command: keeperCommand, Changed: func([]string, bool) {}}
	keeping, release := context.WithCancel(ctx)
	var kept sync.WaitGroup
	defer kept.Wait()
	defer release()
	kept.Go(func() { k.Keep(keeping) })
	for bus.Pause(ctx, vacateEvery) && k.Fault() == nil {
		runs, current := k.Runs(passes)
		if !current {
			continue
		}
		if len(runs) == 0 {
			return nil
		}
		for _, run := range runs {
			if run.GetStopAt() == 0 {
				_ = k.Stop(keyOf(run), why) // The next round tries again.
			}
		}
		waiting(len(runs))
	}
	return cmp.Or(ctx.Err(), k.Fault())
}

func awaitLock(ctx context.Context, dir, name string) (unlock func(), err error) {
	for {
		lock, err := home.Lock(dir, name)
		if !errors.Is(err, home.ErrLocked) {
			return func() { _ = lock.Close() }, err
		}
		if !bus.Pause(ctx, vacateEvery) {
			return nil, ctx.Err()
		}
	}
}
