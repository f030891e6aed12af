//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers/lazyfs"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// stages holds the stage of each running guest that has one, by its directory.
type stages struct {
	mu sync.Mutex
	of map[string]*os.File
	// failed keeps the log short.
	failed sync.Once
}

// onOwnThread calls fork on a thread that serves one launch, since a command inherits that thread's cores and mounts.
func (s *supervisor) onOwnThread(l *pb.Launch, fork func() (pid int, err error)) (pid int, err error) {
	forked := make(chan struct{})
	go proc.OnSpareThread(func() (struct{}, error) { //nolint:errcheck // It gives its results before it ends.
		var release func()
		if release, err = s.enterStage(l); err == nil {
			if err = prepareThread(l); err == nil {
				pid, err = fork()
			}
		}
		child := pid
		close(forked)
		// The parent-death signal is sent when this thread ends.
		if child != 0 && (release != nil || l.GetLeaseUntil() != 0) {
			for errors.Is(unix.Waitid(unix.P_PID, child, nil, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
				continue
			}
		}
		if release != nil {
			release()
		}
		return struct{}{}, nil
	})
	<-forked
	return pid, err
}

// tryFuse asks in a mount namespace like a stage's, since a supervisor without root may mount nothing in the machine's.
func tryFuse() error {
	_, err := proc.OnSpareThread(func() (none struct{}, err error) {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return none, fmt.Errorf("making a mount namespace: %w", err)
		}
		return none, lazyfs.Possible()
	})
	return err
}

func prepareThread(l *pb.Launch) error {
	// A supervisor in a user namespace was given its capabilities this way, and must not pass them on.
	return errors.Join(proc.UseCores(l.GetCpus()), unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))
}

// enterStage has the calling thread make a launch's stage, or join its guest's. Only the first returns a release.
func (s *supervisor) enterStage(l *pb.Launch) (release func(), err error) {
	o, dir := &s.stages, l.GetPath()
	o.mu.Lock()
	defer o.mu.Unlock()
	if kind := l.GetKind(); kind == pb.RunKind_RUN_KIND_EXEC || kind == pb.RunKind_RUN_KIND_CHECK {
		if o.of[dir] != nil {
			if err := sandbox.JoinStage(o.of[dir]); err != nil {
				return nil, fmt.Errorf("it could not be given its guest's directory: %w", err)
			}
		} else if len(l.GetView().GetLayers()) > 0 {
			return nil, ErrNoGuest
		}
		return nil, nil
	}
	if delete(o.of, dir); !sandbox.NeedsStage(l) {
		return nil, nil
	}
	namespace, err := sandbox.NewStage(l)
	if err != nil {
		return nil, err
	}
	if l.GetView().GetCoveredFile() != "" {
		if err := sandbox.MountOverlay(l); err != nil {
			// The work can still run as it would on any other machine.
			o.failed.Do(func() {
				s.log.Warn("a guest sees only what was shipped", "directory", l.GetDirectory(), "error", err)
			})
		}
	}
	o.of[dir] = namespace
	return func() {
		o.mu.Lock()
		if o.of[dir] == namespace {
			delete(o.of, dir)
		}
		o.mu.Unlock()
		_ = namespace.Close() // It was only held.
	}, nil
}
