// Package warmpool follows the jobs of pools' repositories, forecasts them, and asks the leader for runners.
//
// The leader's list of runners and GitHub's of jobs are the truth, so the service can be killed at any moment.
// It never stops a runner that GitHub might still give a job, unless the member's owner needs it gone.
// A fleet must have only one.
//
// One goroutine owns all state. Whatever waits for GitHub runs in the background, and hands back a function for that
// goroutine to call.
package warmpool

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/seal"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

// Config is how to run the warm-pool service.
type Config struct {
	Identity bus.Identity
	// Webhook is the address at which to take GitHub's events, if any.
	Webhook string
	// PollEvery is the least time between two routine polls of a repository.
	PollEvery time.Duration
	Log       *slog.Logger
	// Ready is called once it answers, which takes a bus but no leader.
	Ready func()
}

const (
	// Events wake the service, so these only make up for lost ones and move its clocks on.
	passEvery, idlePassEvery = 250 * time.Millisecond, 10 * time.Second
	askWithin                = 2 * time.Second
	maxInputs                = 256
)

type service struct {
	Config
	nc         *nats.Conn
	store      *store
	boxKey     seal.Key
	inputs     chan func()
	changed    wake.Signal
	background sync.WaitGroup
	// public is for handlers that should not trouble the loop with what does not concern it.
	public atomic.Pointer[public]

	// The rest belongs to the goroutine of Run.
	pools   map[name]*pool
	sources map[sourceKey]*source
	quotas  actions.Quotas
	// listedAt is when the leader last gave its list, and stale that the list is known to have changed since.
	listedAt  time.Time
	stale     bool
	leaderErr error
}

type name struct{ keyspace, name string }

type public struct {
	runners map[name]bool
	secrets []webhookSecret
}

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	js, err := bus.ConnectStreams(cfg.Identity, cfg.Log)
	if err != nil {
		return err
	}
	nc := js.Conn()
	defer nc.Close()
	s := &service{
		Config: cfg, nc: nc, store: &store{js}, boxKey: seal.NewKey(), inputs: make(chan func(), maxInputs),
		changed: wake.New(),
		pools:   map[name]*pool{}, sources: map[sourceKey]*source{},
	}
	s.public.Store(&public{})
	stopWebhook, err := s.listen(ctx)
	if err != nil {
		return err
	}
	defer stopWebhook()
	if err := s.followEvents(); err != nil {
		return err
	}
	stop, err := bus.Serve(ctx, nc, "sublet-warmpool", "keeps CI runners ready for pools' jobs", []bus.Endpoint{
		bus.Handle(bus.Pools, "each pool's jobs, runners, target and problems", s.report),
		bus.Handle(bus.Jit, "for members: the configuration of a runner that is being launched", s.jit),
	})
	if err != nil {
		return err
	}
	defer stop()
	if !bus.AwaitHeard(ctx, nc) {
		return nil
	}
	cfg.Ready()
	s.loop(ctx)
	s.background.Wait()
	s.saveAll(context.WithoutCancel(ctx))
	return nil
}

func (s *service) followEvents() error {
	if _, err := s.nc.Subscribe(bus.Event("pool.>"), func(*nats.Msg) { s.changed.Raise() }); err != nil {
		return err
	}
	_, err := s.nc.Subscribe(bus.Event("task.>"), func(msg *nats.Msg) {
		runners, event := s.public.Load().runners, &pb.Event{}
		if len(runners) > 0 && bus.Decode(msg.Data, event) == nil && runners[name{event.GetKeyspace(), event.GetName()}] {
			s.changed.Raise()
		}
	})
	return err
}

func (s *service) loop(ctx context.Context) {
	for next := time.NewTimer(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-next.C:
			s.stale = true
		case <-s.changed:
			s.stale = true
		case input := <-s.inputs:
			input()
			// Only those that wait now, or callers who ask again at once would put the pass off for ever.
			for range len(s.inputs) {
				(<-s.inputs)()
			}
		}
		s.pass(ctx)
		if len(s.pools) == 0 && s.leaderErr == nil {
			next.Reset(idlePassEvery)
		} else {
			next.Reset(passEvery)
		}
	}
}

func (s *service) pass(ctx context.Context) {
	if s.stale || time.Since(s.listedAt) >= passEvery {
		s.list(ctx)
	}
	for _, src := range s.sources {
		s.follow(ctx, src)
	}
	for _, p := range s.pools {
		// Acting on an old list would start runners twice.
		if s.leaderErr == nil {
			s.reconcile(ctx, p)
		}
	}
	if s.stale && s.leaderErr == nil {
		s.changed.Raise()
	}
}

// async runs work in another goroutine, and what it returns in the loop.
func (s *service) async(ctx context.Context, work func() (then func())) {
	s.background.Go(func() { s.post(ctx, work()) })
}

func (s *service) post(ctx context.Context, input func()) {
	select {
	case s.inputs <- input:
	case <-ctx.Done():
	}
}

// inLoop has the loop answer a handler, now or later, and once.
func inLoop[T any](ctx context.Context, s *service, ask func(answer func(T, error))) (none T, _ error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	s.post(ctx, func() { ask(func(value T, err error) { done <- result{value, err} }) })
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// ask tries once, since the next pass is the retry.
func (s *service) ask(ctx context.Context, verb string, req, reply proto.Message) error {
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	return bus.Request(ctx, s.nc, bus.API(fleet.WarmPool, verb), req, reply)
}

// backoff doubles with each failure after the first.
func backoff(failures int, first, most time.Duration) time.Duration {
	return min(first<<min(max(failures-1, 0), 16), most)
}
