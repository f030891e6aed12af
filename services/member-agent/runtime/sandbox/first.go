//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Main is a sandbox's first process. It returns once no other is left.
func Main() {
	// The parent-death signal belongs to a thread.
	runtime.LockOSThread()
	syscall.Umask(0o022)
	// The stop signal goes to every process of a run, and this one must stay until the rest have saved.
	signal.Notify(make(chan os.Signal, 1))
	for fd := launchFD; fd <= tripwireFD; fd++ {
		syscall.CloseOnExec(fd)
	}
	news := os.NewFile(newsFD, "news")
	// The supervisor has died, and its successor stops the run.
	tell := func(item *pb.SandboxNews) { _, _ = protodelim.MarshalTo(news, item) }
	guest, err := setUp()
	if err != nil {
		tell(&pb.SandboxNews{News: &pb.SandboxNews_Failure{Failure: strings.ToValidUTF8(err.Error(), "?")}})
		return
	}
	tell(&pb.SandboxNews{News: &pb.SandboxNews_Started{Started: true}, Pid: int32(guest)})
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if errors.Is(err, syscall.ECHILD) {
			return
		}
		if pid == guest {
			tell(&pb.SandboxNews{News: &pb.SandboxNews_Status{Status: uint32(status)}})
		}
	}
}

func setUp() (guest int, err error) {
	l, err := readLaunch()
	if err != nil {
		return 0, err
	}
	proc.DieFirst(os.Getpid())
	c := l.GetSandbox().GetConfinement()
	if c != nil {
		if err := proc.LimitThreads(l.GetAllowance().GetProcesses()); err != nil {
			return 0, fmt.Errorf("its sandbox failed: limiting its processes: %w", err)
		}
		c.Shares = safeShares(c.GetShares())
	}
	if l.GetNetwork().GetTrial() {
		// It goes with this process.
		if _, err := network.Open(l.GetNetwork()); err != nil {
			return 0, err
		}
	}
	if l.GetPortable() != nil {
		return setUpPortable(l)
	}
	if err := cmp.Or(unix.Close(launchFD), enter(l)); err != nil {
		return 0, fmt.Errorf("its sandbox failed: %w", err)
	}
	return startCommand(l, &syscall.ProcAttr{
		Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setpgid: c.GetNamespaces()},
	})
}

// readLaunch leaves its descriptor open.
func readLaunch() (*pb.Launch, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(launchFD, &stat); err != nil {
		return nil, err
	}
	l, data := &pb.Launch{}, make([]byte, stat.Size)
	_, err := unix.Pread(launchFD, data, 0)
	return l, errors.Join(err, proto.Unmarshal(data, l))
}

// Landlock and seccomp bind only the thread that asks, so the guest is forked from one that ends with that.
func startCommand(l *pb.Launch, attr *syscall.ProcAttr) (int, error) {
	return proc.OnSpareThread(func() (int, error) {
		if err := restrictThread(l); err != nil {
			return 0, fmt.Errorf("its sandbox failed: %w", err)
		}
		if l.GetAttachment().GetTerminal() != "" {
			attr.Sys = &syscall.SysProcAttr{Setsid: true, Setctty: true}
		}
		return proc.Exec(l, func(program string) (int, error) {
			attr.Dir, attr.Env = l.GetPath(), l.GetEnv()
			return syscall.ForkExec(program, l.GetCommand(), attr)
		})
	})
}

// enter does what holds for the first process too.
func enter(l *pb.Launch) error {
	c := l.GetSandbox().GetConfinement()
	if c.GetNamespaces() {
		if err := buildView(l); err != nil {
			return err
		}
	} else if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return err
	}
	if l.GetSandbox() == nil {
		if err := buildOwnersView(l); err != nil {
			return err
		}
	}
	if err := enterImage(l); err != nil {
		return err
	}
	return becomeUser(l)
}

func becomeUser(l *pb.Launch) error {
	if l.GetSandbox() == nil {
		if err := becomeOwner(l); err != nil {
			return err
		}
	} else if l.GetSandbox().GetConfinement().GetUids() {
		if l.GetUid() == 0 {
			return errors.New("it was given no uid")
		}
		if err := errors.Join(syscall.Setgroups(groupsOf(l)), syscall.Setgid(int(l.GetGid())),
			syscall.Setuid(int(l.GetUid()))); err != nil {
			return fmt.Errorf("becoming uid %d: %w", l.GetUid(), err)
		}
		// The fork would fail in the same way as for a program that is not executable.
		if err := unix.Access(l.GetPath(), unix.X_OK); err != nil {
			return fmt.Errorf("uid %d cannot enter %s: %w", l.GetUid(), l.GetPath(), err)
		}
	}
	if l.GetLeaseUntil() == 0 {
		return nil
	}
	// A change of uid clears this, so it comes last.
	return unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)
}

func restrictThread(l *pb.Launch) error {
	err := unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)
	if err != nil || l.GetSandbox() == nil {
		return cmp.Or(err, disarmSetuid(l))
	}
	c := l.GetSandbox().GetConfinement()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	if c.GetLandlock() > 0 {
		if err := restrictWithLandlock(l); err != nil {
			return fmt.Errorf("applying Landlock: %w", err)
		}
	}
	if err := installFilter(l.GetPortable() != nil); err != nil {
		return fmt.Errorf("applying seccomp: %w", err)
	}
	return nil
}
