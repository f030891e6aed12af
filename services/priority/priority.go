// Package priority keeps each user's decaying usage, ranks users by fair share, and pushes the ranking to the leader.
//
// Each charge counts once, however the service ends and however many copies run. The leader never waits for it:
// charges lie in EVENTS until it is back.
package priority

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Config is how to run the priority service.
type Config struct {
	Identity bus.Identity
	Log      *slog.Logger
	// Ready is called once it answers, which takes a bus but no leader.
	Ready func()
}

const (
	roundEvery = time.Second
	askWithin  = 2 * time.Second
	// saveEvery only decides how many events are read again after a crash.
	saveEvery      = 10 * time.Second
	lastSaveWithin = time.Second
)

type service struct {
	Config
	nc *nats.Conn
	// hurry asks for a round now, whose error is sent back.
	hurry    chan chan error
	standing atomic.Pointer[standing]

	// The rest belongs to the goroutine of Run.
	tally             *tally
	pushedAt, savedAt time.Time
	complaint         string
}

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
	s := &service{Config: cfg, nc: nc, hurry: make(chan chan error), tally: &tally{js: js, log: cfg.Log}}
	stop, err := bus.Serve(ctx, nc, "sublet-priority", "keeps sublet's usage and computes fair share", []bus.Endpoint{
		bus.Handle(bus.Usage, "usage, fair share, and what each person lent and borrowed", s.usage),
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

	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastSaveWithin)
	defer cancel()
	s.complain(s.tally.save(last))
	return nil
}

func (s *service) loop(ctx context.Context) {
	for next := time.NewTimer(0); ; next.Reset(roundEvery) {
		var asker chan error
		select {
		case <-ctx.Done():
			return
		case <-next.C:
		case asker = <-s.hurry:
		}
		err := s.round(ctx)
		if asker != nil {
			asker <- err
		}
		if ctx.Err() == nil {
			s.complain(err)
		}
	}
}

// complain logs a lasting problem once. That nobody answers is not this service's news.
func (s *service) complain(err error) {
	switch {
	case err == nil:
		s.complaint = ""
	case !bus.Transient(err) && err.Error() != s.complaint:
		s.complaint = err.Error()
		s.Log.Warn("cannot keep fair shares up to date", "error", err)
	}
}

// round asks before it counts, so that of two copies neither replaces the other's table with one from fewer charges.
func (s *service) round(ctx context.Context) error {
	accounting := &pb.Accounting{}
	if err := s.ask(ctx, bus.Accounting, &emptypb.Empty{}, accounting); err != nil {
		return fmt.Errorf("asking the leader for the accounts: %w", err)
	}
	held := accounting.GetDigest()
	accounting.Digest = ""
	if err := s.tally.catchUp(ctx, accounting.GetHalfLife().AsDuration()); err != nil {
		return err
	}
	now := s.standing.Load()
	if now == nil || now.changes != s.tally.changes || !proto.Equal(now.accounting, accounting) {
		var err error
		if now, err = newStanding(accounting, &s.tally.ledger, s.tally.changes); err != nil {
			return fmt.Errorf("the leader's accounts: %w", err)
		}
		s.standing.Store(now)
	}
	var errPush, errSave error
	if now.table.digest != held && time.Since(s.pushedAt) >= roundEvery {
		if err := s.ask(ctx, bus.Shares, now.table.request(), &pb.WriteReply{}); err != nil {
			errPush = fmt.Errorf("giving the leader the table: %w", err)
		}
		s.pushedAt = time.Now()
	}
	if s.tally.unsaved && time.Since(s.savedAt) >= saveEvery {
		s.savedAt, errSave = time.Now(), s.tally.save(ctx)
	}
	return errors.Join(errPush, errSave)
}

// ask tries once, since the next round is the retry.
func (s *service) ask(ctx context.Context, verb string, req, reply proto.Message) error {
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	return bus.Request(ctx, s.nc, bus.API(fleet.Priority, verb), req, reply)
}
