package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	collector "github.com/sublet/sublet/services/metrics-collector"
	"github.com/sublet/sublet/services/store"
)

// The store and the collector run only in the fleet's own home, under one identity, so locks there keep each single.
// The collector stands in for the store for as long as that does not run as a service of its own.
const (
	collectorLock, storeLock = "collector", "store"
	// servingLock is held by whichever of them serves the store. A collector of an earlier release holds it too.
	servingLock = "metrics"
	// A lock may be held for a moment by someone who only looks at it, so it counts as taken after several tries.
	lockEvery, lockWithin = 100 * time.Millisecond, time.Second
)

// lock waits for one of the home's locks until ctx ends.
func (s site) lock(ctx context.Context, name string) (unlock func(), err error) {
	for {
		lock, err := home.Lock(string(s.home), name)
		if !errors.Is(err, home.ErrLocked) || !bus.Pause(ctx, lockEvery) {
			return func() { _ = lock.Close() }, err
		}
	}
}

// lockAs takes a lock that is held only if another such service runs.
func (s site) lockAs(ctx context.Context, name, service string) (unlock func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, lockWithin)
	defer cancel()
	if unlock, err = s.lock(ctx, name); errors.Is(err, home.ErrLocked) {
		err = fmt.Errorf("a %s service is already running in %s, and a fleet has only one", service, s.home)
	}
	return unlock, err
}

func (s site) storeRuns() bool {
	lock, err := home.Lock(string(s.home), storeLock)
	if err == nil {
		_ = lock.Close() // It was only looked at.
	}
	return errors.Is(err, home.ErrLocked)
}

func (s site) store() service {
	return s.as(fleet.Metrics, func(ctx context.Context, id bus.Identity, ready func()) error {
		unlock, err := s.lockAs(ctx, storeLock, fleet.Store)
		if err != nil {
			return err
		}
		defer unlock()
		return s.serveStore(ctx, id, ready)
	})
}

func (s site) serveStore(ctx context.Context, id bus.Identity, ready func()) error {
	slow := time.AfterFunc(lockWithin, func() { s.log.Warn("waiting for another process to give up the store") })
	unlock, err := s.lock(ctx, servingLock)
	if slow.Stop(); errors.Is(err, home.ErrLocked) {
		return nil // ctx has ended.
	} else if err != nil {
		return err
	}
	defer unlock()
	return store.Run(ctx, store.Config{Identity: id, Log: s.log.With("service", fleet.Store), Ready: ready})
}

// standInForStore serves the store whenever no store service runs. It calls ready once either is so.
func (s site) standInForStore(ctx context.Context, id bus.Identity, ready func()) error {
	for ; ctx.Err() == nil; bus.Pause(ctx, lockEvery) {
		if s.storeRuns() {
			ready()
			continue
		}
		serving, giveUp := context.WithCancel(ctx)
		go func() {
			for bus.Pause(serving, lockEvery) && !s.storeRuns() {
				continue
			}
			giveUp()
		}()
		err := s.serveStore(serving, id, ready)
		if giveUp(); err != nil {
			return err
		}
	}
	return nil
}

// metrics stands in for the store, unless this process runs that anyway.
func (s site) metrics(standIn bool) service {
	return s.as(fleet.Metrics, func(ctx context.Context, id bus.Identity, ready func()) error {
		unlock, err := s.lockAs(ctx, collectorLock, fleet.Metrics)
		if err != nil {
			return err
		}
		defer unlock()
		if err := makeMetricsToken(s.home); err != nil {
			s.log.Warn("cannot make a token, so /metrics answers only on loopback", "error", err)
		}
		group, ctx := errgroup.WithContext(ctx)
		collect := sync.OnceFunc(func() {
			group.Go(func() error {
				log := s.log.With("service", fleet.Metrics)
				return collector.Run(ctx, collector.Config{Identity: id, Log: log, Mux: s.health.mux, Ready: ready})
			})
		})
		if standIn {
			group.Go(func() error { return s.standInForStore(ctx, id, collect) })
		} else {
			collect()
		}
		return group.Wait()
	})
}
