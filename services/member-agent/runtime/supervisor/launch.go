//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// launch starts a command. One that cannot start becomes a run that has ended, with the reason.
func (s *supervisor) launch(l *pb.Launch) (*run, error) {
	if r := s.runs[l.GetKey()]; r != nil {
		return r, nil
	}
	if s.closing {
		return nil, errors.New("the supervisor is shutting down")
	}
	// The command and its environment are needed only now, and are nothing to leave on disk.
	kept := proto.CloneOf(l)
	kept.Command, kept.Env, kept.Masked, kept.Sandbox = nil, nil, nil, nil
	record := &pb.Run{
		Format: recordFormat, Launch: kept, BootId: s.bootID, Tag: uint64(s.unusedTag()),
		StartedAt: int64(proc.Now()), StartedUnix: time.Now().UnixNano(),
	}
	group, err := s.newGroup(record)
	if err != nil {
		return nil, fmt.Errorf("making its cgroup: %w", err)
	}
	// The record comes first, so that no process ever runs which a successor would not know of.
	if err := s.journal.add(record); err != nil {
		proc.Dissolve(string(group))
		return nil, err
	}
	r := s.track(record)
	r.leaseUntil, r.groups.idle = time.Duration(l.GetLeaseUntil()), group
	s.living.Add(1)
	if err := s.fork(r, l); err != nil {
		r.neverStarted(err.Error())
		s.finish(r)
	}
	return r, nil
}

func (s *supervisor) unusedTag() proc.Tag {
	for {
		tag, used := s.tag.NewRun(), false
		for _, r := range s.runs {
			used = used || r.tag() == tag
		}
		if !used {
			return tag
		}
	}
}

func (s *supervisor) fork(r *run, l *pb.Launch) error {
	files, err := s.connect(r, l)
	defer closeAll(files)
	if err == nil {
		err = s.networks.join(r)
	}
	if err != nil {
		return err
	}
	var fds []uintptr
	for _, f := range files {
		fds = append(fds, f.Fd())
	}
	if l.GetAllowance().GetManyFiles() {
		defer proc.AllowMostFiles()()
	}
	r.confined = sandbox.NeedsFirstProcess(l)
	forked := s.workdirs.add(r, l)
	r.pid, err = s.onOwnThread(l, func() (pid int, err error) {
		if r.network != nil {
			if err := r.network.Enter(); err != nil {
				return 0, err
			}
		}
		if err := proc.Wear(r.tag()); err != nil {
			return 0, err
		}
		if r.confined {
			pid, err = s.forkConfined(r, l, fds)
		} else {
			pid, err = forkPlain(l, fds)
		}
		return pid, errors.Join(err, proc.Wear(s.tag))
	})
	if forked(r.pid); r.pid == 0 {
		return err
	}
	if r.first = r.pid; l.GetPortable() != nil {
		r.SandboxPid = int32(r.pid)
	}
	proc.Begin(r.pid)
	s.limit(r)
	// Whatever it forked before that is caught by a second look.
	r.unheld = true
	if r.tripwire != nil {
		arm(files[len(files)-1], r.pid)
	}
	return nil
}

func forkPlain(l *pb.Launch, fds []uintptr) (int, error) {
	if l.GetView() != nil {
		if err := sandbox.EnterOwnersView(l); err != nil {
			return 0, fmt.Errorf("it could not be given its directory at %s: %w", l.GetView().GetWorkdir(), err)
		}
	}
	attr := &syscall.ProcAttr{Dir: l.GetPath(), Env: l.GetEnv(), Files: fds, Sys: &syscall.SysProcAttr{
		Setsid: true, Setctty: l.GetAttachment().GetTerminal() != "",
	}}
	if l.GetLeaseUntil() != 0 {
		attr.Sys.Pdeathsig = syscall.SIGKILL
	}
	if l.GetUid() != 0 {
		attr.Sys.Credential = &syscall.Credential{Uid: l.GetUid(), Gid: l.GetGid(), Groups: l.GetGroups()}
	}
	return proc.Exec(l, func(program string) (int, error) { return syscall.ForkExec(program, l.GetCommand(), attr) })
}

// forkConfined does not wait for the sandbox, which at idle priority may take long to start its command.
func (s *supervisor) forkConfined(r *run, l *pb.Launch, fds []uintptr) (int, error) {
	pid, news, err := sandbox.Start(l, fds)
	if err != nil {
		return 0, fmt.Errorf("its sandbox failed: %w", err)
	}
	go sandbox.Follow(news, func(item *pb.SandboxNews) { s.news <- sandboxNews{r, item} })
	return pid, nil
}

// connect returns the child's descriptors: stdin, stdout, stderr, and for a run with a lease, a tripwire.
func (s *supervisor) connect(r *run, l *pb.Launch) (files []*os.File, err error) {
	if l.GetAttachment() != nil {
		return s.connectToAgent(l)
	}
	if r.GetLaunch().GetLogSubject() != "" {
		r.spool = newSpool(RunDir(s.dir, r.GetLaunch().GetKey()), s.segmentBytes, s.wake.Raise)
		r.spool.patient.Store(l.GetPatient())
	}
	for _, stream := range []pb.LogStream{
		pb.LogStream_LOG_STREAM_UNSPECIFIED, pb.LogStream_LOG_STREAM_STDOUT, pb.LogStream_LOG_STREAM_STDERR,
	} {
		var f *os.File
		switch input := stream == pb.LogStream_LOG_STREAM_UNSPECIFIED; {
		case input && l.GetInput() == pb.Input_INPUT_PIPE:
			f, err = r.openPipe(l)
		case input && l.GetInput() == pb.Input_INPUT_TERMINAL && r.spool != nil:
			f, err = r.openTerminal(l)
		case l.GetAttachment().GetTerminal() != "":
			f = files[0]
		case input || r.spool == nil:
			if f, err = os.OpenFile(os.DevNull, os.O_RDWR, 0); err != nil {
				return files, err
			}
			files = append(files, f)
			continue
		case stream == pb.LogStream_LOG_STREAM_STDOUT && l.GetStdoutFile() != "":
			f, err = os.OpenFile(l.GetStdoutFile(), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
		case l.GetStdoutToStderr():
			f, err = r.spool.pipe(pb.LogStream_LOG_STREAM_STDERR, newMask(withEncodings(l.GetMasked())))
		default:
			f, err = r.spool.pipe(stream, newMask(withEncodings(l.GetMasked())))
		}
		if err != nil {
			return files, err
		}
		// Opening /dev/stdout opens the pipe anew, which only its owner may.
		if l.GetUid() != 0 {
			_ = f.Chown(int(l.GetUid()), int(l.GetGid())) // The guest has the descriptor in any case.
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

// arm has the kernel kill a process group when the supervisor's end of a pipe closes.
// A dead supervisor enforces no lease, and the parent-death signal reaches only its own child.
// It holds while any of the guest keeps the descriptor open.
func arm(watched *os.File, group int) {
	for _, call := range [][2]int{
		{unix.F_SETOWN, -group}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC},
	} {
		if _, err := unix.FcntlInt(watched.Fd(), call[0], call[1]); err != nil {
			return // The guest has already ended.
		}
	}
}
