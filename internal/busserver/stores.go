package busserver

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/units"
)

const (
	maxFleetBytes = 1 * units.GiB
	maxBlobBytes  = 256 * units.GiB
)

func makeStores(ctx context.Context, h home.Home, address string) error {
	admin, err := auth.Admin(h)
	if err != nil {
		return err
	}
	admin.Address = func() (string, error) { return address, nil }
	nc, err := bus.Connect(admin)
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	var disk unix.Statfs_t
	if err := unix.Statfs(h.Store(), &disk); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	return ensure(ctx, js, int64(disk.Bavail*uint64(disk.Bsize)))
}

// ensure makes the stores that are missing. Their caps together leave room for the fleet document in the free space;
// a store that exists keeps its cap, so an admin can change one with the nats CLI.
func ensure(ctx context.Context, js jetstream.JetStream, free int64) error {
	share := func(part, most int64) int64 { return max(min(free/part, most), units.MiB) }
	if err := ensureFleet(ctx, js); err != nil {
		return err
	}
	_, err := js.ObjectStore(ctx, bus.BlobsBucket)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		_, err = js.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{
			Bucket: bus.BlobsBucket, Description: "shipped code and snapshots, in packs of chunks", MaxBytes: share(2, maxBlobBytes),
		})
	}
	if err != nil {
		return err
	}
	// Members publish to these. A stream acknowledges to whatever reply subject it is given, the document's keys included, so these never do.
	open := func(name, subject string, maxBytes int64, maxAge time.Duration) jetstream.StreamConfig {
		return jetstream.StreamConfig{
			Name: name, Subjects: []string{subject}, MaxBytes: maxBytes, MaxAge: maxAge,
			NoAck: true, AllowDirect: true, PersistMode: jetstream.AsyncPersistMode,
		}
	}
	for _, cfg := range []jetstream.StreamConfig{
		{Name: bus.EventsStream, Subjects: []string{bus.Event(">")}, MaxBytes: share(32, 256*units.MiB), AllowDirect: true, AllowAtomicPublish: true},
		open(bus.SamplesStream, bus.Sample(bus.Any), share(32, 64*units.MiB), time.Hour),
		open(bus.LogsStream, bus.MemberLogs(bus.Any), share(8, 2*units.GiB), 30*24*time.Hour),
		open(bus.SpansStream, bus.Span(bus.Any), share(32, 64*units.MiB), 0),
	} {
		_, err := js.Stream(ctx, cfg.Name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			_, err = js.CreateStream(ctx, cfg)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func ensureFleet(ctx context.Context, js jetstream.JetStream) error {
	_, err := js.KeyValue(ctx, bus.FleetBucket)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		_, err = js.CreateKeyValue(ctx, jetstream.KeyValueConfig{
			Bucket: bus.FleetBucket, Description: "the fleet document", MaxBytes: maxFleetBytes,
		})
	}
	if err != nil {
		return err
	}
	// The KV API has no switch for atomic batches.
	stream, err := js.Stream(ctx, bus.FleetStream)
	if err != nil || stream.CachedInfo().Config.AllowAtomicPublish {
		return err
	}
	cfg := stream.CachedInfo().Config
	cfg.AllowAtomicPublish = true
	_, err = js.UpdateStream(ctx, cfg)
	return err
}
