//go:build linux

package workdir

import (
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"

	"cmp"
	"context"
	"errors"
	"path"
)

// remembered bounds what is kept in memory of the things that all subtasks of a step want.
const remembered = 16

const waitsForStore = "is fetching its files from the store"

// memo is one thing that several reconcilers want.
type memo struct {
	turn  chan struct{}
	value any
}

// recall has only one reconciler at a time fetch, and keeps the first success.
func recall[T any](ctx context.Context, member *Member, key string, fetch func() (T, error)) (value T, err error) {
	fresh := &memo{turn: make(chan struct{}, 1)}
	m, found := member.memos.Get(key)
	if !found {
		if m, found, _ = member.memos.PeekOrAdd(key, fresh); !found {
			m = fresh
		}
	}
	select {
	case m.turn <- struct{}{}:
		defer func() { <-m.turn }()
	case <-ctx.Done():
		return value, ctx.Err()
	}
	value, known := m.value.(T)
	if !known {
		if value, err = fetch(); err == nil {
			m.value = value
		}
	}
	return value, err
}

// Holder returns the client of the store, or of another member, for one grant.
func (m *Member) Holder(j Job, name, grant string) remote.Client {
	return remote.Client{Conn: m.Chunks, Caller: m.Name, Holder: name, Grant: grant, Keyspace: j.Order.GetKeyspace()}
}

// Store returns the client of the store. With a patience of zero, it waits for as long as it takes.
func (m *Member) Store(j Job, grant string, patience time.Duration) remote.Client {
	store := m.Holder(j, fleet.Store, grant)
	store.Patience = patience
	return store
}

// stored fetches a manifest from the store. The id "" stands for none.
func (m *Member) stored(ctx context.Context, j Job, id string) (*pb.Manifest, error) {
	return fetch(ctx, m.Store(j, id, 0))
}

func fetch(ctx context.Context, store remote.Client) (manifest *pb.Manifest, err error) {
	if store.Grant != "" {
		manifest, _, err = content.Fetch(ctx, store, store.Grant)
	}
	return manifest, err
}

// Latest is the latest version of a job's directory that the store has. Its manifest is nil if there is none.
func (m *Member) Latest(ctx context.Context, j Job, patience time.Duration) (Files, error) {
	id := cmp.Or(j.Order.GetSnapshot(), j.Shipped())
	manifest, err := fetch(ctx, m.Store(j, id, patience))
	if errors.Is(err, content.ErrGone) {
		err = nil
	}
	return Files{Manifest: manifest, From: m.Store(j, id, 0)}, err
}

// WithSpec gives the job of an order to stop its spec too.
func (m *Member) WithSpec(ctx context.Context, j Job) (_ Job, err error) {
	if j.Spec == nil {
		j.Spec, err = m.Spec(ctx, j.Order)
	}
	return j, err
}

// shipment returns the spec's shipped code, or nil.
func (m *Member) shipment(ctx context.Context, j Job) (*pb.Manifest, error) {
	if j.Spec.GetShip() == "" {
		return nil, nil
	}
	return recall(ctx, m, path.Join("ship", j.Spec.GetKeyspace(), j.Spec.GetShip()), func() (*pb.Manifest, error) {
		return m.stored(ctx, j, j.Spec.GetShip())
	})
}

// Base is what a guest's own files are told from: its shipped code, and for a subtask, as its setup left that. It is
// nil for an empty directory.
func (m *Member) Base(ctx context.Context, j Job) (*pb.Manifest, error) {
	if !j.Order.GetSubtask() {
		return m.stored(ctx, j, j.Shipped())
	}
	j, err := m.WithSpec(ctx, j)
	if err != nil {
		return nil, err
	}
	if made, err := m.Setup(ctx, j); err != nil {
		return nil, err
	} else if made != nil {
		return made.Manifest, nil
	}
	return m.shipment(ctx, j)
}

// lastTry is what an earlier try had made. If that ran on another shipment, nothing of it is laid over the new base.
func (m *Member) lastTry(
	ctx context.Context, j Job, id string, ranOn *string, base *pb.Manifest,
) (*pb.Manifest, error) {
	last, err := m.stored(ctx, j, id)
	if last == nil || err != nil || ranOn == nil {
		return last, err
	}
	before, err := m.stored(ctx, j, *ranOn)
	return content.Outlasting(last, before, base), err
}

// grants names, for each chunk, a manifest under which the store will give it.
type grants map[content.Hash]string

func (g grants) add(id string, manifest *pb.Manifest) grants {
	for _, chunk := range content.Chunks(manifest) {
		g[content.HashOf(chunk.GetHash())] = id
	}
	return g
}

// granted reads from the store under whichever grant covers each chunk, or else under the client's own.
type granted struct {
	store  remote.Client
	grants []grants
}

func (g granted) Get(ctx context.Context, hashes []content.Hash) ([][]byte, error) {
	positions, data := map[remote.Client][]int{}, make([][]byte, len(hashes))
	for i, hash := range hashes {
		store := g.store
		for _, ids := range g.grants {
			store.Grant = cmp.Or(ids[hash], store.Grant)
		}
		positions[store] = append(positions[store], i)
	}
	for store, at := range positions {
		if err := content.GetInto(ctx, store, hashes, at, data); err != nil {
			return nil, err
		}
	}
	return data, nil
}
