//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A subtask's first directory is its shipped code as its setup left it, the outputs of earlier steps, and those of its own last try.
// All but the last are the same for a whole step, so each is fetched once for as long as it stays among the few that are remembered.
const (
	remembered       = 16
	fetchesAtOnce    = 8
	inputsKey        = "inputs"
	shipKey, itemKey = "ship", "items"
)

// memo is one thing that several workers want.
type memo struct {
	turn  chan struct{}
	value any
}

// recall has only one worker at a time fetch, and keeps the first success.
func recall[T any](ctx context.Context, a *agent, key string, fetch func() (T, error)) (value T, err error) {
	fresh := &memo{turn: make(chan struct{}, 1)}
	m, found := a.memos.Get(key)
	if !found {
		if m, found, _ = a.memos.PeekOrAdd(key, fresh); !found {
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

func (w *worker) shipment(ctx context.Context, spec *pb.Spec) (*pb.Manifest, error) {
	if spec.GetShip() == "" {
		return nil, nil
	}
	return recall(ctx, w.agent, path.Join(shipKey, spec.GetKeyspace(), spec.GetShip()), func() (*pb.Manifest, error) { return w.stored(ctx, spec.GetShip()) })
}

// base is what a subtask's output is told from. It is nil for an empty directory.
func (w *worker) base(ctx context.Context, spec *pb.Spec) (*pb.Manifest, content.Reader, error) {
	if made, err := w.prepared(ctx, spec); err != nil {
		return nil, content.FirstOf(), err
	} else if made != nil {
		return made.manifest, made.read, nil
	}
	shipped, err := w.shipment(ctx, spec)
	return shipped, content.FirstOf(), err
}

func (w *worker) item(ctx context.Context, v view) (string, error) {
	id := v.spec.GetBatch().GetItems()
	if id == "" {
		return "", nil
	}
	items, err := recall(ctx, w.agent, path.Join(itemKey, v.spec.GetKeyspace(), id), func() ([]string, error) {
		w.say(waitsForStore)
		text, err := content.Unwrap(ctx, w.holder(fleet.Store, id), id)
		if err != nil {
			return nil, err
		}
		return fleet.ParseItems(text)
	})
	if err == nil && int(v.order.GetIndex()) >= len(items) {
		err = errors.New("the list is too short")
	}
	if err != nil {
		return "", fmt.Errorf("could not be given its line: %w", err)
	}
	return items[v.order.GetIndex()], nil
}

// layers are stored directories, by the path at which each goes.
type layers struct {
	at map[string]*pb.Manifest
	// grants names a manifest under which the store will give each chunk.
	grants map[content.Hash]string
}

func newLayers() layers { return layers{map[string]*pb.Manifest{}, map[content.Hash]string{}} }

func (l layers) add(at, id string, manifest *pb.Manifest) {
	l.at[at] = manifest
	for _, chunk := range content.Chunks(manifest) {
		l.grants[content.HashOf(chunk.GetHash())] = id
	}
}

func (w *worker) inputs(ctx context.Context, v view) (layers, error) {
	batch := v.spec.GetBatch()
	switch fetch := func() (layers, error) { return w.fetchInputs(ctx, v) }; {
	case batch.GetInputsBefore() <= 1:
		return layers{}, nil
	case batch.GetStage() == fleet.RevertStage:
		// It sees a step that a retry may have changed.
		return fetch()
	default:
		return recall(ctx, w.agent, fmt.Sprint(inputsKey, "/", v.order.GetKeyspace(), "/", v.order.GetName(), "/", v.order.GetSerial(), "/", batch.GetInputsBefore()), fetch)
	}
}

func (w *worker) fetchInputs(ctx context.Context, v view) (layers, error) {
	a, found := w.agent, newLayers()
	found.at[fleet.InputsDir] = nil
	var adding sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(fetchesAtOnce)
	req := &pb.ResultsRequest{Keyspace: v.order.GetKeyspace(), Name: v.order.GetName(), BeforeStep: v.spec.GetBatch().GetInputsBefore()}
	for more := true; more; more = req.GetAfter() != "" {
		page := &pb.ResultPage{}
		if err := bus.Call(ctx, a.control, bus.API(a.name, bus.Results), req, page); err != nil {
			return layers{}, errors.Join(group.Wait(), err)
		}
		for _, result := range page.GetResults() {
			group.Go(func() error {
				output, err := w.stored(ctx, result.GetOutput())
				adding.Lock()
				defer adding.Unlock()
				if output != nil {
					found.add(path.Join(fleet.InputsDir, result.GetStep(), fmt.Sprint(result.GetIndex())), result.GetOutput(), output)
				}
				return err
			})
		}
		req.After = page.GetNext()
	}
	return found, group.Wait()
}

// layered reads from the store under whichever grant covers each chunk.
type layered struct {
	worker *worker
	ship   string
	layers []layers
}

func (l layered) Get(ctx context.Context, hashes []content.Hash) ([][]byte, error) {
	positions, data := map[string][]int{}, make([][]byte, len(hashes))
	for i, hash := range hashes {
		grant := l.ship
		for _, layers := range l.layers {
			if id, ok := layers.grants[hash]; ok {
				grant = id
			}
		}
		positions[grant] = append(positions[grant], i)
	}
	for grant, at := range positions {
		wanted := make([]content.Hash, len(at))
		for i, position := range at {
			wanted[i] = hashes[position]
		}
		got, err := l.worker.holder(fleet.Store, grant).Get(ctx, wanted)
		if err != nil {
			return nil, err
		}
		for i := range min(len(got), len(at)) {
			data[at[i]] = got[i]
		}
	}
	return data, nil
}

// seed fills the directory of a subtask that has no snapshot to resume from.
func (w *worker) seed(ctx context.Context, v view) error {
	if v.spec.GetShip() != "" || v.spec.GetBatch().GetInputsBefore() > 1 {
		w.say(waitsForStore)
	}
	want, local, errBase := w.base(ctx, v.spec)
	inputs, errInputs := w.inputs(ctx, v)
	id, carried := v.order.GetDirectory().GetCarriedOver(), newLayers()
	last, errLast := w.lastTry(ctx, id, cmp.Or(v.order.GetDirectory(), &pb.Directory{}).CarriedFrom, want)
	err := errors.Join(errBase, errInputs, errLast)
	if err == nil {
		if carried.add(".", id, last); want == nil || last != nil {
			want = content.Graft(want, carried.at, time.Now().UnixNano())
		}
		if len(inputs.at) > 0 {
			want = content.Graft(want, inputs.at, time.Now().UnixNano())
		}
		w.inherit(ctx, v.spec.GetId(), content.Bytes(want))
		_, err = w.sync(ctx, v, want, layered{w, v.spec.GetShip(), []layers{inputs, carried}}, content.SyncOptions{Local: local})
	}
	if err != nil {
		return fmt.Errorf("could not be given its files: %w", err)
	}
	w.update(func(s *state) { s.seeded = v.spec.GetId() })
	return nil
}
