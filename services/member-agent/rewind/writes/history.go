//go:build linux

package writes

import (
	"bytes"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
)

const (
	tailBytes = 32
	// A file's sizes are kept one by one just after another file is finished, where it may have to be cut.
	exactSizes, maxSizes = 8, 1024
)

// History is what one attempt has written. Its methods but Settled and Stage allow a nil receiver, which knows nothing.
type History struct {
	watcher *watcher
	root    *os.Root
	clock   func() time.Duration

	// The rest is under the watcher's lock.
	watches []int32
	// incomplete means that events have been missed.
	incomplete bool
	// late means that it was begun after the attempt was.
	late bool
	// before holds the sizes at the start.
	before map[string]int64
	files  map[string]*file
	// closes numbers the times that any file was closed, which orders events more exactly than the clock does.
	closes int
}

type file struct {
	// closed is zero while it is being written.
	closed Moment
	// id, size and tail are as they were when it was last closed.
	id   content.FileID
	size int64
	tail []byte
	// appended means that it was opened again and only grew. rewritten means that its content has been replaced.
	appended, rewritten bool
	sizes               []size
	dropped             bool
}

// Moment is a point in an attempt. The zero value is its start.
type Moment struct {
	closes int
	// Ran is the guest's run time.
	Ran time.Duration
}

type size struct {
	// at is of the first write that this covers, and last of the last.
	at    Moment
	last  time.Duration
	bytes int64
}

func (h *History) note(name string, event uint32, ran time.Duration) {
	info, err := h.root.Lstat(name)
	if err != nil || !info.Mode().IsRegular() {
		delete(h.files, name)
		return
	}
	f := h.files[name]
	if f == nil {
		f, h.incomplete = &file{}, h.incomplete || len(h.files) >= maxFiles
		h.files[name] = f
	}
	replaced := event&unix.IN_MOVED_TO != 0 || f.size > 0 && f.id != content.IDOf(info)
	if f.rewritten = f.rewritten || replaced || info.Size() < f.size; event&unix.IN_MODIFY != 0 {
		f.closed = Moment{}
		f.grow(Moment{h.closes, ran}, info.Size())
		return
	}
	if f.size > 0 && !f.rewritten {
		f.rewritten = !bytes.Equal(Tail(h.root, name, f.size), f.tail)
		f.appended = f.appended || info.Size() > f.size && (bytes.HasSuffix(f.tail, []byte("\n")) || Log(name))
	}
	if len(f.sizes) == 0 {
		f.grow(Moment{h.closes, ran}, info.Size())
	}
	if !f.isLog(name) {
		h.closes++
	}
	f.closed, f.id, f.size, f.tail =
		Moment{h.closes, ran}, content.IDOf(info), info.Size(), Tail(h.root, name, info.Size())
}

func (f *file) isLog(name string) bool { return f.appended && !f.rewritten && !Checkpoint(name) }

// Tail reads the few bytes before an offset, by which a file that has only grown can be known again.
func Tail(root *os.Root, name string, end int64) []byte {
	f, err := content.OpenToRead(root, name)
	if err != nil {
		return nil
	}
	defer f.Close()
	tail := make([]byte, min(end, tailBytes))
	n, _ := f.ReadAt(tail, end-int64(len(tail))) // It has shrunk.
	return tail[:n]
}

func (f *file) grow(at Moment, bytes int64) {
	if n := len(f.sizes); n >= exactSizes && f.sizes[n-exactSizes].at.closes == at.closes {
		f.sizes[n-1].last, f.sizes[n-1].bytes = at.Ran, bytes
		return
	}
	if f.sizes = append(f.sizes, size{at, at.Ran, bytes}); len(f.sizes) > maxSizes {
		f.sizes, f.dropped = slices.Clone(f.sizes[maxSizes/2:]), true
	}
}

// CatchUp takes in all that has happened so far.
func (h *History) CatchUp() {
	if h != nil {
		h.watcher.catchUp()
	}
}

// Close ends the history with all that has happened so far. It can still be read.
func (h *History) Close() {
	if h != nil {
		h.watcher.catchUp()
		h.watcher.mu.Lock()
		defer h.watcher.mu.Unlock()
		h.watcher.forget(h)
		_ = h.root.Close() // It was only read.
	}
}

func (h *History) read(use func()) {
	if h != nil {
		h.watcher.mu.Lock()
		defer h.watcher.mu.Unlock()
		use()
	}
}

// CompleteSince reports whether nothing has been missed since a moment.
func (h *History) CompleteSince(at Moment) (complete bool) {
	h.read(func() { complete = h.covers(at) })
	return complete
}

func (h *History) covers(at Moment) bool { return !h.incomplete && (!h.late || at != Moment{}) }

// Appended reports whether a file has been opened again and again, and has only grown.
func (h *History) Appended(name string) (appended bool) {
	h.read(func() { appended = h.files[name] != nil && h.files[name].isLog(name) })
	return appended
}

// Rewritten reports whether a file has had its content replaced.
func (h *History) Rewritten(name string) (rewritten bool) {
	h.read(func() { rewritten = h.files[name] != nil && h.files[name].rewritten })
	return rewritten
}

// LastFinished is when the guest last closed a file that passes and that it does not append to.
func (h *History) LastFinished(passes func(name string) bool) (last Moment) {
	h.read(func() {
		for name, f := range h.files {
			if f.closed.closes > last.closes && !f.isLog(name) && passes(name) {
				last = f.closed
			}
		}
	})
	return last
}

// SizeAt is the size that a growing file had at a moment, or -1 if it did not exist. Programs log a step either just
// before they save it or just after, so the writes just after the moment count too. The next step's come about as long
// after it as the last came before it, and the line is drawn halfway to those. A slow save leaves room for several
// steps before that line, so the cut is at the longest pause, if that is over twice as long as its distance from the
// moment.
func (h *History) SizeAt(name string, at Moment) (bytes int64, known bool) {
	h.read(func() {
		var existed bool
		if bytes, existed = h.before[name]; !existed {
			bytes = -1
		}
		f := h.files[name]
		if known = h.covers(at); f == nil {
			return
		}
		next, until := f.after(at)
		if next == 0 {
			// With the write before the moment missed, there is no telling which step those after it belong to.
			known = known && (!h.late || !existed) && (!f.dropped || at == Moment{})
			return
		}
		for i, longest := next, time.Duration(0); i < len(f.sizes) && f.sizes[i].at.Ran <= until; i++ {
			last := f.sizes[i].last
			pause := until - last
			if i+1 < len(f.sizes) {
				pause = f.sizes[i+1].at.Ran - last
			}
			if pause > max(longest, 2*(last-at.Ran)) {
				next, longest = i+1, pause
			}
		}
		bytes = f.sizes[next-1].bytes
	})
	return bytes, known
}

// after finds the first write since a moment, and says until when writes may still count as part of that moment.
func (f *file) after(at Moment) (next int, until time.Duration) {
	if next = slices.IndexFunc(f.sizes, func(s size) bool { return s.at.closes >= at.closes }); next < 0 {
		next = len(f.sizes)
	}
	if next == 0 {
		return 0, 0
	}
	return next, at.Ran + (at.Ran-f.sizes[next-1].last)/2
}

func (f *file) settled(at Moment, now time.Duration) bool {
	_, until := f.after(at)
	return now >= until
}

// Settled reports whether no write from now on can change what SizeAt says.
func (h *History) Settled(name string, at Moment) (settled bool) {
	now := h.clock()
	h.read(func() { settled = h.files[name] == nil || h.files[name].settled(at, now) })
	return settled
}

// Stage stays the same for as long as a guest only adds rows to its logs, and no log settles.
type Stage struct {
	// Last is when it last finished a file.
	Last             Moment
	files, unsettled int
}

// Stage says how far the guest has got.
func (h *History) Stage() Stage {
	stage, now := Stage{Last: h.LastFinished(Own)}, h.clock()
	h.read(func() {
		stage.files = len(h.files)
		for name, f := range h.files {
			if (f.closed == Moment{} || f.isLog(name)) && !f.settled(stage.Last, now) {
				stage.unsettled++
			}
		}
	})
	return stage
}
