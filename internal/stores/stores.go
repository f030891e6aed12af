// Package stores makes the streams and buckets that a fleet keeps on its bus, and copies them from one bus to another.
package stores

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/units"
)

const (
	maxFleetBytes = 1 * units.GiB
	maxBlobBytes  = 256 * units.GiB
	// maxUsageBytes has room for a new ledger beside the old, each of at most one message.
	maxUsageBytes = 4 * units.MiB
	maxCIBytes    = 64 * units.MiB
	// ciLasts is a day longer than the history that a record holds, after which a deleted pool's is gone.
	ciLasts = 15 * 24 * time.Hour
)

// Layout is what the bus has to keep stores on.
type Layout struct {
	Replicas int
	// Bytes is the disk that they share out. Their caps together leave room in it for the fleet document.
	Bytes uint64
}

// Ensure makes the stores that are missing. One that exists keeps its cap, so an admin can change it with the nats CLI.
func Ensure(ctx context.Context, js jetstream.JetStream, layout Layout) error {
	share := func(part, most uint64) int64 { return int64(max(min(layout.Bytes/part, most), units.MiB)) }
	_, err := js.ObjectStore(ctx, bus.BlobsBucket)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		_, err = js.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{
			Bucket: bus.BlobsBucket, Description: "shipped code and snapshots, in packs of chunks",
			MaxBytes: share(2, maxBlobBytes), Replicas: layout.Replicas,
		})
	}
	if err != nil {
		return err
	}
	// Members publish to these. A stream acknowledges to whatever reply subject it is given, the document's keys included,
	// so these never do.
	open := func(name, subject string, maxBytes int64, maxAge time.Duration) jetstream.StreamConfig {
		return jetstream.StreamConfig{
			Name: name, Subjects: []string{subject}, MaxBytes: maxBytes, MaxAge: maxAge,
			NoAck: true, AllowDirect: true, PersistMode: jetstream.AsyncPersistMode,
		}
	}
	logs := open(bus.LogsStream, bus.MemberLogs(bus.Any), share(8, 2*units.GiB), 30*24*time.Hour)
	// Were the bus to make room, it would take anyone's oldest output. The collector does that, and members send again.
	logs.Discard = jetstream.DiscardNew
	logs.RePublish = &jetstream.RePublish{
		Source: bus.MemberLogs(bus.Any), Destination: bus.StoredLogs("{{wildcard(1)}}"), HeadersOnly: true,
	}
	for _, cfg := range []jetstream.StreamConfig{
		{Name: bus.EventsStream, Subjects: []string{bus.Event(">")}, MaxBytes: share(32, 256*units.MiB), AllowDirect: true,
			AllowAtomicPublish: true},
		open(bus.SamplesStream, bus.Sample(bus.Any), share(32, 64*units.MiB), time.Hour),
		open(bus.SpansStream, bus.Span(bus.Any), share(32, 64*units.MiB), 0),
		logs,
		{Name: bus.HistoryStream, Subjects: []string{bus.History(bus.Any)}, MaxBytes: share(32, 512*units.MiB),
			AllowDirect: true, AllowAtomicPublish: true},
	} {
		stream, err := js.Stream(ctx, cfg.Name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			_, err = js.CreateStream(ctx, layout.apply(cfg))
		} else if err == nil && stream.CachedInfo().Config.Discard != cfg.Discard {
			existing := stream.CachedInfo().Config
			existing.Discard = cfg.Discard
			_, err = js.UpdateStream(ctx, existing)
		}
		if err != nil {
			return err
		}
	}
	if err := ensureBucket(ctx, js, jetstream.KeyValueConfig{
		Bucket: bus.UsageBucket, Description: "each user's decaying usage", MaxBytes: maxUsageBytes,
		Replicas: layout.Replicas,
	}); err != nil {
		return err
	}
	if err := ensureBucket(ctx, js, jetstream.KeyValueConfig{
		Bucket: bus.CIBucket, Description: "the jobs of pools' repositories", MaxBytes: share(64, maxCIBytes), TTL: ciLasts,
		Replicas: layout.Replicas,
	}); err != nil {
		return err
	}
	// Leaders start once this exists.
	return ensureFleet(ctx, js, layout)
}

func (l Layout) apply(cfg jetstream.StreamConfig) jetstream.StreamConfig {
	if cfg.Replicas = l.Replicas; l.Replicas > 1 {
		cfg.PersistMode = jetstream.DefaultPersistMode
	}
	return cfg
}

func ensureBucket(ctx context.Context, js jetstream.JetStream, cfg jetstream.KeyValueConfig) error {
	_, err := js.KeyValue(ctx, cfg.Bucket)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		_, err = js.CreateKeyValue(ctx, cfg)
	}
	return err
}

func ensureFleet(ctx context.Context, js jetstream.JetStream, layout Layout) error {
	if err := ensureBucket(ctx, js, jetstream.KeyValueConfig{
		Bucket: bus.FleetBucket, Description: "the fleet document", MaxBytes: maxFleetBytes, Replicas: layout.Replicas,
	}); err != nil {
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
