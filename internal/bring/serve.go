package bring

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/index"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const takeOverEvery = 200 * time.Millisecond

// Serve answers members' requests for the layers that are not in the store, until ctx ends.
// It fails as soon as a member asks for what has changed here, since nobody may be able to supply that any more.
func (p *Plan) Serve(ctx context.Context) error {
	group, serving := errgroup.WithContext(ctx)
	for _, it := range p.items {
		if it.layers[0].GetServedBy() != "" {
			group.Go(func() error { return p.serve(serving, it) })
		}
	}
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

func (p *Plan) serve(ctx context.Context, it *item) error {
	layer, store := it.layers[0], p.fleet.Store
	// Two that answered under one name would confuse each other's callers, so the second waits for the first to end.
	lock := flock.New(filepath.Join(p.indexes(), fleet.Submitter(layer)+".lock"))
	defer lock.Close()
	if _, err := lock.TryLockContext(ctx, takeOverEvery); err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var granted sync.Map
	err := remote.Serve(ctx, store.Conn, fleet.Submitter(layer),
		func(ctx context.Context, req remote.Request) ([]byte, error) {
			if req.Op != remote.OpGet {
				return nil, fleet.Refuse(fleet.Invalid, "a submitter has no operation %.20q", req.Op)
			}
			// The bus itself cuts off a member that is revoked.
			if _, ok := granted.Load(req.Caller); !ok {
				if err := p.checkGrant(ctx, req.Caller, layer); err != nil {
					return nil, err
				}
				granted.Store(req.Caller, true)
			}
			reply, err := req.Answer(ctx, content.Reader(it.held.Read))
			if listing, ok := it.held.(*index.Listing); ok && listing.Changed() != nil {
				stop(fmt.Errorf("%w, so members can no longer fetch %s as it was submitted", listing.Changed(), layer.GetPath()))
			}
			return reply, err
		})
	if err != nil {
		return err
	}
	return context.Cause(ctx)
}

func (p *Plan) checkGrant(ctx context.Context, caller string, layer *pb.Layer) error {
	store, reply := p.fleet.Store, &pb.GrantReply{}
	question := &pb.GrantRequest{
		Caller: caller, Access: pb.Access_ACCESS_FILES, Keyspace: store.Keyspace, Manifest: layer.GetManifest(),
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if err := bus.Call(ctx, store.Conn, bus.API(store.Caller, bus.Grant), question, reply); err != nil {
		return fleet.Refuse(fleet.TryLater, "%s cannot ask the leader who may read its data: %v", store.Caller, err)
	}
	if !reply.GetGranted() {
		return fleet.Refuse(fleet.Forbidden, "%s has not been granted that in keyspace %s", caller, store.Keyspace)
	}
	return nil
}

// Resume finds again the data that this user served for a spec, and checks that it is as it was.
func Resume(ctx context.Context, f Fleet, spec *pb.Spec) (*Plan, error) {
	p := &Plan{fleet: f}
	var workdir string
	if spec.GetShip() != "" {
		workdir = spec.GetWorkdir()
	}
	for _, layer := range spec.GetLayers() {
		same := func(it *item) bool { return it.layers[0].GetManifest() == layer.GetManifest() }
		switch {
		case layer.GetServedBy() == "" || slices.ContainsFunc(p.items, same):
			continue
		case layer.GetServedBy() != f.Store.Caller:
			return nil, fmt.Errorf("only %s can serve %s", layer.GetServedBy(), layer.GetPath())
		case layer.GetKind() != fleet.DataLayer:
			return nil, fmt.Errorf("its %s is served only by an attached `sublet run`; submit it again",
				fleet.Word(layer.GetKind()))
		}
		it, _, err := dataAt(layer.GetOrigin())
		if err != nil {
			return nil, err
		}
		it.source.Without = without(f, workdir, spec.GetLayers(), fleet.DataLayer)
		listing, err := index.Scan(ctx, p.indexes(), it.source, &p.Read)
		if err == nil && listing.Manifest != layer.GetManifest() {
			err = fmt.Errorf("%s has changed since the work was submitted; submit it again", layer.GetOrigin())
		}
		if err == nil {
			_, err = listing.Chunks()
		}
		if err != nil {
			return nil, err
		}
		it.layers, it.held, p.items = []*pb.Layer{layer}, listing, append(p.items, it)
	}
	if len(p.items) == 0 {
		return nil, errors.New("all its layers are in the store, so there is nothing to serve")
	}
	return p, nil
}
