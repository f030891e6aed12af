//go:build linux

package private

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Watches come out of the owner's allowance, which their editor needs too. So only these levels beneath a tree's top
// have them, where people put their settings, and not the tens of thousands of directories of an installed program.
const watchedLevels, maxWatches = 3, 16384

// An owner's editor may have used up the watches. Each start would then wait for a walk of whole trees, so one that is
// slow is not repeated until many times its length has passed.
const slowWalk, restPerWalk = 200 * time.Millisecond, 50

const changes = unix.IN_ATTRIB | unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE | unix.IN_ONLYDIR | unix.IN_DONT_FOLLOW

// list is the result of one walk, with the changes since.
type list struct {
	Scope
	paths []string
	made  time.Time
	log   *slog.Logger

	inotify int
	watched map[int32]string
	// unwatched directories were refused a watch, and so are walked at each update from unwatchedDue.
	unwatched    []string
	unwatchedDue time.Time
	// mounts has the mount point of each file system in the trees, by what tells it from any other.
	mounts map[string]string
}

func newList(scope Scope, log *slog.Logger) *list {
	l := &list{Scope: scope, log: log, watched: map[int32]string{}}
	l.inotify, _ = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK) // Then each watch is refused.
	l.mounts = l.mounted()
	l.revisit(l.Trees)
	l.made = time.Now()
	return l
}

func (l *list) close() { _ = unix.Close(l.inotify) } // It was only read.

// update applies the changes. It reports false if the list has to be made anew.
func (l *list) update() bool {
	changed, whole := l.events()
	if !whole {
		return false
	}
	mounts := l.mounted()
	for id, at := range mounts {
		if l.mounts[id] == "" {
			changed = append(changed, at)
		}
	}
	for id, at := range l.mounts {
		if mounts[id] == "" {
			changed = append(changed, at)
		}
	}
	l.mounts = mounts
	if began := time.Now(); began.After(l.unwatchedDue) {
		changed, l.unwatched = append(changed, l.unwatched...), nil
		defer func() {
			if took := time.Since(began); took > slowWalk {
				l.unwatchedDue = time.Now().Add(min(restPerWalk*took, walkEvery))
			}
		}()
	}
	// A parent sorts before what is in it.
	slices.Sort(changed)
	l.revisit(slices.Compact(changed))
	return len(l.paths) <= maxPaths*len(l.Trees) && allText(l.paths)
}

// revisit walks paths, none of which comes before a parent of its own.
func (l *list) revisit(paths []string) {
	w := walk{namesLeft: maxNames, except: fleet.SetOf(l.Except), entering: l.watch, installed: l.installed, log: l.log}
	hidden, done := fleet.SetOf(l.paths), fleet.Set{}
	var found []string
	for _, path := range paths {
		if parent := filepath.Dir(path); within(done, parent) || within(hidden, parent) || within(w.except, path) {
			continue
		}
		if done.Add(path); l.level(path) == 0 {
			found = append(found, w.tree(path)...)
		} else {
			found = append(found, w.entry(unix.AT_FDCWD, path, path)...)
		}
	}
	maps.DeleteFunc(hidden, func(path string, _ struct{}) bool { return within(done, path) })
	l.paths = slices.AppendSeq(found, maps.Keys(hidden))
}

// within reports whether a set has a path or a parent of it.
func within(set fleet.Set, path string) bool {
	for !set.Has(path) && path != "/" {
		path = filepath.Dir(path)
	}
	return set.Has(path)
}

// level is how far beneath the top of its tree a path is, or -1 if it is in none.
func (l *list) level(path string) int {
	for _, tree := range l.Trees {
		if home.Within(tree, path) {
			return strings.Count(path[len(tree):], "/")
		}
	}
	return -1
}

// installed is true of root's directories beneath the watched levels. They hold most of a machine's files, and the
// owner's account can make none there.
func (l *list) installed(dir string, uid uint32) bool {
	return uid == 0 && os.Geteuid() != 0 && l.level(dir) > watchedLevels
}

func (l *list) watch(dir string) {
	if l.level(dir) > watchedLevels {
		return
	}
	if len(l.watched) < maxWatches {
		if id, err := unix.InotifyAddWatch(l.inotify, dir, changes); err == nil {
			l.watched[int32(id)] = dir
			return
		}
	}
	l.unwatched = append(l.unwatched, dir)
}

// events returns the paths that have changed, and whether the kernel's queue has held them all.
func (l *list) events() (changed []string, whole bool) {
	for buffer := make([]byte, 4096); l.inotify >= 0; {
		n, err := unix.Read(l.inotify, buffer)
		if err != nil {
			return changed, errors.Is(err, unix.EAGAIN)
		}
		for rest := buffer[:n]; len(rest) > 0; {
			var event unix.InotifyEvent
			if _, err := binary.Decode(rest, binary.NativeEndian, &event); err != nil || event.Mask&unix.IN_Q_OVERFLOW != 0 {
				return nil, false
			}
			name := bytes.TrimRight(rest[unix.SizeofInotifyEvent:][:event.Len], "\x00")
			rest = rest[unix.SizeofInotifyEvent+event.Len:]
			if dir := l.watched[event.Wd]; dir != "" {
				changed = append(changed, filepath.Join(dir, string(name)))
			}
			if event.Mask&unix.IN_IGNORED != 0 {
				delete(l.watched, event.Wd)
			}
		}
	}
	return nil, true
}

// mounted lists the file systems in the trees, since no watch tells of a mount.
func (l *list) mounted() map[string]string {
	points := map[string]string{}
	mounts, _ := procfs.GetMounts() // Nothing works without /proc.
	for _, m := range mounts {
		if at := proc.Unescape(m.MountPoint); l.level(at) >= 0 {
			points[fmt.Sprint(m.MountID, " ", m.MajorMinorVer, " ", m.Root, " ", at)] = at
		}
	}
	return points
}
