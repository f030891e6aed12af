//go:build linux

package owner

import (
	"cmp"
	"context"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// The clock is looked at, since a timer stands still while the machine sleeps.
	clockEvery = time.Second
	// hurriedEvery is for while some reclaim may end by itself.
	hurriedEvery = 100 * time.Millisecond
	saveEvery    = 5 * time.Second
)

// Desk is where a member's owner is heard.
type Desk struct {
	cfg      Config
	now      func() time.Time
	keyboard *keyboard
	book     *book
	standing atomic.Pointer[Standing]
	ordered  wake.Signal
	// fleet is nil until Hear has been given it.
	fleet atomic.Pointer[nats.Conn]

	// saving is apart from mu, so that no reclaim waits for the disk before it takes effect.
	saving sync.Mutex

	mu      sync.Mutex
	record  *pb.LendingRecord
	unsaved bool
}

// Open reads the stored terms, so that the standing is right before any guest starts.
func Open(cfg Config) (*Desk, error) {
	return open(cfg, time.Now, newKeyboard("/dev", "/proc/interrupts"))
}

func open(cfg Config, now func() time.Time, k *keyboard) (*Desk, error) {
	d, err := load(cfg, now, k)
	if err != nil {
		return nil, err
	}
	if gpus := converted[uint32](cfg.Cards); !slices.Equal(gpus, d.record.GetGpus()) {
		d.record.Gpus, d.unsaved = gpus, true
	}
	d.lookAtKeyboard(context.Background())
	d.review()
	return d, nil
}

func load(cfg Config, now func() time.Time, k *keyboard) (d *Desk, err error) {
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	d = &Desk{cfg: cfg, now: now, keyboard: k, ordered: wake.New()}
	if err := d.readTerms(); err != nil {
		return nil, err
	}
	d.book, err = openBook(cfg.Dir, cfg.Log)
	return d, err
}

// Run serves the commands, and follows the clock and the keyboard.
func (d *Desk) Run(ctx context.Context) error {
	listener, err := d.listen(ctx)
	if err != nil {
		return err
	}
	var running sync.WaitGroup
	running.Go(func() { d.accept(ctx, listener) })
	running.Go(func() {
		for bus.Pause(ctx, clockEvery) {
			d.lookAtKeyboard(ctx)
			d.review()
		}
	})
	running.Go(func() {
		for again := true; again; again = bus.Pause(ctx, saveEvery) {
			_ = d.saveTerms() // The order that failed to be saved has said so, and a lapse is found again.
			d.book.save()
		}
	})
	d.followClock(ctx)
	_ = listener.Close() // That only ends accept.
	running.Wait()
	_ = d.saveTerms() // As above.
	d.book.close()
	return nil
}

func (d *Desk) followClock(ctx context.Context) {
	for {
		pause := clockEvery
		if d.review() {
			pause = hurriedEvery
		}
		select {
		case <-ctx.Done():
			return
		case <-d.ordered:
		case <-time.After(pause):
		}
	}
}

func (d *Desk) lookAtKeyboard(ctx context.Context) {
	d.mu.Lock()
	wanted := d.record.GetTerms().GetIdle().AsDuration() > 0
	d.mu.Unlock()
	if wanted {
		d.keyboard.look(ctx, d.now())
	} else {
		d.keyboard.rest()
	}
}

// Standing never waits. Its slices are shared, and must not be changed.
func (d *Desk) Standing() Standing { return *d.standing.Load() }

// Record notes a guest that has ended. It touches the disk only once Run has returned.
func (d *Desk) Record(g Guest) { d.book.add(g) }

// review drops the reclaims that have lapsed and publishes the standing. It reports whether any other may yet lapse.
func (d *Desk) review() (lapsing bool) {
	d.mu.Lock()
	now, had := d.now(), len(d.record.GetReclaims())
	d.record.Reclaims = slices.DeleteFunc(d.record.Reclaims, func(r *pb.Reclaim) bool { return !holds(r, now) })
	d.unsaved = d.unsaved || len(d.record.GetReclaims()) != had
	lapsing = slices.ContainsFunc(d.record.GetReclaims(), func(r *pb.Reclaim) bool {
		return r.GetPid() != 0 || r.GetUntil() != nil && r.GetUntil().AsTime().Sub(now) < 2*clockEvery
	})
	standing := standingOf(d.record, now, d.keyboard.lastUsed())
	before := d.standing.Swap(&standing)
	d.mu.Unlock()
	if before != nil && !reflect.DeepEqual(*before, standing) {
		d.cfg.Changed()
		d.cfg.Log.Info("the owner's terms have changed", "withheld", standing.Withheld, "reclaimed_gpus", standing.Cards)
	}
	return lapsing
}

func converted[To, From int | uint32](numbers []From) (result []To) {
	for _, n := range numbers {
		result = append(result, To(n))
	}
	return result
}

func union(a, b []uint32) []uint32 {
	all := slices.Concat(a, b)
	slices.Sort(all)
	return slices.Compact(all)
}
