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

// Server is where a member's owner is heard.
type Server struct {
	cfg      Config
	now      func() time.Time
	keyboard *keyboard
	history  *history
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
func Open(cfg Config) (*Server, error) {
	return open(cfg, time.Now, newKeyboard("/dev", "/proc/interrupts"))
}

func open(cfg Config, now func() time.Time, k *keyboard) (*Server, error) {
	srv, err := load(cfg, now, k)
	if err != nil {
		return nil, err
	}
	srv.SetCards(cfg.Cards)
	srv.lookAtKeyboard(context.Background())
	srv.review()
	return srv, nil
}

func load(cfg Config, now func() time.Time, k *keyboard) (srv *Server, err error) {
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	srv = &Server{cfg: cfg, now: now, keyboard: k, ordered: wake.New()}
	if err := srv.readTerms(); err != nil {
		return nil, err
	}
	srv.history, err = openHistory(cfg.Dir, cfg.Log)
	return srv, err
}

// Run serves the commands, and follows the clock and the keyboard.
func (srv *Server) Run(ctx context.Context) error {
	listener, err := srv.listen(ctx)
	if err != nil {
		return err
	}
	var running sync.WaitGroup
	running.Go(func() { srv.accept(ctx, listener) })
	running.Go(func() {
		for bus.Pause(ctx, wake.Next(clockEvery)) {
			srv.lookAtKeyboard(ctx)
			srv.review()
		}
	})
	running.Go(func() {
		for again := true; again; again = bus.Pause(ctx, wake.Next(saveEvery)) {
			_ = srv.saveTerms() // The order that failed to be saved has said so, and a lapse is found again.
			srv.history.save()
		}
	})
	srv.followClock(ctx)
	_ = listener.Close() // That only ends accept.
	running.Wait()
	_ = srv.saveTerms() // As above.
	srv.history.close()
	return nil
}

func (srv *Server) followClock(ctx context.Context) {
	for {
		pause := wake.Next(clockEvery)
		if srv.review() {
			pause = hurriedEvery
		}
		select {
		case <-ctx.Done():
			return
		case <-srv.ordered:
		case <-time.After(pause):
		}
	}
}

func (srv *Server) lookAtKeyboard(ctx context.Context) {
	srv.mu.Lock()
	wanted := srv.record.GetTerms().GetIdle().AsDuration() > 0
	srv.mu.Unlock()
	if wanted {
		srv.keyboard.look(ctx, srv.now())
	} else {
		srv.keyboard.rest()
	}
}

// Standing never waits. Its slices are shared, and must not be changed.
func (srv *Server) Standing() Standing { return *srv.standing.Load() }

// SetCards gives the indexes of the GPUs that are lent.
func (srv *Server) SetCards(cards []int) {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	if gpus := converted[uint32](cards); !slices.Equal(gpus, srv.record.GetGpus()) {
		srv.record.Gpus, srv.unsaved = gpus, true
	}
}

// RecordHeld notes that a process of the owner's had to wait for guests.
func (srv *Server) RecordHeld(p *pb.HeldProcess) { srv.history.addHeld(p) }

// Record notes guests that have ended. It touches the disk only once Run has returned.
func (srv *Server) Record(guests ...Guest) {
	for _, g := range guests {
		srv.history.add(g)
	}
}

// review brings the record up to the present and publishes the standing. It reports whether a reclaim may soon lapse.
func (srv *Server) review() (lapsing bool) {
	srv.mu.Lock()
	now := srv.now()
	srv.unsaved = advance(srv.record, now) || srv.unsaved
	lapsing = slices.ContainsFunc(srv.record.GetReclaims(), func(r *pb.Reclaim) bool {
		return r.GetPid() != 0 || r.GetUntil() != nil && r.GetUntil().AsTime().Sub(now) < 2*clockEvery
	})
	standing := standingOf(srv.record, now, srv.keyboard.lastUsed())
	before := srv.standing.Swap(&standing)
	srv.mu.Unlock()
	if before != nil && !reflect.DeepEqual(*before, standing) {
		srv.cfg.Changed()
		srv.cfg.Log.Info("the owner's terms have changed", "withheld", standing.Withheld, "reclaimed_gpus", standing.Cards)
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
