//go:build linux

package keeper

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/proc"
)

// launch starts a command. One that cannot start becomes a run that has ended, with the reason.
func (k *keeper) launch(l *pb.Launch) (*run, error) {
	if r := k.runs[l.GetKey()]; r != nil {
		return r, nil
	}
	if k.closing {
		return nil, errors.New("the keeper is shutting down")
	}
	// The command and its environment are needed only now, and are nothing to leave on disk.
	kept := proto.CloneOf(l)
	kept.Command, kept.Env = nil, nil
	r := &run{
		Run:        &pb.Run{Format: recordFormat, Launch: kept, BootId: k.bootID, Tag: uint64(k.unusedTag()), StartedAt: int64(proc.Now())},
		leaseUntil: time.Duration(l.GetLeaseUntil()),
	}
	// The record comes first, so that no process ever runs which a successor would not know of.
	if err := k.save(r); err != nil {
		return nil, err
	}
	k.runs[l.GetKey()] = r
	k.living.Add(1)
	if err := k.fork(r, l); err != nil {
		r.Detail = "could not start: " + err.Error()
		k.finish(r)
	}
	return r, nil
}

func (k *keeper) unusedTag() proc.Tag {
	for {
		tag, used := k.tag.NewRun(), false
		for _, r := range k.runs {
			used = used || r.tag() == tag
		}
		if !used {
			return tag
		}
	}
}

func (k *keeper) fork(r *run, l *pb.Launch) error {
	program, err := lookUp(l)
	if err != nil {
		return err
	}
	files, err := k.connect(r)
	defer func() {
		for _, f := range files {
			_ = f.Close() // These are the child's ends.
		}
	}()
	if err != nil {
		return err
	}
	attr := &syscall.ProcAttr{Dir: l.GetPath(), Env: l.GetEnv(), Sys: &syscall.SysProcAttr{Setsid: true}}
	for _, f := range files {
		attr.Files = append(attr.Files, f.Fd())
	}
	if r.leaseUntil != 0 {
		attr.Sys.Pdeathsig = syscall.SIGKILL
	}
	err = proc.OnCores(l.GetCpus(), func() (err error) {
		if err := proc.Wear(r.tag()); err != nil {
			return err
		}
		r.pid, err = syscall.ForkExec(program, l.GetCommand(), attr)
		return errors.Join(err, proc.Wear(k.tag))
	})
	if r.pid == 0 {
		return explainExec(l.GetCommand()[0], err)
	}
	proc.DieFirst(r.pid)
	proc.Idle.Set([]int{r.pid}, l.GetCpus())
	// Whatever it forked before that is caught by a second look.
	r.unheld = true
	if r.tripwire != nil {
		arm(files[len(files)-1], r.pid)
	}
	return nil
}

// connect returns the child's descriptors: stdin, stdout, stderr, and for a run with a lease, a tripwire.
func (k *keeper) connect(r *run) (files []*os.File, err error) {
	if r.GetLaunch().GetLogSubject() != "" {
		r.spool = newSpool(RunDir(k.dir, r.GetLaunch().GetKey()), k.segmentBytes, k.wake.Raise)
	}
	for _, stream := range []pb.LogStream{pb.LogStream_LOG_STREAM_UNSPECIFIED, pb.LogStream_LOG_STREAM_STDOUT, pb.LogStream_LOG_STREAM_STDERR} {
		var f *os.File
		if stream == pb.LogStream_LOG_STREAM_UNSPECIFIED || r.spool == nil {
			f, err = os.OpenFile(os.DevNull, os.O_RDWR, 0)
		} else {
			f, err = r.spool.pipe(stream)
		}
		if err != nil {
			return files, err
		}
		files = append(files, f)
	}
	if r.leaseUntil != 0 {
		var watched *os.File
		if watched, r.tripwire, err = os.Pipe(); err == nil {
			files = append(files, watched)
		}
	}
	return files, err
}

// arm has the kernel kill a process group when the keeper's end of a pipe closes. A dead keeper enforces no lease,
// and the parent-death signal reaches only its own child. It holds while any of the guest keeps the descriptor open.
func arm(watched *os.File, group int) {
	for _, call := range [][2]int{{unix.F_SETOWN, -group}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC}} {
		if _, err := unix.FcntlInt(watched.Fd(), call[0], call[1]); err != nil {
			return // The guest has already ended.
		}
	}
}

// lookUp finds the program as a shell in the working directory would, by the guest's PATH and not ours.
func lookUp(l *pb.Launch) (string, error) {
	name := l.GetCommand()[0]
	inside := func(path string) string {
		if filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(l.GetPath(), path)
	}
	runnable := func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && info.Mode().IsRegular() && unix.Access(path, unix.X_OK) == nil
	}
	if strings.Contains(name, "/") {
		if _, err := os.Stat(inside(name)); errors.Is(err, fs.ErrNotExist) {
			return "", fmt.Errorf("there is no %s on this member; to send it along, use ship", name)
		}
		return inside(name), nil
	}
	var search string
	if i := slices.IndexFunc(l.GetEnv(), func(pair string) bool { return strings.HasPrefix(pair, "PATH=") }); i >= 0 {
		search = l.GetEnv()[i][len("PATH="):]
	}
	for _, dir := range filepath.SplitList(search) {
		if path := inside(filepath.Join(dir, name)); runnable(path) {
			return path, nil
		}
	}
	if runnable(inside(name)) {
		return "", fmt.Errorf("%q is not on the PATH; for the shipped file, write ./%s", name, name)
	}
	return "", fmt.Errorf("%q is not on this member's PATH; install it there, or give its full path", name)
}

func explainExec(name string, err error) error {
	switch {
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("%s is not executable; run chmod +x on it and apply again", name)
	case errors.Is(err, syscall.ENOEXEC):
		return fmt.Errorf("%s is no program for this machine; a script needs a #! line", name)
	case errors.Is(err, syscall.ENOENT):
		return fmt.Errorf("the interpreter or loader that %s names is not on this member; check its #! line, and for Windows line ends", name)
	}
	return fmt.Errorf("%s: %w", name, err)
}
