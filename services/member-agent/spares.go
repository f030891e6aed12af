//go:build linux

package agent

import (
	"context"
	"os"
	"time"
)

// A subtask that was brief leaves its directory to the next of the same spec, which has only to put right what differs.
// Making and deleting a directory for each would cost more than running them.
const spareFor = 500 * time.Millisecond

func (a *agent) spares(ctx context.Context, spec string) chan *worker {
	spares, _ := recall(ctx, a, "spares/"+spec, func() (chan *worker, error) { return make(chan *worker), nil }) // Nothing goes through a nil one.
	return spares
}

// bequeath reports whether another worker has taken a released directory.
func (w *worker) bequeath(ctx context.Context, spec string) bool {
	select {
	case w.agent.spares(ctx, spec) <- w:
		return <-w.inherited
	case <-time.After(spareFor):
	case <-ctx.Done():
	}
	return false
}

// inherit takes a directory that is on offer, if there is one and this worker has none yet.
func (w *worker) inherit(ctx context.Context, spec string) {
	select {
	case last := <-w.agent.spares(ctx, spec):
		err := os.Rename(last.dir, w.dir)
		if err == nil {
			w.tree.Inherit(last.tree)
		}
		last.inherited <- err == nil
	default:
	}
}
