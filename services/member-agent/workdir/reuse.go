//go:build linux

package workdir

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/units"

	"cmp"
	"context"
	"errors"
)

// A subtask leaves its directory to the next of the same spec, which has only to put right what differs. Making and
// deleting a directory for each would cost more than running brief ones, and would copy all their data again.
const (
	offerFor = 500 * time.Millisecond
	// The subtask that takes its place may have begun already, so a large one waits for the one after that.
	offerLargeFor, large = 30 * time.Second, 16 * units.MiB
)

// exchange is where the subtasks of one spec hand their directories on. bytes is how much each starts with.
type exchange struct {
	offers chan offered
	bytes  atomic.Uint64
}

type offered struct {
	dir   *Dir
	taken chan bool
}

func (m *Member) exchange(ctx context.Context, spec string) *exchange {
	found, _ := recall(ctx, m, "reuse/"+spec, func() (*exchange, error) {
		return &exchange{offers: make(chan offered)}, nil
	})
	return cmp.Or(found, &exchange{}) // Nothing goes through a nil channel.
}

// offer reports whether another subtask has taken a directory.
func offer(ctx context.Context, d *Dir) bool {
	spec := d.seededFor
	if d.seededFor = ""; spec == "" {
		return false
	}
	entries, err := os.ReadDir(d.Path)
	for _, entry := range entries {
		if beside := filepath.Join(d.Path, entry.Name()); beside != d.Work {
			err = errors.Join(err, content.RemoveAll(beside))
		}
	}
	e, own := d.Member.exchange(ctx, spec), offered{d, make(chan bool, 1)}
	for until := time.Now().Add(offerLargeFor); err == nil; {
		select {
		case e.offers <- own:
			return <-own.taken
		case <-time.After(offerFor):
		case <-ctx.Done():
			return false
		}
		// Where the disk is short, it may have been released to make room.
		if free, _ := d.Member.Disk.Free(false); e.bytes.Load() < large || free < e.bytes.Load() || time.Now().After(until) {
			break
		}
	}
	return false
}

// reuse takes a directory that is on offer, if there is one and d has none yet.
func reuse(ctx context.Context, d *Dir, spec string, bytes uint64) {
	e := d.Member.exchange(ctx, spec)
	e.bytes.Store(bytes)
	select {
	case last := <-e.offers:
		err := os.Rename(last.dir.Path, d.Path)
		if err == nil {
			d.Tree.Inherit(last.dir.Tree)
		}
		last.taken <- err == nil
	default:
	}
}
