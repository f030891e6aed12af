// Package store is the service that keeps stored files and guests' output, for those whom the leader allows.
//
// Output goes straight into a stream, so none is lost while it is down. Only one may run in a fleet: each has its own
// index of the stored files, so two would lose each other's.
package store

import (
	"context"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/grants"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/store/files"
	"github.com/sublet/sublet/services/store/logs"
)

// Config is how to run the store.
type Config struct {
	Identity bus.Identity
	Log      *slog.Logger
	// Ready is called once it answers.
	Ready func()
}

const afterFailure = 500 * time.Millisecond

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	nc, err := bus.ConnectService(cfg.Identity, cfg.Log)
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	// Its cache has a goroutine that never ends, so all tries share one.
	checker := grants.New(nc)
	for {
		if err := serve(ctx, cfg, js, checker); ctx.Err() == nil && nc.IsConnected() {
			cfg.Log.Warn("cannot serve; trying again", "error", err)
		}
		if !bus.Pause(ctx, afterFailure) {
			return nil
		}
	}
}

func serve(ctx context.Context, cfg Config, js jetstream.JetStream, checker *grants.Checker) error {
	stored, err := files.Open(ctx, js, checker, cfg.Log)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	stop, err := bus.Serve(ctx, js.Conn(), "sublet-store", "keeps sublet's stored files and logs", []bus.Endpoint{
		stored.Items(),
		bus.Handle(bus.Logs, "read a program's output", grants.Guard(checker, func(req *pb.LogsRequest) *pb.GrantRequest {
			return &pb.GrantRequest{Access: pb.Access_ACCESS_LOGS, Keyspace: req.GetKeyspace()}
		}, logs.Reader{JS: js}.Read)),
	})
	if err != nil {
		return err
	}
	defer stop()
	group.Go(func() error { return stored.Run(ctx) })
	group.Go(func() error { return logs.Trim(ctx, js, cfg.Log, logs.MaxBytesPerReplica) })
	cfg.Ready()
	return group.Wait()
}
