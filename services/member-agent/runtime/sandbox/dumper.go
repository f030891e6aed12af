//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// The first process starts every dump, since CRIU has to run in the guest's namespaces.

// DumpCapabilities are all that a dump has.
// It runs under the guest's uid, since root may read another's limits only with a capability that not every root has.
var DumpCapabilities = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_SYS_PTRACE, unix.CAP_CHECKPOINT_RESTORE}

// Dumped is what a dump writes once it has succeeded. Anything else is why it has not.
const Dumped = "dumped"

// requestFD takes the launch's place. Only who may trace the first process can get at it.
const requestFD = launchFD

// Dump has a sandbox's first process, given by its pidfd, dump one of its children into a directory.
func Dump(first int, pid int32, dir *os.File) error {
	requests, err := unix.PidfdGetfd(first, requestFD, 0)
	if err != nil {
		return fmt.Errorf("its sandbox is out of reach: %w", err)
	}
	defer func() { _ = unix.Close(requests) }()
	said, stdout, err := os.Pipe()
	if err != nil {
		return err
	}
	defer said.Close()
	err = unix.Sendmsg(requests, fmt.Append(nil, pid), unix.UnixRights(int(stdout.Fd()), int(dir.Fd())), nil,
		unix.MSG_NOSIGNAL)
	// It was stopped with the rest.
	if err = errors.Join(err, stdout.Close(), unix.PidfdSendSignal(first, unix.SIGCONT, nil, 0)); err != nil {
		return err
	}
	if text, _ := io.ReadAll(io.LimitReader(said, maxComplaint)); string(text) != Dumped {
		return errors.New(cmp.Or(string(text), "CRIU was cut short"))
	}
	return nil
}

// serveDumps must be called while the process is root.
// One thread keeps its capabilities through the change of uid that follows.
func serveDumps(l *pb.Launch) error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	if err := errors.Join(unix.Dup3(pair[1], requestFD, unix.O_CLOEXEC), unix.Close(pair[1])); err != nil {
		return err
	}
	kept := make(chan error)
	go func() {
		_, _ = proc.OnSpareThread(func() (struct{}, error) {
			// It also keeps the view's root, when the rest of the process enters an image.
			for kept <- errors.Join(unix.Unshare(unix.CLONE_FS), unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0)); ; {
				startDump(l, pair[0])
			}
		})
	}()
	return <-kept
}

// startDump waits for one request. The first process reaps the dump as it does any child.
func startDump(l *pb.Launch, requests int) {
	pid, rights := make([]byte, 16), make([]byte, unix.CmsgSpace(2*4))
	n, rightsBytes, _, _, err := unix.Recvmsg(requests, pid, rights, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return
	}
	var files []*os.File
	messages, _ := unix.ParseSocketControlMessage(rights[:rightsBytes]) // Then there are no files.
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message)
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), strconv.Itoa(fd)))
			defer files[len(files)-1].Close()
		}
	}
	if len(files) != 2 {
		return
	}
	if _, err := callCRIU(l, DumpCapabilities, files[0], []uintptr{files[1].Fd()}, "dump", string(pid[:n])); err != nil {
		_, _ = fmt.Fprint(files[0], "CRIU could not be started beside it: ", err)
	}
}
