//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// Copying ahead ends with a round that brings this little, or is no smaller than the last, or is the last allowed.
	littleLeft = 1 << 20
	maxRounds  = 8
	maxRescans = 3
)

func (v view) attributes() []attribute.KeyValue {
	return []attribute.KeyValue{attribute.String("program", v.order.GetName())}
}

func (w *worker) holder(name, grant string) remote.Client {
	return remote.Client{Conn: w.agent.chunks, Caller: w.agent.name, Holder: name, Grant: grant, Keyspace: w.currentOrder().GetKeyspace()}
}

// held looks for a chunk in the member's other directories of the same keyspace.
// Across keyspaces, a manifest could name a chunk by its hash and so read another user's file.
func (w *worker) held(keyspace string) content.Reader {
	others := sync.OnceValue(func() content.Reader {
		var readers []content.Reader
		for _, other := range w.agent.allWorkers() {
			if other != w && other.currentOrder().GetKeyspace() == keyspace {
				readers = append(readers, other.tree.Read)
			}
		}
		return content.FirstOf(readers...)
	})
	return func(hash content.Hash) []byte { return others()(hash) }
}

func (w *worker) sync(ctx context.Context, v view, want *pb.Manifest, source content.Source, opts content.SyncOptions) (content.Synced, error) {
	if err := os.MkdirAll(w.dir, 0o700); err != nil {
		return content.Synced{}, err
	}
	local := []content.Reader{w.held(v.order.GetKeyspace())}
	if opts.Local != nil {
		local = append(local, opts.Local)
	}
	opts.Local, opts.Room = content.FirstOf(local...), w.reserve
	defer w.reservedBytes.Store(0)
	// An order to stop comes with no spec. Nothing runs under it, and a later launch hands the files over.
	if v.spec != nil {
		t, err := w.house(v)
		if err != nil {
			return content.Synced{}, err
		}
		opts.Owner = t.owner
	}
	synced, err := w.tree.Sync(ctx, want, source, opts)
	w.receivedBytes.Add(synced.FetchedBytes)
	if !errors.Is(err, errNoRoom) {
		w.diskBytes.Store(content.Bytes(want))
	}
	return synced, err
}

// pull makes the directory match the source's, as it is now.
func (w *worker) pull(ctx context.Context, v view, spanName string, final bool) (synced content.Synced, err error) {
	ctx, end := tracing.Start(ctx, w.agent.tracer, spanName, v.attributes()...)
	defer func() { end(err, tracing.Bytes("bytes", synced.FetchedBytes)) }()
	from := v.order.GetDirectory().GetFromHolder()
	source := w.holder(from.GetMember(), from.GetDirectory())
	w.say("is copying its directory from %s", from.GetMember())
	synced, err = scanAndSync(ctx, source, final, func(manifest *pb.Manifest) (content.Synced, error) {
		return w.sync(ctx, v, manifest, source, content.SyncOptions{Rough: !final})
	})
	if err != nil {
		return synced, fmt.Errorf("could not be copied from %s: %w", from.GetMember(), err)
	}
	return synced, nil
}

// scanAndSync starts over if chunks have gone, since a source whose agent restarts forgets the scan that it gave us.
func scanAndSync(ctx context.Context, source remote.Client, final bool, match func(*pb.Manifest) (content.Synced, error)) (synced content.Synced, err error) {
	for range maxRescans {
		var manifest *pb.Manifest
		if manifest, err = source.Scan(ctx, final); err == nil {
			synced, err = match(manifest)
		}
		if !errors.Is(err, content.ErrGone) {
			break
		}
	}
	return synced, err
}

// copyAhead pulls in rounds while the guest still runs at the source. Each round is flushed,
// and a further one catches up with what was written meanwhile, so that little is left for the gap.
func (w *worker) copyAhead(ctx context.Context, v view) error {
	if err := w.copyImageAhead(ctx, v); err != nil {
		return err
	}
	for round, last := 1, uint64(math.MaxUint64); ; round++ {
		synced, err := w.pull(ctx, v, "copy ahead", false)
		if err != nil {
			return err
		}
		if err := w.tree.Flush(); err != nil {
			return fmt.Errorf("could not be written to disk: %w", err)
		}
		left := synced.FetchedBytes + synced.MissedBytes
		if left < littleLeft || left >= last || round == maxRounds {
			w.update(func(s *state) { s.attempt.copied = true })
			return nil
		}
		last = left
	}
}

// fill gives the directory its whole first content.
func (w *worker) fill(ctx context.Context, v view) (err error) {
	dir := v.order.GetDirectory()
	switch {
	case dir.GetFromHolder() != nil:
		// The copy has replaced whatever our own setup wrote, so that stands only if the source had finished the same one.
		var process errgroup.Group
		process.Go(func() error { return w.pullImage(ctx, v, "copy the rest of the process", true) })
		_, err = w.pull(ctx, v, "copy the rest", true)
		if err = cmp.Or(process.Wait(), err); err == nil && dir.GetSetUpFor() != v.order.GetSpec() {
			err = w.forgetSetup(v)
		}
	case v.facts.Subtask && v.spec != nil && dir.GetFromManifest() == v.spec.GetShip() && dir.GetFromImage() == "":
		err = w.seed(ctx, v)
	case dir.GetFromManifest() != "":
		err = w.restore(ctx, v, dir.GetFromManifest())
	default:
		if _, err = w.sync(ctx, v, content.Empty(time.Now().UnixNano()), content.FirstOf(), content.SyncOptions{}); err != nil {
			err = fmt.Errorf("could not be given a directory: %w", err)
		}
	}
	if err == nil {
		w.update(func(s *state) { s.filled = true })
	}
	return err
}

// stored fetches a manifest from the store. The id "" stands for none.
func (w *worker) stored(ctx context.Context, id string) (*pb.Manifest, error) {
	return fetchManifest(ctx, w.holder(fleet.Store, ""), id)
}

func fetchManifest(ctx context.Context, store remote.Client, id string) (manifest *pb.Manifest, err error) {
	if store.Grant = id; id != "" {
		manifest, _, err = content.Fetch(ctx, store, id)
	}
	return manifest, err
}

const waitsForStore = "is fetching its files from the store, which the metrics service keeps"

func (w *worker) restore(ctx context.Context, v view, id string) (err error) {
	ctx, end := tracing.Start(ctx, w.agent.tracer, "fetch from the store", v.attributes()...)
	defer func() { end(err) }()
	w.say(waitsForStore)
	manifest, err := w.stored(ctx, id)
	if err == nil {
		_, err = w.sync(ctx, v, manifest, w.holder(fleet.Store, id), content.SyncOptions{})
	}
	if err == nil {
		err = w.fetchImage(ctx, v.order.GetDirectory().GetFromImage())
	}
	if errors.Is(err, content.ErrGone) {
		return fmt.Errorf("%w: its files are not in the store (%w); if they were shipped, change one and apply it again", errLost, err)
	}
	if err != nil {
		return fmt.Errorf("could not be fetched from the store: %w", err)
	}
	return nil
}
