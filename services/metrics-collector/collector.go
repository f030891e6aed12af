// Package collector keeps what members send and users read: traces, metrics and history.
//
// Spans go straight into a stream, so none is lost while the collector is down.
package collector

import (
	"context"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/grants"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/history"
	"github.com/sublet/sublet/services/metrics-collector/metrics"
	"github.com/sublet/sublet/services/metrics-collector/traces"
)

// Config is how to run the collector.
type Config struct {
	Identity bus.Identity
	Log      *slog.Logger
	// Mux is given its routes.
	Mux *http.ServeMux
	// Ready is called once it answers.
	Ready func()
}

const afterFailure = 500 * time.Millisecond

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	exporter, err := traces.ExporterFromEnvironment()
	if err != nil {
		return err
	}
	nc, err := bus.ConnectService(cfg.Identity, cfg.Log)
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	members := &metrics.Members{}
	book := history.New(js, cfg.Log, members.Watch)
	cfg.Mux.Handle("GET /metrics", metrics.Handler(ctx, js, book, members))
	var keeping sync.WaitGroup
	defer keeping.Wait()
	keeping.Go(func() { book.Run(ctx) })
	// Its cache has a goroutine that never ends, so all tries share one.
	checker := grants.New(nc)
	for {
		err := serve(ctx, cfg, js, exporter, book, checker)
		if ctx.Err() == nil && nc.IsConnected() {
			cfg.Log.Warn("cannot serve; trying again", "error", err)
		}
		if !bus.Pause(ctx, afterFailure) {
			return nil
		}
	}
}

func serve(
	ctx context.Context, cfg Config, js jetstream.JetStream, exporter traces.Exporter, book *history.Book,
	checker *grants.Checker,
) error {
	stop, err := bus.Serve(ctx, js.Conn(), "sublet-metrics", "keeps sublet's traces and history", append(book.Endpoints(),
		bus.Handle(bus.Trace, "read a trace", grants.Guard(checker, func(req *pb.TraceRequest) *pb.GrantRequest {
			return &pb.GrantRequest{Access: pb.Access_ACCESS_TRACE, Move: req.GetMove(), TraceId: req.GetTraceId()}
		}, traces.NewIndex(js).Read)),
	))
	if err != nil {
		return err
	}
	defer stop()
	if cfg.Ready(); exporter != nil {
		return traces.Forward(ctx, js, exporter, cfg.Log)
	}
	<-ctx.Done()
	return nil
}
