//go:build linux

package agent

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/member-agent/keeper"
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
	k := &keeper.Client{Dir: filepath.Join(dir, "keeper"), Command: keeperCommand, Changed: func([]string, bool) {}}
	keeping, release := context.WithCancel(ctx)
	var kept sync.WaitGroup
	kept.Go(func() { k.Keep(keeping) })
	for bus.Pause(ctx, vacateEvery) && k.Fault() == nil {
		runs, current := k.Runs(living)
		if current && len(runs) == 0 {
			break
		}
		for _, run := range runs {
			_ = k.Stop(run.GetLaunch().GetKey(), "was stopped, as its member has left") // The next round tries again.
		}
	}
	err = k.Fault()
	release()
	if kept.Wait(); err != nil {
		return err
	}
	unlock, err = awaitLock(ctx, k.Dir, "keeper")
	if err == nil {
		unlock()
	}
	return err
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
