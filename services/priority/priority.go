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
	"google.golang.org/protobuf/proto"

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
	// refresh asks for a round now, whose error is sent back.
	refresh chan chan error
	ranking atomic.Pointer[ranking]
	// countedAt is when a round last ranked all the charges that there were.
	countedAt atomic.Pointer[time.Time]

	// The rest belongs to the goroutine of Run.
	tally             *tally
	pushedAt, savedAt time.Time
	// current is set if the last round has left the leader with its table.
	current bool
	warner  bus.Warner
}

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	js, err := bus.ConnectStreams(cfg.Identity, cfg.Log)
	if err != nil {
		return err
	}
	nc := js.Conn()
	defer nc.Close()
	s := &service{Config: cfg, nc: nc, refresh: make(chan chan error), tally: &tally{js: js, log: cfg.Log}}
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
	s.warn(s.tally.save(last))
	return nil
}

func (s *service) loop(ctx context.Context) {
	for next := time.NewTimer(0); ; next.Reset(roundEvery) {
		var asker chan error
		select {
		case <-ctx.Done():
			return
		case <-next.C:
		case asker = <-s.refresh:
		}
		err := s.round(ctx)
		if asker != nil {
			asker <- err
		}
		s.warn(err)
	}
}

func (s *service) warn(err error) { s.warner.Warn(s.Log, "cannot keep fair shares up to date", err) }

// round asks before it counts, so that of two copies neither replaces the other's table with one from fewer charges.
func (s *service) round(ctx context.Context) error {
	req, accounting := &pb.AccountingRequest{Current: s.current}, &pb.Accounting{}
	s.current = false
	if err := s.ask(ctx, bus.Accounting, req, accounting); err != nil {
		return fmt.Errorf("asking the leader for the accounts: %w", err)
	}
	held := accounting.GetDigest()
	accounting.Digest = ""
	if err := s.tally.catchUp(ctx, accounting.GetHalfLife().AsDuration()); err != nil {
		return err
	}
	now := s.ranking.Load()
	if now == nil || now.changes != s.tally.changes || !proto.Equal(now.accounting, accounting) {
		var err error
		if now, err = newRanking(accounting, &s.tally.ledger, s.tally.changes); err != nil {
			return fmt.Errorf("the leader's accounts: %w", err)
		}
		s.ranking.Store(now)
	}
	s.countedAt.Store(new(time.Now()))
	s.current = now.table.digest == held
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
