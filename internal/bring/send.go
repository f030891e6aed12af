package bring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/index"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// tries covers a file that is saved at a bad moment, and not one that is being written all the time.
const tries = 3

// chunks are those of a listing or an image.
type chunks interface {
	Chunks() ([]*pb.Chunk, error)
	Read(content.Hash) []byte
}

// indexes is where what has been read is remembered.
func (p *Plan) indexes() string { return filepath.Join(string(p.fleet.Home), "index") }

// Send reads the layers, stores what there is room for, and completes the definition.
// An error is a definition.FieldError.
func (p *Plan) Send(ctx context.Context) error {
	// Most often nothing has changed, and this is all the work that there is.
	group, scanning := errgroup.WithContext(ctx)
	stored := make([]bool, len(p.items))
	for i, it := range p.items {
		if it.key == "image" {
			continue
		}
		group.Go(func() error {
			return it.explain(steadily(func() (err error) {
				if err = p.scan(scanning, it); err == nil {
					stored[i], err = p.stored(scanning, it.layers[0].GetManifest())
				}
				return err
			}))
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	// One goes after another, so that each sees the room that the others have left. Data can best do without.
	for i := len(p.items) - 1; i >= 0; i-- {
		var err error
		if it := p.items[i]; it.key == "image" {
			err = p.sendImage(ctx, it)
		} else if p.warnOf(it); !stored[i] {
			err = p.sendListing(ctx, it)
		}
		if err != nil {
			return p.items[i].explain(err)
		}
	}
	return nil
}

func (it *item) explain(err error) error {
	if err == nil {
		return nil
	}
	name := it.layers[0].GetOrigin()
	if it.key == "environment" {
		name = it.layers[0].GetPath()
		err = fmt.Errorf("%w; --environment none runs without it", err)
	}
	return &definition.FieldError{Key: it.key, Err: fmt.Errorf("%s: %w", name, err)}
}

// steadily tries again while files change underneath.
func steadily(try func() error) error {
	for n := 1; ; n++ {
		err := try()
		if changed, ok := errors.AsType[*index.ChangedError](err); !ok {
			return err
		} else if n == tries {
			return fmt.Errorf("%s keeps changing; wait for whatever writes it to finish", changed.Path)
		}
	}
}

func (p *Plan) scan(ctx context.Context, it *item) error {
	listing, err := index.Scan(ctx, p.indexes(), it.source, &p.Read)
	if err != nil {
		return err
	}
	for _, layer := range it.layers {
		layer.Manifest, layer.Bytes, layer.Files = listing.Manifest, listing.Bytes, listing.Files
		if layer.Libc = listing.Libc; listing.Libc != "" {
			layer.Architecture = runtime.GOARCH
		}
	}
	if it.held = listing; it.check != nil {
		return it.check()
	}
	return nil
}

func (p *Plan) warnOf(it *item) {
	listing, _ := it.held.(*index.Listing)
	top := it.source.Parts[0].From
	if names := listing.Unreadable; len(names) > 0 {
		p.warn("%s goes without %s that you may not read, such as %s", top, units.Count(len(names), "name"), names[0])
	}
	if names := listing.Outward; len(names) > 0 && it.key == "data" {
		to, _ := os.Readlink(filepath.Join(top, names[0])) // Its name is enough.
		p.warn("%s has %s that may dangle on a member, such as %s -> %s; add --data for what lies outside it",
			top, units.Count(len(names), "link"), names[0], to)
	}
}

// stored asks the store whether it has all of a manifest, which also keeps that from being collected for a while.
func (p *Plan) stored(ctx context.Context, manifest string) (bool, error) {
	if p.request.DryRun {
		return true, nil
	}
	err := p.fleet.Store.Seal(ctx, manifest)
	if fleet.CodeOf(err) == fleet.NotFound {
		return false, nil
	}
	return err == nil, err
}

func (p *Plan) sendListing(ctx context.Context, it *item) error {
	first := true
	return steadily(func() error {
		if !first {
			if err := p.scan(ctx, it); err != nil {
				return err
			}
		}
		first = false
		listing, _ := it.held.(*index.Listing)
		err := p.upload(ctx, it)
		if fleet.CodeOf(err) != fleet.NotFound {
			return err
		}
		if listing.Changed() == nil {
			listing.Forget()
		}
		return cmp.Or[error](listing.Changed(), &index.ChangedError{Path: it.source.Parts[0].From})
	})
}

// upload stores an item, or marks it as served from here. A quarter of the keyspace's room is left for results.
func (p *Plan) upload(ctx context.Context, it *item) error {
	all, err := it.held.Chunks()
	if err != nil {
		return err
	}
	store := p.fleet.Store
	room, err := store.Room(ctx)
	if err != nil {
		return err
	}
	missing, err := store.Missing(ctx, all)
	if err != nil {
		return err
	}
	if content.Size(missing) > room/4*3 {
		for _, layer := range it.layers {
			layer.ServedBy = store.Caller
		}
		return nil
	}
	p.Sent.Total.Add(content.Size(missing))
	_, err = store.Upload(ctx, missing, func(hash content.Hash) []byte {
		data := it.held.Read(hash)
		p.Sent.Done.Add(uint64(len(data)))
		return data
	})
	if err != nil {
		return err
	}
	return store.Seal(ctx, it.layers[0].GetManifest())
}
