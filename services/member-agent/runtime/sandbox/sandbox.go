//go:build linux

// Package sandbox gives guests the same paths on every member, and confines the work of users other than its owner.
//
// A confined command is started by a small first process, this same program run with Argument. That process sets up
// whichever layers the member has, starts the command, reaps what it leaves, and tells the supervisor how it ended.
//
//   - A uid for each user, where the agent is root.
//   - Mount, PID and IPC namespaces, in which nothing exists but what the guest may reach. Without root they lie in
//     a user namespace.
//   - Landlock, which holds the same line without namespaces, from version 6 for signals and abstract sockets too,
//     and from 9 for all sockets.
//   - A seccomp filter, which keeps the guest's tag on it and the kernel's keyrings from it.
//   - A network of its own, which the supervisor has put it in. That makes abstract sockets private too.
//
// Work that moves as a process or has layers is started in the same way even if it is the owner's.
// The rest of the owner's work has only a mount namespace, which the supervisor builds with EnterOwnersView.
package sandbox

import (
	"bufio"
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
)

// Argument is the one argument with which the program must call Main before it does anything else.
const Argument = "--as-sandbox"

// Namespaces are those that a sandbox has of its own.
const Namespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWIPC

// The first process's descriptors, after the standard three.
const (
	launchFD = 3 + iota
	newsFD
	tripwireFD
)

// NeedsFirstProcess is false for a launch that the supervisor can fork itself. It must not fork from a layer, where
// loading the program may wait for the network.
func NeedsFirstProcess(l *pb.Launch) bool {
	return l.GetSandbox() != nil || l.GetPortable() != nil || len(l.GetView().GetLayers()) > 0
}

// Start forks a sandbox from the calling thread. files are stdin, stdout, stderr and perhaps a tripwire.
// The caller must reap the process, and read its news to their end.
func Start(l *pb.Launch, files []uintptr) (pid int, news *os.File, err error) {
	launch, err := inMemory(l)
	if err != nil {
		return 0, nil, err
	}
	defer launch.Close()
	news, telling, err := os.Pipe()
	if err != nil {
		return 0, nil, err
	}
	defer telling.Close()
	sys := &syscall.SysProcAttr{Setsid: true}
	if c := l.GetSandbox().GetConfinement(); l.GetPortable() != nil {
		sys.Cloneflags = Namespaces
	} else if c == nil {
		if sys.Cloneflags = unix.CLONE_NEWNS; os.Geteuid() != 0 {
			sys.AmbientCaps = MountCapabilities
		}
	} else if c.GetNamespaces() {
		if sys.Cloneflags = Namespaces; !c.GetUids() {
			// Having capabilities that the guest lacks is also what keeps the guest from tracing it.
			InUserNamespace(sys, unix.CAP_SYS_ADMIN, unix.CAP_SYS_CHROOT)
			if l.GetNetwork().GetTrial() {
				sys.AmbientCaps = append(sys.AmbientCaps, network.Capabilities...)
			}
		}
	}
	// The guest's environment travels in the launch, since it must have no say in a process that is still privileged.
	pid, err = syscall.ForkExec("/proc/self/exe", []string{"sublet", Argument}, &syscall.ProcAttr{
		Env: []string{"GOMAXPROCS=1"}, Sys: sys, Files: append(append(files[:3:3], launch.Fd(), telling.Fd()), files[3:]...),
	})
	if err != nil {
		return 0, nil, errors.Join(err, news.Close())
	}
	return pid, news, nil
}

// InUserNamespace has a process start in a user namespace of its own, with our ids and some capabilities.
func InUserNamespace(sys *syscall.SysProcAttr, capabilities ...uintptr) {
	sys.Cloneflags, sys.AmbientCaps = sys.Cloneflags|unix.CLONE_NEWUSER, capabilities
	sys.UidMappings = []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}}
	sys.GidMappings = []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}}
}

func inMemory(l *pb.Launch) (*os.File, error) {
	data, err := proto.Marshal(l)
	if err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate("launch", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), "launch")
	if _, err := f.WriteAt(data, 0); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// Follow passes on a sandbox's news. The last is always a failure or a status.
func Follow(news *os.File, each func(*pb.SandboxNews)) {
	defer news.Close()
	for r := bufio.NewReaderSize(news, 256); ; {
		item := &pb.SandboxNews{}
		if protodelim.UnmarshalFrom(r, item) != nil {
			// Its first process was killed, and in a PID namespace all the others with it.
			item.News = &pb.SandboxNews_Status{Status: uint32(syscall.SIGKILL)}
		}
		if each(item); !item.GetStarted() {
			return
		}
	}
}

// OwnCommand is the command that runs this program with some arguments, wherever a launch is confined.
func OwnCommand(args ...string) []string { return append([]string{self}, args...) }
