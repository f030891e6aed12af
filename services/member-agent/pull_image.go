//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
)

// These follow a directory's name and a slash, to ask for its image, or for as much of its last one as has been written.
const imagePart, dumpPart = "image", "dump"

const (
	followEvery     = 100 * time.Millisecond
	fetchesInFlight = 4
)

func (w *worker) syncImage(ctx context.Context, want *pb.Manifest, source content.Source, rough bool) (synced content.Synced, err error) {
	if want, err = criu.Plain(want); err == nil {
		err = errors.Join(w.image.Make(), w.image.Outdate())
	}
	if err != nil {
		return synced, err
	}
	synced, err = w.image.Tree.Sync(ctx, want, source, content.SyncOptions{Rough: rough, Room: w.room, Local: w.early.read})
	if w.receivedBytes.Add(synced.FetchedBytes); err != nil || rough {
		return synced, err
	}
	return synced, w.image.MarkCurrent()
}

// pullImage makes the image match the source's, which is empty if that has no process.
func (w *worker) pullImage(ctx context.Context, v view, spanName string, final bool) (err error) {
	// An order to stop comes with no spec, and such work may have an image too.
	if !portable(v.spec) && (v.spec != nil || !w.agent.support.Facts().GetOwners()) {
		return nil
	}
	var synced content.Synced
	ctx, end := tracing.Start(ctx, w.agent.tracer, spanName, v.attributes()...)
	defer func() { end(err, tracing.Bytes("bytes", synced.FetchedBytes)) }()
	from := v.order.GetDirectory().GetFromHolder()
	source := w.holder(from.GetMember(), from.GetDirectory()+"/"+imagePart)
	w.say("is copying its process from %s", from.GetMember())
	synced, err = scanAndSync(ctx, source, final, func(manifest *pb.Manifest) (content.Synced, error) { return w.syncImage(ctx, manifest, source, !final) })
	if err != nil {
		return fmt.Errorf("could not be given its process by %s: %w", from.GetMember(), err)
	}
	if w.early != nil {
		_ = w.early.file.Close() // It has no name, and is not read again.
		w.early = nil
	}
	return nil
}

// followDump fetches what is new in the source's last image while that is still being written, until the order changes.
// The chunks are kept aside: the first image may yet supply others, from places that these would overwrite. Whatever it misses is left for pullImage.
func (w *worker) followDump(ctx context.Context, v view) {
	from := v.order.GetDirectory().GetFromHolder()
	source := w.holder(from.GetMember(), from.GetDirectory()+"/"+dumpPart)
	var fetched uint64
	traced, end := tracing.Start(ctx, w.agent.tracer, "copy the process as it is dumped", v.attributes()...)
	defer func() { end(nil, tracing.Bytes("bytes", fetched)) }()
	for bus.Pause(ctx, followEvery) {
		before := w.receivedBytes.Load()
		if manifest, err := source.Scan(traced, false); err == nil {
			_ = w.fetchEarly(traced, source, content.Chunks(manifest))
		}
		fetched += w.receivedBytes.Load() - before
	}
}

func (w *worker) fetchEarly(ctx context.Context, source content.Source, chunks []*pb.Chunk) (err error) {
	chunks = slices.DeleteFunc(chunks, func(chunk *pb.Chunk) bool {
		hash := content.HashOf(chunk.GetHash())
		return w.image.Tree.Has(hash) || w.early.find(hash) != nil
	})
	// Each will be on the disk twice for a moment.
	if err = w.room(2 * content.Size(chunks)); err == nil && w.early == nil {
		w.early, err = newAside(w.dir)
	}
	if err != nil {
		return err
	}
	fetches, ctx := errgroup.WithContext(ctx)
	fetches.SetLimit(fetchesInFlight)
	for _, batch := range content.Batches(chunks) {
		fetches.Go(func() error {
			pieces, err := content.GetVerified(ctx, source, batch)
			for i, data := range pieces {
				if data != nil && err == nil {
					err = w.early.add(content.HashOf(batch[i].GetHash()), data)
					w.receivedBytes.Add(uint64(len(data)))
					w.otherWork.Add(1)
				}
			}
			return err
		})
	}
	return fetches.Wait()
}

// copyImageAhead turns a process away that could not be restored here, before it has been stopped for nothing.
func (w *worker) copyImageAhead(ctx context.Context, v view) error {
	if err := w.pullImage(ctx, v, "copy the process ahead", false); err != nil || !portable(v.spec) {
		return err
	}
	// One that is damaged may only be half copied.
	if description, _ := w.image.Describe(); description != nil && description.GetWork() == digest(v.spec) {
		if err := w.checkFit(v, description); err != nil {
			return fmt.Errorf("could not start: %w", err)
		}
	}
	return nil
}

// fetchImage gives a directory that comes from a snapshot the image that was taken with it.
func (w *worker) fetchImage(ctx context.Context, id string) error {
	manifest, err := w.stored(ctx, id)
	if manifest == nil {
		return err
	}
	var source content.Source = w.holder(fleet.Store, id)
	if criu.IsSealed(manifest) {
		key, err := w.dumpKey(ctx)
		if err == nil {
			manifest, source, err = criu.Unseal(ctx, key, manifest, source)
		}
		if err != nil {
			return err
		}
	}
	_, err = w.syncImage(ctx, manifest, source, false)
	return err
}

// scanImage lists a first image whatever has run since, and a final one only if nothing has.
func (w *worker) scanImage(ctx context.Context, final bool) (*content.Scanned, error) {
	if description, _ := w.image.Describe(); description == nil || final && !w.image.Current() {
		return &content.Scanned{Manifest: content.Empty(0)}, nil
	}
	return w.image.Tree.Scan(ctx, content.ScanOptions{})
}
