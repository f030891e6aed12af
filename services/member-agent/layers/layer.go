//go:build linux

package layers

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/member-agent/layers/index"
)

// wholeFile exists once a layer's files are all there and would outlast a power cut. It holds their size, and its own
// time is one at which they were right.
const wholeFile = "whole"

// layer is one directory of the cache.
type layer struct {
	cache    *Cache
	key      Key
	dir      string
	progress atomic.Uint64

	// loading admits one load at a time.
	loading sync.Mutex
	// using is held for reading by whoever uses contents outside a round, which would keep the layer in the cache.
	using    sync.RWMutex
	contents atomic.Pointer[contents]
	removed  bool

	// The rest is guarded by the cache's lock. latest is the want of the newest hold, or of the last that there was.
	holds  []*Hold
	latest Want
	round  *round
	// checked says that the marks and whole can be trusted, and admitted that there is room for what is missing.
	whole, checked, admitted bool
	checkedAt                time.Time
	checkTook                time.Duration
	trouble                  error
	usedAt                   time.Time
	weighed                  bool
	// bytes are on the disk, and promised ones will be. missing counts chunks, without rounding to blocks.
	bytes, promised, missing uint64
	// askedAt is when a guest last waited for a chunk, and starvedAt since when none has come for it.
	askedAt, starvedAt time.Time
	// waiting counts the reads that guests are waiting in.
	waiting int
}

// contents is a layer whose manifest is here.
type contents struct {
	*index.Index
	manifest storedManifest
	files    *os.File
	marks    index.Marks
}

func (c *contents) close() {
	c.Close()
	_, _ = c.files.Close(), c.marks.Close() // The layer is being removed.
}

func (l *layer) change(do func()) {
	l.cache.mu.Lock()
	defer l.cache.mu.Unlock()
	do()
}

func (l *layer) want() (want Want) {
	l.change(func() { want = l.latest })
	return want
}

func (l *layer) wholeFile() string { return filepath.Join(l.dir, wholeFile) }

func (l *layer) recall() {
	if info, err := os.Stat(l.dir); err == nil {
		l.usedAt = info.ModTime()
	}
	text, _ := os.ReadFile(l.wholeFile()) // Then it is not whole.
	_, err := fmt.Sscan(string(text), &l.bytes)
	l.whole, l.weighed = err == nil, err == nil
}

// load opens the layer's manifest, and fetches what it lacks of that. fetch may be nil.
func (l *layer) load(ctx context.Context, fetch fetcher) error {
	if l.contents.Load() != nil {
		return nil
	}
	// Two members that each lack the manifest must not wait for each other.
	var whole bool
	if l.change(func() { whole = l.whole }); fetch == nil && !whole {
		return content.ErrGone
	}
	l.loading.Lock()
	defer l.loading.Unlock()
	l.using.RLock()
	defer l.using.RUnlock()
	if l.removed {
		return content.ErrGone
	}
	if l.contents.Load() != nil {
		return nil
	}
	c := &contents{manifest: storedManifest{dir: l.dir}}
	if err := os.MkdirAll(index.Files(l.dir), 0o700); err != nil {
		return err
	}
	var reserved bool
	defer func() {
		if reserved {
			l.weigh()
			l.change(func() { l.promised = 0 })
		}
	}()
	reserve := func(bytes uint64) error {
		// Without a round the layer is whole and has its room. Asking might remove it, which would wait for this call.
		if fetch == nil {
			return nil
		}
		reserved = true
		return l.reserve(ctx, bytes)
	}
	if err := c.manifest.complete(ctx, l.key.Manifest, fetch, reserve); err != nil {
		return err
	}
	if err := c.manifest.index(); err != nil {
		return err
	}
	var errIndex, errFiles, errMarks error
	c.Index, errIndex = index.Open(l.dir)
	c.files, errFiles = os.Open(index.Files(l.dir))
	c.marks, errMarks = index.OpenMarks(l.dir)
	if err := errors.Join(errIndex, errFiles, errMarks); err != nil {
		return err
	}
	l.contents.Store(c)
	l.cache.Chunks.Add(l.key.Keyspace, l.dir, l.read)
	return nil
}

// reserve asks for room beside what other layers have been promised, and has it promised to this one.
func (l *layer) reserve(ctx context.Context, bytes uint64) error {
	select {
	case l.cache.reserving <- struct{}{}:
		defer func() { <-l.cache.reserving }()
	case <-ctx.Done():
		return ctx.Err()
	}
	wanted := bytes
	l.change(func() {
		for _, other := range l.cache.layers {
			wanted += other.promised
		}
	})
	if err := l.cache.Room(wanted); err != nil {
		return err
	}
	l.change(func() { l.promised = bytes })
	return nil
}

// read returns a chunk if it is here and right. One that is marked and wrong makes the layer fetch it again.
func (l *layer) read(hash content.Hash) []byte {
	// It is being removed otherwise, perhaps to make room for the very caller.
	if !l.using.TryRLock() {
		return nil
	}
	defer l.using.RUnlock()
	c := l.contents.Load()
	if c == nil {
		return nil
	}
	// Chunks arrive mostly in order, so of many that are alike it is the first few that are worth a look.
	const worthALook = 8
	alike := c.WithHash(hash)
	for _, number := range alike[:min(len(alike), worthALook)] {
		if !c.Has(number, number+1) {
			continue
		}
		if data := c.verified(number); data != nil {
			return data
		}
		l.spoil(c, number)
	}
	return c.manifest.read(hash)
}

func (c *contents) verified(number uint32) []byte {
	chunk := c.Chunks[number]
	fd, err := index.OpenFile(c.files, c.Path(chunk.Node), unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return nil
	}
	defer func() { _ = unix.Close(fd) }()
	data := make([]byte, chunk.Size)
	if n, _ := unix.Pread(fd, data, chunk.Offset); n != len(data) || content.Sum(data) != chunk.Hash {
		return nil
	}
	return data
}

// spoil records that a chunk is damaged.
func (l *layer) spoil(c *contents, number uint32) {
	l.cache.Log.Warn("a file of a layer is damaged, and will be fetched again",
		"directory", l.dir, "file", c.Path(c.Chunks[number].Node))
	// If these fail, the next check finds the damage or the next read does.
	_, _ = os.Remove(l.wholeFile()), c.marks.Set(number, number+1, false)
	l.change(func() {
		if l.whole = false; len(l.holds) > 0 && !l.round.going() {
			l.begin()
		}
	})
	l.cache.Changed()
}

func (l *layer) recordWhole() error {
	return home.WriteFile(l.wholeFile(), fmt.Appendln(nil, l.weigh()))
}

// kin are the whole layers with which this one may share files.
func (l *layer) kin() []*layer {
	return l.cache.list(func(other *layer) bool {
		return other != l && other.whole && other.key.Tenant == l.key.Tenant && other.key.Keyspace == l.key.Keyspace
	})
}

// takeOut moves the layer out of the cache, unless it has been held since its last round.
func (l *layer) takeOut(last *round, to string) (gone bool) {
	l.using.Lock()
	defer l.using.Unlock()
	l.change(func() {
		if len(l.holds) > 0 || l.round != last || l.removed {
			return
		}
		if err := os.Rename(l.dir, to); err == nil || errors.Is(err, fs.ErrNotExist) {
			delete(l.cache.layers, l.key)
			l.cache.Chunks.Remove(l.dir)
			l.removed, gone = true, true
		}
	})
	if c := l.contents.Load(); gone && c != nil {
		l.contents.Store(nil)
		c.close()
	}
	return gone
}

// weigh counts a layer's blocks, and reports whether any of its files has more than one name.
func weigh(dir string) (bytes uint64, shared bool) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil //nolint:nilerr // What cannot be read is left out.
		}
		if info, err := entry.Info(); err == nil {
			names := uint64(1)
			if stat, _ := info.Sys().(*syscall.Stat_t); !info.IsDir() && stat.Nlink > 1 {
				names, shared = uint64(stat.Nlink), true //nolint:unconvert // Its type differs between processors.
			}
			bytes += uint64(content.DiskBytes(info)) / names
		}
		return nil
	})
	return bytes, shared
}

func (l *layer) weigh() uint64 {
	bytes, _ := weigh(l.dir)
	l.change(func() { l.bytes, l.weighed = bytes, true })
	return bytes
}
