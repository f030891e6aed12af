//go:build linux

package layers

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/services/member-agent/layers/lazyfs"
)

const (
	tryAgainAfter, slowestTry = 250 * time.Millisecond, 4 * time.Second
	// lingerFor is how long a layer goes on arriving with nothing holding it. A brief run is often followed by another.
	lingerFor = time.Minute
	// checkDuty keeps a stream of brief subtasks from spending its time on checking a large layer.
	checkDuty = 10
)

var (
	errUnheld = errors.New("nothing holds it")
	errSpoilt = errors.New("a file of it was damaged as it arrived")
)

// round is the work on a layer from when it is held until it is whole. Its methods allow a nil receiver.
type round struct {
	cancel context.CancelFunc
	done   chan struct{}
	// over is set, under the cache's lock, once it will do no more for a new hold.
	over bool
}

func (r *round) going() bool { return r != nil && !r.over }

func (r *round) stop() {
	if r != nil {
		r.over = true
		r.cancel()
	}
}

func (r *round) await(most time.Duration) bool {
	if r == nil {
		return true
	}
	select {
	case <-r.done:
		return true
	case <-time.After(most):
		return false
	}
}

func (l *layer) checkDue() bool { return !l.checked || time.Since(l.checkedAt) > checkDuty*l.checkTook }

// begin must be called with the cache's lock held.
func (l *layer) begin() {
	if l.cache.closed {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	last, r := l.round, &round{cancel: cancel, done: make(chan struct{})}
	l.round, l.checked, l.admitted, l.trouble = r, false, false, nil
	l.cache.running.Go(func() {
		defer close(r.done)
		defer cancel()
		if last != nil {
			<-last.done
		}
		a := &arrival{layer: l, round: r, inFlight: map[uint32]chan struct{}{}}
		a.run(ctx)
		l.change(func() { l.promised, l.starvedAt = 0, time.Time{} })
	})
}

func (a *arrival) run(ctx context.Context) {
	defer func() {
		if a.stopListening != nil {
			a.stopListening()
		}
	}()
	for pause := time.Duration(0); bus.Pause(ctx, pause); pause = min(max(2*pause, tryAgainAfter), slowestTry) {
		err := a.complete(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		var news, abandoned bool
		a.change(func() {
			news, a.trouble = a.trouble == nil, err
			if abandoned = len(a.holds) == 0; abandoned {
				a.round.over = true
			}
		})
		if abandoned {
			return
		}
		if news {
			a.cache.Changed()
		}
	}
}

// complete takes up where its last call failed.
func (a *arrival) complete(ctx context.Context) (err error) {
	if err := a.load(ctx, a.fetch); err != nil {
		return err
	}
	// Guests of an earlier agent may be waiting already, and checking may take long.
	if a.c = a.contents.Load(); a.stopListening == nil {
		if a.stopListening, err = lazyfs.Listen(ctx, a.dir, a.demand); err != nil {
			return err
		}
	}
	if !a.sound {
		if whole, err := a.check(ctx); err != nil || whole {
			return err
		}
		if err := a.share(ctx); err != nil {
			return err
		}
		a.sound = true
	}
	if err := a.admit(ctx); err != nil {
		return err
	}
	if err := a.fetchRest(ctx); err != nil {
		return err
	}
	if err := a.c.finish(ctx, a.want().Owner, &a.progress); err != nil {
		return err
	}
	return a.seal()
}

// admit asks for the room that is still needed, and lets guests in.
func (a *arrival) admit(ctx context.Context) error {
	if a.hasRoom {
		return nil
	}
	var missing, blocks uint64
	for number, chunk := range a.c.Chunks {
		if !a.c.Has(uint32(number), uint32(number+1)) {
			missing, blocks = missing+uint64(chunk.Size), blocks+a.c.blocks(chunk)
		}
	}
	// Each directory takes a block too, and any other name an inode and an entry.
	const perName = 256
	for i := range a.c.Nodes {
		if blocks += perName; a.c.Nodes[i].Is(unix.S_IFDIR) {
			blocks += blockBytes
		}
	}
	a.weigh()
	if err := a.reserve(ctx, blocks); err != nil {
		return err
	}
	a.hasRoom = true
	a.change(func() {
		a.checked, a.admitted, a.missing, a.trouble = true, true, missing, nil
		// A guest is about to start, and should find the link and the cores free.
		if a.latest.Lazy && missing > Small {
			a.askedAt = time.Now()
			a.quietUntil = a.askedAt.Add(quietFor)
		}
	})
	a.cache.Changed()
	return nil
}

// seal lets guests have the plain files at once, and only then waits for the disk.
func (a *arrival) seal() (err error) {
	a.change(func() {
		// A read may have found a damaged chunk meanwhile.
		if !a.c.Has(0, uint32(len(a.c.Chunks))) {
			err = errSpoilt
			return
		}
		a.whole, a.missing, a.promised, a.trouble, a.checkedAt = true, 0, 0, nil, time.Now()
	})
	if err != nil {
		return err
	}
	a.cache.Changed()
	if err := unix.Syncfs(int(a.c.files.Fd())); err != nil {
		return err
	}
	if err := a.recordWhole(); err != nil {
		return err
	}
	if !a.end() {
		return errSpoilt
	}
	return nil
}

// end ends the round, unless the layer has been found damaged since it was last seen to be whole.
func (a *arrival) end() (whole bool) {
	a.change(func() {
		if whole = a.whole; whole {
			a.checked, a.trouble, a.round.over = true, nil, true
		}
	})
	a.cache.Changed()
	return whole
}
