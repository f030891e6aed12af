//go:build linux

package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

const lockEvery = 20 * time.Millisecond

// Vacate waits for a member's agent to end, and returns once no guest and no supervisor is left there.
func Vacate(ctx context.Context, dir string, supervisorCommand []string) error {
	unlock, err := awaitLock(ctx, dir, "agent")
	if err != nil {
		return err
	}
	defer unlock()
	// Guests may have outlived an agent, and even a supervisor, whose successor then finds them.
	all := func(runs []*pb.Run) []*pb.Run { return runs }
	if err := stopWithoutAgent(ctx, dir, supervisorCommand, "was stopped, as its member has left", all); err != nil {
		return err
	}
	unlock, err = awaitLock(ctx, supervisorDir(dir), supervisor.LockName)
	if err == nil {
		unlock()
	}
	return err
}

// Order gives an owner's order to the member in dir, whether or not its agent runs. waiting hears of what a reclaim
// waits for.
func Order(
	ctx context.Context, dir string, supervisorCommand []string, req *pb.OwnerRequest, waiting func([]string),
) (*pb.OwnerReply, error) {
	inTheWay := func(runs []*pb.Run) []*pb.Run {
		// One that is parked is out of the way already, and without an agent could not be woken to save.
		if runs = slices.DeleteFunc(runs, func(run *pb.Run) bool { return run.GetParking().GetStill() }); len(runs) > 0 {
			waiting([]string{units.Count(len(runs), "guest") + " to save and stop"})
		}
		return runs
	}
	// With no agent to park them, guests have to save and stop.
	return owner.Ask(ctx, dir, req, waiting, func() error {
		if _, err := os.Stat(supervisorDir(dir)); errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return stopWithoutAgent(ctx, dir, supervisorCommand,
			"was stopped, as its member was reclaimed by its owner", inTheWay)
	})
}

// stopWithoutAgent takes the agent's place with its supervisor. The caller holds the agent's lock.
func stopWithoutAgent(
	ctx context.Context, dir string, command []string, why string, pick func([]*pb.Run) []*pb.Run,
) error {
	client := &supervisor.Client{Dir: supervisorDir(dir), Command: command, Changed: func([]string, bool) {}}
	keeping, release := context.WithCancel(ctx)
	var kept sync.WaitGroup
	defer kept.Wait()
	defer release()
	kept.Go(func() { client.Keep(keeping) })
	return client.StopAll(ctx, why, pick)
}

func awaitLock(ctx context.Context, dir, name string) (unlock func(), err error) {
	for {
		lock, err := home.Lock(dir, name)
		if !errors.Is(err, home.ErrLocked) {
			return func() { _ = lock.Close() }, err
		}
		if !bus.Pause(ctx, lockEvery) {
			return nil, ctx.Err()
		}
	}
}
