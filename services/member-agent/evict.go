//go:build linux

package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/owner"
)

// Order gives an owner's order to the member in dir, whether or not its agent runs. waiting hears of what a reclaim waits for.
func Order(ctx context.Context, dir string, keeperCommand []string, req *pb.OwnerRequest, waiting func([]string)) (*pb.OwnerReply, error) {
	return owner.Ask(ctx, dir, req, waiting, func() error { return evict(ctx, dir, keeperCommand, waiting) })
}

// evict has all guests save and stop, since only an agent can park them. Its caller holds the agent's lock.
func evict(ctx context.Context, dir string, keeperCommand []string, waiting func([]string)) error {
	if _, err := os.Stat(keeperDir(dir)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	// One that is parked is out of the way already, and without an agent could not be woken to save.
	inTheWay := func(run *pb.Run) bool { return living(run) && !run.GetParking().GetStill() }
	return stopWithoutAgent(ctx, dir, keeperCommand, inTheWay, "was stopped, as its member was reclaimed by its owner", func(left int) {
		waiting([]string{units.Count(left, "guest") + " to save and stop"})
	})
}
