package returns

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/home"
)

const (
	lookEvery = 150 * time.Millisecond
	// ordersPerLook slows each order down when there are many, so that the fleet is asked no more often.
	ordersPerLook = 8
	// A failure that has come this often in a row is told of, and tried again only now and then.
	triesBeforeTrouble, troubledEvery = 3, 5 * time.Second
)

// server is what the followers of all orders share.
type server struct {
	Spool
	orders atomic.Int64
	// moving keeps a directory from being shipped while another task's files are half in it.
	moving sync.Mutex
}

// Serve carries out orders until none is left. It returns at once if another process is doing so.
func (s Spool) Serve(ctx context.Context) error {
	// An order that came just before the lock was let go has started no process of its own.
	for len(s.files()) > 0 && ctx.Err() == nil {
		lock, err := home.Lock(s.dir, Argument)
		if errors.Is(err, home.ErrLocked) {
			return nil
		} else if err != nil {
			return err
		}
		if err := cmp.Or((&server{Spool: s}).run(ctx), lock.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (s *server) run(ctx context.Context) error {
	c, err := client.Connect(client.Options{})
	if errors.Is(err, client.ErrNoFleet) {
		pause(ctx, troubledEvery)
		return nil
	} else if err != nil {
		return err
	}
	defer c.Close()
	ctx, stop := context.WithCancelCause(ctx)
	var followers sync.WaitGroup
	var followed sync.Map
	defer followers.Wait()
	defer stop(nil)
	for paths := s.files(); len(paths) > 0; paths = s.files() {
		s.orders.Store(int64(len(paths)))
		for _, path := range paths {
			if _, known := followed.LoadOrStore(path, true); !known {
				followers.Go(func() {
					if err := s.follow(ctx, c, path); err != nil {
						stop(err)
					}
					followed.Delete(path)
				})
			}
		}
		if !pause(ctx, lookEvery) {
			return context.Cause(ctx)
		}
	}
	return nil
}

// follow removes an order once it is done with it. An error is one that holds for all orders.
func (s *server) follow(ctx context.Context, c *client.Client, path string) error {
	order := read(path)
	if order == nil {
		_ = os.Remove(path) // It is damaged, or has just been done.
		return nil
	}
	if order.Written == nil {
		order.Written = map[uint32]map[string]uint64{}
	}
	f := &follower{Order: order, server: s, client: c.In(order.Keyspace), since: time.Now()}
	for {
		done, err := f.look(ctx)
		// The task may have been deleted, and its name given to another that has an order of its own.
		if now := read(path); now == nil || now.Serial != f.Serial || ctx.Err() != nil {
			return nil //nolint:nilerr // Then how the look went no longer matters.
		}
		if done && err == nil {
			return os.Remove(path)
		} else if errors.Is(err, client.ErrRevoked) {
			return err
		}
		wait := lookEvery * time.Duration(1+s.orders.Load()/ordersPerLook)
		if f.judge(err); f.Trouble != "" {
			wait += troubledEvery
		}
		if f.changed {
			f.changed = s.save(order) != nil
		}
		pause(ctx, wait)
	}
}

// judge keeps count of failures. A fleet that is away is no trouble of the order's.
func (f *follower) judge(err error) {
	trouble := ""
	if f.failures++; err == nil || errors.Is(err, client.ErrUnavailable) {
		f.failures = 0
	} else if f.failures >= triesBeforeTrouble {
		trouble = fmt.Sprintf("cannot bring back the output and files of %s: %v; "+
			"that is tried again until it is mended, and `sublet get %[1]s` fetches them elsewhere", f.Name, err)
	}
	f.Trouble, f.changed = trouble, f.changed || trouble != f.Trouble
}
