//go:build linux

package supervisor

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// The owner's work has its directory mounted on the real one that it was shipped from. The kernel ties a mount to that
// directory and not to its path, so a rename takes the mount along and a deletion removes it. Only a read-only stand-in
// for the parent could prevent that, and the owner's work may write there. So the mount is put back afterwards.

// workdirs watches those real directories, for as long as there are any.
type workdirs struct {
	// lost takes the runs that have to start again to get their directory back.
	lost chan *run

	mu sync.Mutex
	of map[*run]*workdir
	// inotify only brings the next look forward. It is nil while nothing looks, or if the kernel has none to give.
	inotify *os.File
	looking bool
}

// workdir holds its directories open, which keeps a new one from getting the same inode number.
type workdir struct {
	launch *pb.Launch
	pid    int
	// point is what was last seen at the path, and lower is what an overlay shows through. Either may be nil.
	// The lock of workdirs guards point.
	point, lower *os.File
}

func openDirectory(path string) *os.File {
	dir, _ := os.OpenFile(path, unix.O_PATH|unix.O_DIRECTORY, 0) // It is on another machine, or has gone.
	return dir
}

// add is called before a run is forked, and returns what must be called after that, with 0 if the fork has failed.
func (ws *workdirs) add(r *run, l *pb.Launch) (forked func(pid int)) {
	path := l.GetView().GetWorkdir()
	if l.GetKind() != pb.RunKind_RUN_KIND_GUEST || !sandbox.MountsOnMachine(l) {
		return func(int) {}
	}
	w := &workdir{launch: r.GetLaunch(), point: openDirectory(path)}
	// Some network file systems count no links to any directory, which would pass for its deletion.
	if l.GetView().GetCoveredFile() != "" && !unlinked(w.point) {
		w.lower = openDirectory(path)
	}
	return func(pid int) {
		if w.pid = pid; pid == 0 {
			closeAll([]*os.File{w.point, w.lower})
			return
		}
		ws.mu.Lock()
		defer ws.mu.Unlock()
		if ws.of[r] = w; !ws.looking {
			if fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err == nil {
				ws.inotify = os.NewFile(uintptr(fd), "inotify")
			}
			ws.looking = true
			go ws.keepLooking(ws.inotify)
		}
		watchPath(ws.inotify, path)
	}
}

func (ws *workdirs) remove(r *run) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.of[r]; w != nil {
		closeAll([]*os.File{w.point, w.lower})
		delete(ws.of, r)
	}
}

// watchPath asks to be told when a directory or any above it is renamed, or it is deleted.
func watchPath(inotify *os.File, path string) {
	raw, err := inotify.SyscallConn()
	if err != nil {
		return
	}
	// Without a watch, the next look is only later.
	_ = raw.Control(func(fd uintptr) {
		// A directory that is held open tells of its deletion only through its parent.
		_, _ = unix.InotifyAddWatch(int(fd), filepath.Dir(path), unix.IN_MASK_ADD|unix.IN_DELETE)
		for ; path != "/"; path = filepath.Dir(path) {
			_, _ = unix.InotifyAddWatch(int(fd), path, unix.IN_MASK_ADD|unix.IN_MOVE_SELF)
		}
	})
}

// keepLooking has a goroutine of its own, since a look at a network file system may hang.
func (ws *workdirs) keepLooking(inotify *os.File) {
	defer inotify.Close()
	for events := make([]byte, 16<<10); ; time.Sleep(eagerTick) {
		if inotify.SetReadDeadline(time.Now().Add(restTick)) == nil {
			_, _ = inotify.Read(events) // Whatever has happened, each directory is looked at.
		} else {
			time.Sleep(restTick)
		}
		ws.mu.Lock()
		all := maps.Clone(ws.of)
		if ws.looking = len(all) > 0; !ws.looking {
			ws.inotify = nil
		}
		ws.mu.Unlock()
		if len(all) == 0 {
			return
		}
		for r, w := range all {
			if !ws.keep(r, w, inotify) {
				ws.remove(r)
				ws.lost <- r
			}
		}
	}
}

// keep reports whether a run still has its directory at its path, having put it back there if need be.
func (ws *workdirs) keep(r *run, w *workdir, inotify *os.File) bool {
	// An overlay whose lower directory has been deleted lists as empty, with no error. This is asked first, so that
	// work which is stopped for it has its path back to save by.
	sound := !unlinked(w.lower)
	path := w.launch.GetView().GetWorkdir()
	before, now := w.point, openDirectory(path)
	if sameFile(before, now) || !ws.replacePoint(r, now) {
		_ = now.Close() // It was only held.
		return sound
	}
	defer before.Close()
	watchPath(inotify, path)
	// Where there was no directory, the run has made one itself, or has a stand-in that nobody else can change.
	return (before == nil || putBack(w, before) == nil) && sound
}

func unlinked(dir *os.File) bool {
	info, err := dir.Stat()
	return err == nil && info.Sys().(*syscall.Stat_t).Nlink == 0
}

// replacePoint fails once the run has ended, when the id of its first process may be another's.
func (ws *workdirs) replacePoint(r *run, point *os.File) bool {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	w := ws.of[r]
	if w != nil {
		w.point = point
	}
	return w != nil
}

// sameFile is true of two that are both missing.
func sameFile(a, b *os.File) bool {
	infoA, _ := a.Stat() // It is missing.
	infoB, _ := b.Stat() // The same.
	return a == b || os.SameFile(infoA, infoB)
}

func putBack(w *workdir, before *os.File) error {
	renamedTo, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", before.Fd())) // Then the mount is not found there.
	_, err := proc.OnSpareThread(func() (none struct{}, err error) {
		return none, sandbox.PutWorkdirBack(w.launch, w.pid, renamedTo)
	})
	return err
}
