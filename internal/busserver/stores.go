package busserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/stores"
	"github.com/sublet/sublet/internal/units"
)

const (
	// existingBytes is what is asked of a cluster whose disks we cannot see.
	existingBytes = 20 * units.GiB
	tryWithin     = 10 * time.Second
	tryEvery      = 250 * time.Millisecond
	remindEvery   = 15 * time.Second
)

// prepareStores waits for servers that are not ours to start, for as long as that takes.
func (s *site) prepareStores(ctx context.Context) error {
	admin, err := auth.User(s.Home)
	if err != nil {
		return err
	}
	nc, err := bus.Connect(admin, nats.RetryOnFailedConnect(true))
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	layout, err := s.layout()
	if err != nil {
		return err
	}
	onlyOurs := replicas(s.record) == 1 && s.record.GetConfigDir() == ""
	for reminded := time.Now().Add(-remindEvery + 3*time.Second); ; {
		if err = s.tryStores(ctx, js, layout); err == nil {
			return nil
		}
		if onlyOurs && nc.IsConnected() {
			return fmt.Errorf("making the stores in %s: %w", s.storeDir(), err)
		}
		if time.Since(reminded) > remindEvery && ctx.Err() == nil {
			reminded = time.Now()
			s.Log.Warn("waiting for the bus to take the fleet's stores; "+
				"the first time every server must be running, and from then on two", "replicas", layout.Replicas, "error", err)
		}
		if !bus.Pause(ctx, tryEvery) {
			return ctx.Err()
		}
	}
}

func (s *site) layout() (stores.Layout, error) {
	layout := stores.Layout{Replicas: replicas(s.record), Bytes: s.record.GetStoreBytes()}
	if len(s.record.GetExisting()) > 0 {
		if layout.Bytes = cmp.Or(layout.Bytes, existingBytes); s.alone {
			layout.Replicas = 1
		}
	}
	_, free, err := home.Disk(s.Home.Store(""))
	layout.Bytes = cmp.Or(layout.Bytes, free)
	return layout, err
}

func (s *site) tryStores(ctx context.Context, js jetstream.JetStream, layout stores.Layout) error {
	// A request that arrives before the servers have a leader is never answered, so the first is a short one.
	asking, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if _, err := js.AccountInfo(asking); err != nil && replicas(s.record) > 1 {
		return err
	}
	if _, err := os.Stat(filepath.Join(s.Home.Store(singleStore), server.JetStreamStoreDir)); replicas(s.record) > 1 &&
		!errors.Is(err, fs.ErrNotExist) {
		if err := s.migrateToCluster(ctx, js, layout); err != nil {
			return err
		}
	}
	making, cancel := context.WithTimeout(ctx, tryWithin)
	defer cancel()
	return stores.Ensure(making, js, layout)
}

// migrateToCluster copies what this home stored as a single server to the cluster.
// The original is kept under another name.
func (s *site) migrateToCluster(ctx context.Context, to jetstream.JetStream, layout stores.Layout) error {
	// From here on the cluster may hold the newest data, so the home must not start alone again.
	if err := s.checkPlacement(ctx, to, layout); err != nil {
		return err
	}
	if err := s.remember(); err != nil {
		return err
	}
	if err := s.copyFromSingle(ctx, to, layout); err != nil {
		return err
	}
	kept := s.Home.Store(singleStore + ".copied")
	if err := errors.Join(os.Rename(s.Home.Store(singleStore), kept), home.SyncDir(s.Home.Store(""))); err != nil {
		return err
	}
	s.Log.Info("the fleet's data is now on the cluster; the old copy is no longer used, and may be deleted", "old", kept)
	return nil
}

// checkPlacement makes and removes a stream, which succeeds only once enough servers are there.
func (s *site) checkPlacement(ctx context.Context, js jetstream.JetStream, layout stores.Layout) error {
	const name = "TRIAL"
	ctx, cancel := context.WithTimeout(ctx, tryWithin)
	defer cancel()
	if _, err := js.CreateStream(ctx,
		jetstream.StreamConfig{Name: name, Replicas: layout.Replicas, MaxBytes: units.MiB}); err != nil {
		return err
	}
	return js.DeleteStream(ctx, name)
}

func (s *site) copyFromSingle(ctx context.Context, to jetstream.JetStream, layout stores.Layout) error {
	return Offline(s.Home, s.authority, s.Log,
		func(from jetstream.JetStream) error { return stores.Copy(ctx, from, to, layout, s.Log) })
}

// Offline opens a home's single store through a server that listens nowhere.
func Offline(h home.Home, authority *auth.Authority, log *slog.Logger, use func(jetstream.JetStream) error) error {
	claims, err := authority.Claims()
	if err != nil {
		return err
	}
	opts, err := baseOptions(claims, &server.MemAccResolver{}, h.Store(singleStore))
	if err != nil {
		return err
	}
	opts.DontListen = true
	old, err := start(opts, log)
	if err != nil {
		return err
	}
	defer old.stop()
	nc, err := nats.Connect("", nats.InProcessServer(old), nats.UserCredentials(auth.AdminFile(h)))
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	return use(js)
}
