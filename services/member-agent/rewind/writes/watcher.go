//go:build linux

// Package writes follows what guests write in their directories. It tells the files that they have finished from
// those that they append to, and knows how long each of the latter was when one of the former was finished.
package writes

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"path"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	watched = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_MOVED_TO | unix.IN_ONLYDIR |
		unix.IN_EXCL_UNLINK
	// Watches come out of a budget that a rootless agent shares with the machine's owner.
	maxDirectories, maxFiles = 2048, 100_000
	// The kernel merges like events meanwhile, so a guest that writes without a pause costs little. The pause goes by
	// the count of events: by the time that they took, one wait for a core would blind the watcher for several steps.
	leastPause, pausePerEvent = time.Millisecond, 200 * time.Microsecond
)

// watcher is an inotify instance. An account may have few, so all the guests of a process share one.
type watcher struct {
	fd int

	mu          sync.Mutex
	directories map[int32]directory
	buffer      [64 << 10]byte
}

type directory struct {
	history *History
	name    string
}

var shared = sync.OnceValue(func() *watcher {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil
	}
	w := &watcher{fd: fd, directories: map[int32]directory{}}
	raw, _ := os.NewFile(uintptr(fd), "inotify").SyscallConn() // It fails only for a nil file.
	go func() {
		for events := 0; ; time.Sleep(leastPause + min(time.Duration(events)*pausePerEvent, time.Second)) {
			_ = raw.Read(func(uintptr) bool { events = w.catchUp(); return events > 0 }) // It is never closed.
		}
	}()
	return w
})

// Watch begins a history of a directory in which nothing runs yet. clock gives the guest's run time.
// It returns nil if the directory cannot be followed.
func Watch(dir string, clock func() time.Duration) *History { return watch(dir, clock, false) }

// WatchLate is Watch for a guest that is already running. It knows of the files that are finished from now on.
func WatchLate(dir string, clock func() time.Duration) *History { return watch(dir, clock, true) }

func watch(dir string, clock func() time.Duration, late bool) *History {
	w := shared()
	if w == nil {
		return nil
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil
	}
	h := &History{
		watcher: w, root: root, clock: clock, late: late, before: map[string]int64{}, files: map[string]*file{},
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.add(h, ".", func(name string, info fs.FileInfo) { h.before[name] = info.Size() })
	return h
}

// add watches a directory and all beneath it, and calls found for the files that are already there.
func (w *watcher) add(h *History, name string, found func(string, fs.FileInfo)) {
	dir, err := h.root.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return
	}
	defer dir.Close()
	// By descriptor, since a guest could turn a part of the name into a link.
	watch, err := unix.InotifyAddWatch(w.fd, fmt.Sprint("/proc/self/fd/", dir.Fd()), watched)
	if err == nil {
		w.directories[int32(watch)], h.watches = directory{h, name}, append(h.watches, int32(watch))
	}
	entries, _ := dir.Readdir(0) // It has just been removed.
	if err != nil || len(h.watches) > maxDirectories || len(h.before)+len(entries) > maxFiles {
		h.incomplete = true
		return
	}
	for _, info := range entries {
		if child := path.Join(name, info.Name()); info.Mode().IsRegular() {
			found(child, info)
		} else if info.IsDir() && !Cache(child) && !h.incomplete {
			w.add(h, child, found)
		}
	}
}

// catchUp takes the events that are waiting, and counts them.
func (w *watcher) catchUp() (events int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	times := map[*History]time.Duration{}
	for full := true; full; {
		n, err := unix.Read(w.fd, w.buffer[:])
		if err != nil {
			break
		}
		full = n > len(w.buffer)-unix.SizeofInotifyEvent-unix.PathMax
		for rest := w.buffer[:n]; len(rest) >= unix.SizeofInotifyEvent; {
			var e unix.InotifyEvent
			_, _ = binary.Decode(rest, binary.NativeEndian, &e) // The kernel gives only whole events.
			name, _, _ := bytes.Cut(rest[unix.SizeofInotifyEvent:][:e.Len], []byte{0})
			rest = rest[unix.SizeofInotifyEvent+e.Len:]
			w.take(e, string(name), times)
			events++
		}
	}
	return events
}

func (w *watcher) take(e unix.InotifyEvent, base string, times map[*History]time.Duration) {
	dir := w.directories[e.Wd]
	h, name := dir.history, path.Join(dir.name, base)
	if e.Mask&unix.IN_Q_OVERFLOW != 0 {
		for _, other := range w.directories {
			other.history.incomplete = true
		}
	}
	if h == nil || base == "" || Cache(name) {
		return
	}
	if _, known := times[h]; !known {
		times[h] = h.clock()
	}
	switch {
	case h.incomplete:
		w.forget(h)
	case e.Mask&unix.IN_ISDIR != 0:
		w.add(h, name, func(name string, _ fs.FileInfo) { h.note(name, unix.IN_CLOSE_WRITE, times[h]) })
	case e.Mask&unix.IN_CREATE == 0:
		h.note(name, e.Mask, times[h])
	}
}

func (w *watcher) forget(h *History) {
	for _, watch := range h.watches {
		if w.directories[watch].history == h {
			delete(w.directories, watch)
			_, _ = unix.InotifyRmWatch(w.fd, uint32(watch)) // Its directory has gone.
		}
	}
	h.watches = nil
}
