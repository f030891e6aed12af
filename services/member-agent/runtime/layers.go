//go:build linux

package runtime

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/layers"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const (
	// troubleFor is how long a layer may fail to arrive, for a cause that is not known to pass, before its guest does.
	troubleFor = 3 * time.Second
	// starvedFor is how long a running guest may wait for a file before it is stopped, and so placed again.
	starvedFor = 5 * time.Minute
)

// Layers keeps in the member's cache what its directories need. Its exported fields must be set before any other use.
type Layers struct {
	Cache       *layers.Cache
	Holders     func(key layers.Key, submitter string) *layers.Holders
	Reconcilers func() []*reconcile.Reconciler

	mu   sync.Mutex
	held map[holding]*heldLayer
	// news is closed, and replaced, when any layer has changed.
	news chan struct{}
}

// holding is one attempt's use of a layer. Each has the layer checked anew.
type holding struct {
	directory string
	attempt   uint32
	layers.Key
}

type heldLayer struct {
	*layers.Hold
	holders *layers.Holders
}

// Changed wakes those who wait for a layer.
func (ls *Layers) Changed() {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.news != nil {
		close(ls.news)
		ls.news = nil
	}
}

func (ls *Layers) changes() <-chan struct{} {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.news == nil {
		ls.news = make(chan struct{})
	}
	return ls.news
}

// hold must be called with the lock held.
func (ls *Layers) hold(h holding, want layers.Want, submitter string) (*heldLayer, error) {
	if ls.held[h] != nil {
		return ls.held[h], nil
	}
	holders := ls.Holders(h.Key, submitter)
	want.Key, want.Source, want.From = h.Key, holders.Source, rand.Float64()
	hold, err := ls.Cache.Hold(want)
	if err != nil {
		return nil, err
	}
	if ls.held == nil {
		ls.held = map[holding]*heldLayer{}
	}
	ls.held[h] = &heldLayer{hold, holders}
	return ls.held[h], nil
}

// CannotShowLayers says why this member takes no work that has any, or returns "".
func (m *Machine) CannotShowLayers() string {
	if can, _ := m.Supervisor.Layers(); !m.FixedPaths() {
		return "it can make no mount namespace"
	} else if !can {
		return "its supervisor is from an earlier release"
	}
	return ""
}

// holdLayers has the layers of a directory's order fetched.
func (g *Guest) holdLayers(v reconcile.View) (all []*heldLayer, err error) {
	u, err := g.Users.of(v.Spec)
	if err != nil {
		return nil, err
	}
	_, noFuse := g.Supervisor.Layers()
	g.Layers.mu.Lock()
	defer g.Layers.mu.Unlock()
	for _, layer := range v.Spec.GetLayers() {
		key := layers.Key{Tenant: u.name, Keyspace: v.Order.GetKeyspace(), Manifest: layer.GetManifest()}
		want := layers.Want{Owner: u.owner, Lazy: noFuse == ""}
		held, err := g.Layers.hold(holding{g.Dir.Name, v.Order.GetAttempt(), key}, want, fleet.Submitter(layer))
		if err != nil {
			return nil, err
		}
		all = append(all, held)
	}
	return all, nil
}

// AwaitLayers returns once a guest could start on each of its layers, and says which are still arriving.
func (g *Guest) AwaitLayers(ctx context.Context, v reconcile.View) (shown []*pb.ShownLayer, err error) {
	if len(v.Spec.GetLayers()) == 0 {
		return nil, nil
	}
	if err := g.checkLayers(v.Spec); err != nil {
		return nil, fmt.Errorf("could not start: %w", err)
	}
	all, err := g.holdLayers(v)
	if err != nil {
		return nil, err
	}
	for i, layer := range v.Spec.GetLayers() {
		whole, err := g.awaitLayer(ctx, layer, all[i])
		if err != nil {
			return nil, fmt.Errorf("could not be given its %s: %w", nameOf(layer), err)
		}
		shown = append(shown, &pb.ShownLayer{
			Path: layer.GetPath(), File: layer.GetFile(), Dir: g.Layers.Cache.DirOf(all[i].Key), Arriving: !whole,
			Submitter: fleet.Submitter(layer),
		})
	}
	return shown, nil
}

func nameOf(layer *pb.Layer) string {
	if layer.GetKind() == fleet.ImageLayer {
		return "image"
	}
	return fleet.Word(layer.GetKind()) + " " + layer.GetPath()
}

func (g *Guest) awaitLayer(ctx context.Context, layer *pb.Layer, held *heldLayer) (whole bool, err error) {
	for last, soundAt := held.Status(), time.Now(); ; {
		news, status := g.Layers.changes(), held.Status()
		// A submitter may leave at any time, so a guest does not start on that one's word alone.
		assured := layer.GetServedBy() == "" || held.holders.AnyWhole()
		if status.Whole || status.Readable && held.Lazy && assured && status.Missing > layers.Small {
			return status.Whole, nil
		}
		if status.Progress != last.Progress {
			g.Dir.Tick()
		}
		switch last = status; {
		case errors.Is(status.Trouble, reconcile.ErrNoRoom):
			return false, status.Trouble
		case status.Trouble == nil && status.Missing > 0:
			soundAt = time.Now()
			g.Say("is fetching its %s, of which %s is left", nameOf(layer), units.Size(status.Missing))
		case status.Trouble == nil:
			soundAt = time.Now()
			g.Say("is preparing its %s", nameOf(layer))
		case !mayPass(status.Trouble, layer):
			if time.Since(soundAt) > troubleFor {
				return false, status.Trouble
			}
		case layer.GetServedBy() != "":
			g.Say("waits for its %s, which no member holds and %s does not serve; run `sublet data serve %s` "+
				"where it was submitted", nameOf(layer), layer.GetServedBy(), g.Dir.Job().Order.GetName())
		default:
			g.Say("waits for the store, or a member that holds its %s (%v)", nameOf(layer), status.Trouble)
		}
		select {
		case <-news:
		case <-time.After(reconcile.LookEvery / 4):
		case <-ctx.Done():
			return false, ctx.Err()
		}
	}
}

// mayPass covers holders that are away, and those that have yet to hear of the order.
func mayPass(trouble error, layer *pb.Layer) bool {
	code := fleet.CodeOf(trouble)
	return bus.Transient(trouble) || errors.Is(trouble, context.DeadlineExceeded) || code == fleet.TryLater ||
		code == fleet.Forbidden || layer.GetServedBy() != "" && errors.Is(trouble, content.ErrGone)
}

// KeepLayers runs until ctx ends.
func (m *Machine) KeepLayers(ctx context.Context) {
	for bus.Pause(ctx, wake.Next(reconcile.LookEvery)) {
		m.tendLayers()
	}
}

// tendLayers holds what runs have mounted, which an earlier agent may have launched, and lets go of what neither they
// nor an order needs. It goes by the runs, since a guest needs its files most when it has been ordered to stop.
func (m *Machine) tendLayers() (known bool) {
	ls, needed := &m.Layers, map[holding]bool{}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	runs, current := m.Supervisor.Runs(func(run *pb.Run) bool {
		return reconcile.Living(run) && len(run.GetLaunch().GetView().GetLayers()) > 0
	})
	if !current {
		return false
	}
	for _, run := range runs {
		l, want := run.GetLaunch(), layers.Want{}
		if l.GetUid() != 0 {
			want.Owner = &content.Owner{UID: l.GetUid(), GID: l.GetGid()}
		}
		for _, shown := range l.GetView().GetLayers() {
			key, _ := layers.KeyOf(shown.GetDir()) // Then it cannot be held.
			h := holding{l.GetDirectory(), l.GetAttempt(), key}
			held, err := ls.hold(h, want, shown.GetSubmitter())
			if needed[h] = true; err == nil && shown.GetArriving() && held.Status().Starved > starvedFor {
				why := fmt.Sprintf("was stopped, as nobody has supplied %s for %s", shown.GetPath(), units.Duration(starvedFor))
				go m.Supervisor.End(&pb.StopRun{Key: l.GetKey(), Why: why}) //nolint:errcheck // The next round tries again.
			}
		}
	}
	if len(ls.held) == 0 {
		return true
	}
	ordered := map[string]uint32{}
	for _, r := range ls.Reconcilers() {
		v := r.View()
		if v.Order != nil && v.Order.GetGoal() != pb.Goal_GOAL_STOP && !v.Facts.Failed && !v.Facts.Finished {
			ordered[r.Name] = v.Order.GetAttempt()
		}
	}
	for h, held := range ls.held {
		if attempt, ok := ordered[h.directory]; !needed[h] && (!ok || attempt != h.attempt) {
			held.Release()
			delete(ls.held, h)
		} else {
			held.Renew()
		}
	}
	return true
}

// DescribeLayers tells the disk's meter whose each layer is, and deletes those that have long been unused.
func (m *Machine) DescribeLayers() (all []disk.Layer) {
	ls, known := &m.Layers, m.tendLayers()
	entries := ls.Cache.Entries()
	users := map[layers.Key][]string{}
	ls.mu.Lock()
	for h := range ls.held {
		users[h.Key] = append(users[h.Key], h.directory)
	}
	ls.mu.Unlock()
	for _, entry := range entries {
		layer := disk.Layer{Tenant: entry.Tenant, Bytes: entry.Bytes, Directories: slices.Compact(users[entry.Key])}
		if known && !entry.Held {
			layer.Remove = func() bool { return ls.Cache.Remove(entry.Key) }
		}
		if layer.Remove == nil || !entry.Stale || !layer.Remove() {
			all = append(all, layer)
		}
	}
	return all
}
