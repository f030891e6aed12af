//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// A dump is another machine's word, and CRIU does as it says. So CRIU is run as the guest would be: under its uid,
// in its view, and behind Landlock and the filter, which whatever it makes inherits.
// All that it has besides is the capability to choose process ids, and for a guest with an image the one to enter that.

// CRIUArgument is the first argument with which this program calls on CRIU, and self is how it is found from inside
// a sandbox.
const (
	CRIUArgument = "--as-criu"
	self         = "/proc/self/exe"
)

const (
	restoreWithin = 30 * time.Minute
	maxComplaint  = 4 << 10
)

// callCRIU starts this program with a job for CRIU. It runs as a launch does, with some capabilities.
// What it writes to stdout is why it failed.
func callCRIU(
	l *pb.Launch, capabilities []uintptr, stdout *os.File, files []uintptr, args ...string,
) (pid int, err error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return 0, err
	}
	defer null.Close()
	// The directory of plugins is one that has none: NVIDIA's would make the driver's calls a second time.
	env := []string{"GOMAXPROCS=2", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "CRIU_LIBS_DIR=" + Root}
	child := proc.Child{
		Program: self, Args: append([]string{"sublet", CRIUArgument}, args...), Env: env,
		Files: append([]uintptr{null.Fd(), stdout.Fd(), null.Fd()}, files...),
	}
	if l.GetUid() != 0 {
		child.Capabilities = capabilities
	}
	if int(l.GetUid()) != os.Geteuid() {
		child.As = &syscall.Credential{Uid: l.GetUid(), Gid: l.GetGid(), Groups: l.GetGroups()}
	}
	return child.Fork()
}

// awaitCRIU reaps what callCRIU has started.
func awaitCRIU(pid int, stdout *os.File) error {
	var status syscall.WaitStatus
	err := error(syscall.EINTR)
	for errors.Is(err, syscall.EINTR) {
		_, err = syscall.Wait4(pid, &status, 0, nil)
	}
	if err != nil || status == 0 {
		return err
	}
	_ = stdout.SetReadDeadline(time.Now().Add(time.Second)) // Every pipe takes deadlines.
	complaint := make([]byte, maxComplaint)
	n, _ := io.ReadAtLeast(stdout, complaint, 1) // It may have been killed.
	return errors.New(cmp.Or(string(complaint[:n]), "CRIU was cut short"))
}

// restore leaves the processes stopped.
func restore(l *pb.Launch) (guest int, err error) {
	dump := l.GetPortable().GetImage()
	complaints, stdout, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	defer complaints.Close()
	pid, err := proc.OnSpareThread(func() (int, error) {
		defer stdout.Close()
		if err := cmp.Or(continueClocks(dump), restrictThread(l)); err != nil {
			return 0, err
		}
		capabilities := []uintptr{unix.CAP_CHECKPOINT_RESTORE}
		if hasImage(l) {
			capabilities = append(capabilities, unix.CAP_SYS_CHROOT)
		}
		pipes := []uintptr{1, 2}
		if dump.GetInput() != nil {
			pipes = append(pipes, 0)
		}
		return callCRIU(l, capabilities, stdout, pipes, append([]string{"restore"}, dump.GetPipes()...)...)
	})
	if err = errors.Join(err, becomeUser(l)); err != nil {
		return 0, fmt.Errorf("its sandbox failed: %w", err)
	}
	// This process takes all the others with it.
	defer time.AfterFunc(restoreWithin, func() { os.Exit(1) }).Stop()
	if err = awaitCRIU(pid, complaints); err == nil {
		err = inspectRestored(l)
	}
	if err != nil {
		return 0, fmt.Errorf("its process could not be restored: %w", err)
	}
	return int(dump.GetPid()), nil
}

// continueClocks has the calling thread's children find the clocks where the dump left them.
// Each machine counts from its own boot, and a sleep that was to end at some reading would otherwise last for days.
func continueClocks(dump *pb.Image) error {
	if err := unix.Unshare(unix.CLONE_NEWTIME); err != nil {
		return fmt.Errorf("making a time namespace: %w", err)
	}
	var offsets []byte
	for clock, then := range map[int32]int64{
		unix.CLOCK_MONOTONIC: dump.GetMonotonic(), unix.CLOCK_BOOTTIME: dump.GetBoottime(),
	} {
		offset := unix.NsecToTimespec(then - proc.Clock(0, clock))
		offsets = fmt.Appendln(offsets, clock, offset.Sec, offset.Nsec)
	}
	return os.WriteFile(fmt.Sprintf("/proc/%d/timens_offsets", unix.Gettid()), offsets, 0)
}

// inspectRestored makes sure that CRIU's capability has gone with it.
func inspectRestored(l *pb.Launch) error {
	if err := errors.Join(unix.Kill(-1, unix.SIGSTOP), unix.Kill(int(l.GetPortable().GetImage().GetPid()),
		0)); err != nil || l.GetPortable().GetImage().GetPid() <= reservedPIDs {
		return errors.New("the dump does not hold its first process")
	}
	threads, err := filepath.Glob("/proc/[0-9]*/task/*")
	for _, thread := range threads {
		id, _ := strconv.Atoi(filepath.Base(thread)) // The kernel named it.
		status := proc.Status(id)
		// CRIU makes a child that had exited unreaped without giving it its credentials, and a zombie can use none.
		if l.GetUid() != 0 && !strings.HasPrefix(thread, "/proc/1/") && !slices.Contains(status["State"], "Z") &&
			slices.ContainsFunc(status["CapPrm"], func(set string) bool { return strings.Trim(set, "0") != "" }) {
			return errors.New("the dump has kept a privilege")
		}
	}
	return err
}
