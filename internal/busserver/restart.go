package busserver

import (
	"context"
	"fmt"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/wake"
)

const (
	// roomToRestart keeps a server from being started again only to fail at its next write.
	roomToRestart = 32 * units.MiB
	lookForRoom   = time.Second
)

// keepRunning starts a server again when cut is raised, and once there is room if its stores have met a full disk.
// By itself it would never write to them again.
func (s *site) keepRunning(
	ctx context.Context, running *embedded, cut wake.Signal, startAgain func() (*embedded, error),
) (err error) {
	for {
		select {
		case <-ctx.Done():
		case text := <-running.fatal:
			err = fmt.Errorf("the bus failed: %s", text)
		case <-cut:
			s.Log.Info("a server has been revoked; the bus starts again without it")
		case <-running.unwritable:
			s.Log.Error("the bus cannot write to its stores; it starts again once their disk has room",
				"directory", s.storeDir(), "room", units.Size(roomToRestart))
			s.awaitRoom(ctx)
		}
		if running.stop(); err != nil || ctx.Err() != nil {
			return err
		}
		if running, err = startAgain(); err != nil {
			return err
		}
		s.Log.Info("the bus has started again")
	}
}

func (s *site) awaitRoom(ctx context.Context) {
	for bus.Pause(ctx, lookForRoom) {
		if _, free, err := home.Disk(s.storeDir()); err == nil && free >= roomToRestart {
			return
		}
	}
}
