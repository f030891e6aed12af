//go:build linux

// Package layers is a member's cache of layers: the environments, data and images that guests see at their
// submitters' paths.
//
// A layer is a directory of plain files, which a sandbox mounts. Until it is whole, package lazyfs shows it instead,
// and what a guest waits for there is fetched first. Each tenant has layers of their own in each keyspace, so a
// manifest or a chunk that somebody names tells them nothing of another keyspace's files.
package layers

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// Layers that nothing uses go once there are more than this many, or after this long, however much room there is.
	mostKept, keptFor = 256, 14 * 24 * time.Hour
	// separator is in no name.
	separator, gonePrefix = "@", ".gone-"
)

// Key names a layer in the cache.
type Key struct{ Tenant, Keyspace, Manifest string }

// Config is what a cache needs of its member.
type Config struct {
	Dir string
	// Room says why this many more bytes may not be written. It may remove layers to make room.
	Room func(bytes uint64) error
	// Chunks is all that the member has. Each layer that has been opened is added to it.
	Chunks *content.Cache
	// Changed is called when a layer has become usable, whole or troubled, or has gone.
	Changed func()
	Log     *slog.Logger
}

// Cache is safe for concurrent use.
type Cache struct {
	Config
	// reserving is held from a look at the room until it has been taken.
	reserving chan struct{}
	running   sync.WaitGroup

	// mu also guards the state of each layer.
	mu     sync.Mutex
	layers map[Key]*layer
	closed bool
}

// Open takes up what earlier agents have left. It reads no layer.
func Open(cfg Config) (*Cache, error) {
	if err := os.MkdirAll(cfg.Dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(cfg.Dir)
	c := &Cache{Config: cfg, reserving: make(chan struct{}, 1), layers: map[Key]*layer{}}
	for _, entry := range entries {
		if key, ok := KeyOf(entry.Name()); ok {
			c.add(key).recall()
		} else if strings.HasPrefix(entry.Name(), gonePrefix) {
			c.running.Go(func() { c.removeAll(filepath.Join(cfg.Dir, entry.Name())) })
		}
	}
	return c, err
}

// Close stops all fetching. Guests that wait for a chunk go on waiting, for the next agent.
func (c *Cache) Close() {
	c.mu.Lock()
	c.closed = true
	for _, l := range c.layers {
		l.round.stop()
	}
	c.mu.Unlock()
	c.running.Wait()
}

// DirOf is where a layer is or will be.
func (c *Cache) DirOf(key Key) string {
	return filepath.Join(c.Dir, strings.Join([]string{key.Tenant, key.Keyspace, key.Manifest}, separator))
}

// KeyOf is the reverse of DirOf.
func KeyOf(dir string) (key Key, ok bool) {
	parts := strings.Split(filepath.Base(dir), separator)
	if len(parts) != 3 {
		return Key{}, false
	}
	return Key{parts[0], parts[1], parts[2]}, true
}

func (c *Cache) add(key Key) *layer {
	c.layers[key] = &layer{cache: c, key: key, dir: c.DirOf(key)}
	return c.layers[key]
}

// Want is what a guest asks of a layer.
type Want struct {
	Key
	// Owner is given the files, by an agent that is root.
	Owner *content.Owner
	// Source is asked for each batch, since holders come and go.
	Source func(context.Context) content.Source
	// Lazy says that the guest can start before all has arrived.
	Lazy bool
	// From is how far into the layer fetching begins, from 0 up to 1. Members that begin in different places can serve
	// each other.
	From float64
}

// Hold keeps a layer in the cache, and has it checked and completed.
type Hold struct {
	Want
	layer *layer
}

// Hold returns at once. The layer's status tells when it can be used.
func (c *Cache) Hold(want Want) (*Hold, error) {
	if _, err := content.ParseID(want.Manifest); err != nil {
		return nil, err
	}
	if strings.ContainsAny(want.Tenant+want.Keyspace, separator+"/") {
		return nil, fmt.Errorf("%.80q in %.80q cannot have layers", want.Tenant, want.Keyspace)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.layers[want.Key]
	if l == nil {
		l = c.add(want.Key)
	}
	h := &Hold{want, l}
	l.holds, l.latest, l.usedAt = append(l.holds, h), want, time.Now()
	if !l.round.going() && (!l.whole || l.checkDue()) {
		l.begin()
	}
	return h, nil
}

// Renew says that the layer is still in use. Holds are released in batches, whose order says nothing of that.
func (h *Hold) Renew() {
	h.layer.cache.mu.Lock()
	defer h.layer.cache.mu.Unlock()
	h.layer.usedAt = time.Now()
}

// Release may be called more than once.
func (h *Hold) Release() {
	l := h.layer
	l.cache.mu.Lock()
	defer l.cache.mu.Unlock()
	if !slices.Contains(l.holds, h) {
		return
	}
	l.holds = slices.DeleteFunc(l.holds, func(other *Hold) bool { return other == h })
	if len(l.holds) > 0 {
		l.latest = l.holds[len(l.holds)-1].Want
	}
	_ = os.Chtimes(l.dir, l.usedAt, l.usedAt) // It then passes for older after a restart.
}

// Status is how far a layer has got.
type Status struct {
	// Whole is a layer whose plain files can be mounted, and Readable one that can be by lazyfs at least.
	Whole, Readable bool
	// Missing bytes are still to be fetched. Progress grows with any work on the layer.
	Missing, Progress uint64
	// Trouble is why the last try failed. It is tried again for as long as it is held.
	Trouble error
	// Starved is how long guests have been waiting for chunks without getting any.
	Starved time.Duration
}

// Status returns that of the held layer.
func (h *Hold) Status() Status {
	l := h.layer
	l.cache.mu.Lock()
	defer l.cache.mu.Unlock()
	s := Status{
		Whole: l.whole && l.checked, Readable: l.checked && (l.whole || l.admitted),
		Missing: l.missing, Progress: l.progress.Load(), Trouble: l.trouble,
	}
	if !l.starvedAt.IsZero() && l.asking() {
		s.Starved = time.Since(l.starvedAt)
	}
	return s
}

// listed returns the layers that pass, those first that were used last. The lock must be held.
func (c *Cache) listed(keep func(*layer) bool) []*layer {
	layers := slices.DeleteFunc(slices.Collect(maps.Values(c.layers)), func(l *layer) bool { return !keep(l) })
	slices.SortFunc(layers, func(a, b *layer) int {
		return cmp.Or(cmp.Compare(min(len(b.holds), 1), min(len(a.holds), 1)), b.usedAt.Compare(a.usedAt))
	})
	return layers
}

func (c *Cache) list(keep func(*layer) bool) []*layer {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.listed(keep)
}

// Held lists the whole layers that were used last, and those on their way. It changes only when that list does.
func (c *Cache) Held() (held []*pb.HeldLayer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	layers := c.listed(func(l *layer) bool { return l.whole || l.admitted && len(l.holds) > 0 })
	layers = layers[:min(len(layers), fleet.MaxHeldLayers)]
	slices.SortFunc(layers, func(a, b *layer) int { return cmp.Compare(a.dir, b.dir) })
	for _, l := range layers {
		held = append(held, &pb.HeldLayer{Keyspace: l.key.Keyspace, Manifest: l.key.Manifest, Whole: l.whole})
	}
	return held
}

// Serve reads a layer's chunks and those of its manifest, for a caller that has been granted it.
func (c *Cache) Serve(ctx context.Context, keyspace, manifest string) content.Reader {
	var readers []content.Reader
	for _, l := range c.list(func(l *layer) bool { return l.key.Keyspace == keyspace && l.key.Manifest == manifest }) {
		if l.load(ctx, nil) == nil {
			readers = append(readers, l.read)
		}
	}
	return content.FirstOf(readers...)
}

// Entry is a layer as the disk sees it.
type Entry struct {
	Key
	// Bytes counts a file that several layers share in equal parts.
	Bytes uint64
	Held  bool
	// Stale is a layer that should go although there is room.
	Stale bool
}

// Entries puts those first that were used longest ago.
func (c *Cache) Entries() (entries []Entry) {
	for _, l := range c.list(func(l *layer) bool { return !l.weighed }) {
		l.weigh()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, l := range slices.Backward(c.listed(func(*layer) bool { return true })) {
		stale := i >= mostKept || time.Since(l.usedAt) > keptFor
		entries = append(entries, Entry{l.key, l.bytes, len(l.holds) > 0, stale})
	}
	return entries
}

// Bytes returns what the layers take, and how much of that nothing holds.
func (c *Cache) Bytes() (taken, idle uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.layers {
		if taken += l.bytes; len(l.holds) == 0 {
			idle += l.bytes
		}
	}
	return taken, idle
}

// Remove deletes a layer unless it is held, and reports whether it has.
// What the guests of an earlier agent have mounted must be held first.
func (c *Cache) Remove(key Key) bool {
	c.mu.Lock()
	l := c.layers[key]
	if l == nil || len(l.holds) > 0 {
		c.mu.Unlock()
		return false
	}
	last := l.round
	last.stop()
	c.mu.Unlock()
	// The round may be the very one that is asking for room.
	if !last.await(time.Second) {
		return false
	}
	gone := filepath.Join(c.Dir, gonePrefix+rand.Text())
	if !l.takeOut(last, gone) {
		return false
	}
	_, shared := weigh(gone)
	if c.removeAll(gone); shared {
		l.reweighKin()
	}
	c.Changed()
	return true
}

func (c *Cache) removeAll(dir string) {
	if err := content.RemoveAll(dir); err != nil {
		c.Log.Warn("cannot remove a layer", "directory", dir, "error", err)
	}
}
