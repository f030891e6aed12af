//go:build linux

// Package disk measures what guests take of a member's disk, says whose each part is, and answers whether there is
// room.
package disk

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/wake"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/sample"
	"github.com/sublet/sublet/services/member-agent/setups"
)

const (
	// The disk is measured this often, or as seldom as keeps the walk under a hundredth of a core.
	// When it may have run short, the walk may take a tenth.
	measureEvery             = 5 * time.Second
	measureDuty, hurriedDuty = 100, 10
	// alwaysRoom lets small directories be made on a disk that is at its floor, as long as the disk itself takes them.
	alwaysRoom = 1 << 20
)

// Config is what a Meter needs of its member.
type Config struct {
	// Dir is the member's own, which holds all the others.
	Dir        string
	Supervisor *supervisor.Client
	Finder     *proc.Finder
	// Spare is what guests may still write, Relieve acts on a shortage, and Limit is the owner's cap.
	Spare   func() (int64, error)
	Relieve func(charges []enforce.Charge, floor int64, wanted uint64) (deleted bool)
	Limit   func() uint64
	// Directories describes the working directories. Until they are known, all would pass for unused.
	Directories func() (all []Directory, known bool)
	Setups      func(context.Context) []setups.Kept
	// Layers puts those first that were used longest ago. Their cache counts for itself what they take, and how much of
	// that is idle, since a walk through a million files would make every measurement rare.
	Layers     func() []Layer
	LayerBytes func() (taken, idle uint64)
	// Homes is held while a launch is given its HOME.
	Homes sync.Locker
	Log   *slog.Logger
}

// Meter is what the last walk through the member's files has found. Its Config must be set before any other use.
type Meter struct {
	Config
	// filled is all that is counted. Of that, shared lies in no guest's directory. Of that in turn, caches can go at
	// once, and idle HOMEs perhaps.
	filled, shared, caches, idleHomes atomic.Uint64
	// inUse is set if there has been any work since the last walk.
	inUse atomic.Bool
	// reserving is held from a look at the room until it has been taken.
	reserving sync.Mutex

	walking      sync.Mutex
	endedAt      time.Time
	took         time.Duration
	floor, spare int64
	limit        uint64
}

// Use is what one working directory takes.
type Use struct {
	meter *Meter

	mu sync.Mutex
	// work is the guest's own directory, and beside all else that it has.
	work, beside uint64
	closed       bool
}

// Open begins to count a working directory.
func (m *Meter) Open() *Use {
	m.inUse.Store(true)
	return &Use{meter: m}
}

// set changes one of its parts, and the member's total with it.
func (u *Use) set(part *uint64, bytes uint64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if !u.closed {
		u.meter.filled.Add(bytes - *part)
		*part = bytes
	}
}

// Holds notes the size of the guest's own directory, ahead of the next walk.
func (u *Use) Holds(bytes uint64) { u.set(&u.work, bytes) }

// Bytes is the size of the guest's own directory.
func (u *Use) Bytes() uint64 {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.work
}

// Close is for a directory that has gone.
func (u *Use) Close() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.meter.filled.Add(-u.work - u.beside)
	u.work, u.beside, u.closed = 0, 0, true
}

// Filled is what counts against the owner's cap.
func (m *Meter) Filled() uint64 {
	layers, _ := m.LayerBytes()
	return m.filled.Load() + layers
}

// cached is what can go at once.
func (m *Meter) cached() uint64 {
	_, layers := m.LayerBytes()
	return m.caches.Load() + layers
}

// Free is what may be written. It counts caches as free if withCaches is set.
func (m *Meter) Free(withCaches bool) (uint64, error) {
	spare, err := m.Spare()
	if withCaches {
		spare += int64(m.cached())
	}
	return uint64(max(spare, 0)), err
}

// BelowFloor reports whether the disk has less free than its owner is promised.
func (m *Meter) BelowFloor() bool {
	floor, err := sample.SpareDisk(m.Dir)
	return err == nil && floor < 0
}

// Room says why some bytes may not be written, having deleted caches if that helps.
func (m *Meter) Room(bytes uint64) error {
	if bytes <= alwaysRoom {
		return nil
	}
	room, err := m.Free(false)
	if bytes > room && bytes <= room+m.cached()+m.idleHomes.Load() {
		m.walking.Lock()
		if bytes <= room+m.cached() || time.Since(m.endedAt) > hurriedDuty*m.took {
			m.measure(context.Background(), bytes)
		}
		m.walking.Unlock()
		room, err = m.Free(false)
	}
	if err == nil && bytes > room {
		return fmt.Errorf("%w: it needs %s more, and has %s of what its owner lends",
			reconcile.ErrNoRoom, units.Size(bytes), units.Size(room))
	}
	return err
}

// Reserve is Room for a copy that takes a while, so that several cannot count on the same bytes. If it succeeds,
// Release must follow.
func (m *Meter) Reserve(bytes uint64) error {
	if bytes > alwaysRoom {
		m.reserving.Lock()
		defer m.reserving.Unlock()
	}
	err := m.Room(bytes)
	if err == nil {
		m.filled.Add(bytes)
	}
	return err
}

// Release ends a reservation.
func (m *Meter) Release(bytes uint64) { m.filled.Add(-bytes) }

// Run measures until ctx ends. It hurries when the disk has lost more than the room that there was, or the owner has
// changed the cap.
func (m *Meter) Run(ctx context.Context) {
	for bus.Pause(ctx, wake.Next(time.Second)) {
		m.walking.Lock()
		floor, _ := sample.SpareDisk(m.Dir) // The sampler says what is wrong.
		pause := max(measureEvery, measureDuty*m.took)
		switch {
		case m.floor-floor > max(m.spare, alwaysRoom) || m.limit != m.Limit():
			pause = hurriedDuty * m.took
		case m.spare < 0:
			pause = measureDuty * m.took
		case !m.inUse.Load():
			pause = time.Hour
		}
		if time.Since(m.endedAt) > pause {
			m.measure(ctx, 0)
		}
		m.walking.Unlock()
	}
}

// measure must be called with the walking lock held.
func (m *Meter) measure(ctx context.Context, wanted uint64) {
	m.inUse.Store(false)
	directories, known := m.Directories()
	if len(directories) > 0 {
		m.inUse.Store(true)
	}
	floor, err := sample.SpareDisk(m.Dir)
	if err != nil || !known {
		return
	}
	kept, began := m.Setups(ctx), time.Now()
	own, shared := m.charges(counter{ctx, map[content.FileID]bool{}}, directories, kept)
	if m.took = time.Since(began); ctx.Err() != nil {
		return
	}
	var total, caches, idleHomes uint64
	for _, c := range shared {
		if total += c.Bytes; c.Kind == enforce.Cache {
			caches += c.Bytes
		} else if c.Delete != nil {
			idleHomes += c.Bytes
		}
	}
	m.filled.Add(total - m.shared.Swap(total))
	m.caches.Store(caches)
	m.idleHomes.Store(idleHomes)
	if m.Relieve(slices.Concat(own, shared, m.chargeLayers()), floor, wanted) {
		m.measure(ctx, 0)
		return
	}
	m.spare, _ = m.Spare() // It has just been read.
	m.endedAt, m.floor, m.limit = time.Now(), floor, m.Limit()
}
