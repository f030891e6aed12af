//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/units"
)

// A subtask leaves its directory to the next of the same spec, which has only to put right what differs. Making and
// deleting a directory for each would cost more than running brief ones, and would copy all their data again.
const (
	spareFor = 500 * time.Millisecond
	// The subtask that takes its place may have begun already, so a large one waits for the one after that.
	largeSpareFor, largeSpare = 30 * time.Second, 16 * units.MiB
)

// spares is where the subtasks of one spec hand their directories on. bytes is how much each starts with.
type spares struct {
	offers chan *worker
	bytes  atomic.Uint64
}

func (a *agent) spares(ctx context.Context, spec string) *spares {
	found, _ := recall(ctx, a, "spares/"+spec, func() (*spares, error) { return &spares{offers: make(chan *worker)}, nil })
	return cmp.Or(found, &spares{}) // Nothing goes through a nil channel.
}

// bequeath reports whether another worker has taken a released directory, which was in this state.
func (w *worker) bequeath(ctx context.Context, was state) bool {
	if was.seeded == "" {
		return false
	}
	spares, patience := w.agent.spares(ctx, was.seeded), spareFor
	// Where the disk is short, it may have been released to make room.
	roomy := func() bool {
		room, _ := w.agent.diskRoom(false) // Then there is none.
		return room >= spares.bytes.Load()
	}
	if spares.bytes.Load() >= largeSpare && roomy() {
		patience = largeSpareFor
	}
	if brief := was.record.GetFormat() == 0; !brief && (patience == spareFor || w.strip() != nil) {
		return false
	}
	for until := time.Now().Add(patience); ; {
		select {
		case spares.offers <- w:
			return <-w.inherited
		case <-time.After(spareFor):
		case <-ctx.Done():
			return false
		}
		if !time.Now().Before(until) || !roomy() {
			return false
		}
	}
}

// inherit takes a directory that is on offer, if there is one and this worker has none yet.
func (w *worker) inherit(ctx context.Context, spec string, bytes uint64) {
	spares := w.agent.spares(ctx, spec)
	spares.bytes.Store(bytes)
	select {
	case last := <-spares.offers:
		err := os.Rename(last.dir, w.dir)
		if err == nil {
			w.tree.Inherit(last.tree)
		}
		last.inherited <- err == nil
	default:
	}
}

// strip removes all that lies beside the guest's directory, the record first.
func (w *worker) strip() error {
	entries, err := os.ReadDir(w.dir)
	if err = errors.Join(err, os.RemoveAll(w.recordFile())); err != nil {
		return err
	}
	for _, entry := range entries {
		if path := filepath.Join(w.dir, entry.Name()); path != w.work {
			err = errors.Join(err, content.RemoveAll(path))
		}
	}
	return err
}
