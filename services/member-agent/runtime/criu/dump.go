//go:build linux

package criu

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/held"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// Memory matches the files that hold nearly all of a dump. They only ever grow at their ends.
const Memory = "pages-*.img"

// Dump replaces the dump with one of a portable run whose processes, which are these, stand still.
// It leaves them so. Its errors read after "as". follow, if given, runs beside it from when the last dump is gone,
// and must return soon after written is closed. Only such a dump builds on a pre-dump.
func (d *Dir) Dump(run *pb.Run, pids []int, follow func(written <-chan struct{})) error {
	pids = guestsOf(run, pids)
	if err := Obstacle(run, pids); err != nil {
		return err
	}
	if err := d.Make(); err != nil {
		return err
	}
	dir, err := d.lock()
	if err != nil {
		return err
	}
	defer dir.Close()
	l := run.GetLaunch()
	if d.preDumped.Swap(false) && follow != nil {
		err = os.Remove(filepath.Join(d.Files(), descriptionFile))
	} else {
		err = d.clear()
	}
	if err := cmp.Or(err, dir.Chown(int(l.GetUid()), int(l.GetGid()))); err != nil {
		return err
	}
	written := make(chan struct{})
	var following sync.WaitGroup
	if follow != nil {
		following.Go(func() { follow(written) })
	}
	dump, err := describe(run, pids)
	if err == nil {
		err = dumpInto(dir, run)
	}
	if err == nil {
		err = d.finish(dump)
	}
	close(written)
	following.Wait()
	if err = errors.Join(err, dir.Chown(0, 0)); err != nil {
		return errors.Join(err, d.clear())
	}
	return nil
}

// guestsOf leaves out the sandbox's own process, and those that have ended.
func guestsOf(run *pb.Run, pids []int) []int {
	return slices.DeleteFunc(slices.Clone(pids), func(pid int) bool {
		return pid == int(run.GetSandboxPid()) || !proc.Living(pid)
	})
}

func dumpInto(dir *os.File, run *pb.Run) error {
	first, err := unix.PidfdOpen(int(run.GetSandboxPid()), 0)
	if err != nil {
		return errEnded
	}
	defer func() { _ = unix.Close(first) }()
	if proc.TagOf(int(run.GetSandboxPid())) != proc.Tag(run.GetTag()) {
		return errEnded
	}
	return sandbox.Dump(first, run.GetInnerPid(), dir)
}

func describe(run *pb.Run, pids []int) (*pb.Image, error) {
	l, parking := run.GetLaunch(), run.GetParking()
	dump := &pb.Image{
		Format: format, Work: l.GetPortable().GetDigest(), Platform: l.GetPortable().GetPlatform(), Pid: run.GetInnerPid(),
		Ports:     l.GetPorts(),
		Monotonic: proc.Clock(pids[0], unix.CLOCK_MONOTONIC), Boottime: proc.Clock(pids[0], unix.CLOCK_BOOTTIME),
		Age: int64(reconcile.Age(run, proc.Now())), FirstAttempt: reconcile.FirstAttempt(run),
		Mapped: mappedFiles(pids, l.GetView()), GpuBytes: map[string]uint64{},
	}
	for _, fd := range []int{unix.Stdout, unix.Stderr} {
		pipe, err := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", run.GetSandboxPid(), fd))
		if err != nil {
			return nil, errEnded
		}
		dump.Pipes = append(dump.Pipes, pipe)
	}
	if err := describeInput(run, dump); err != nil {
		return nil, err
	}
	for _, card := range l.GetAllowance().GetGpus() {
		// It may not have been put back on a card since its last restore.
		known := cmp.Or(parking.GetGpusBefore()[card], card)
		dump.Gpus, dump.GpuBytes[known] = append(dump.Gpus, known), parking.GetGpuBytes()[card]
	}
	for _, card := range l.GetPortable().GetOtherGpus() {
		if known, swapped := parking.GetGpusBefore()[card]; swapped || len(parking.GetGpusBefore()) == 0 {
			dump.OtherGpus = append(dump.OtherGpus, cmp.Or(known, card))
		}
	}
	for _, pid := range parking.GetGpuProcesses() {
		dump.GpuProcesses = append(dump.GpuProcesses, proc.InnerID(int(pid)))
	}
	var err error
	if dump.Connections, err = held.Connections(pids); err == nil {
		dump.Databases, err = held.Databases(pids)
	}
	return dump, err
}

// finish takes the files from the guest's uid, and adds the description, without which they are no dump.
func (d *Dir) finish(dump *pb.Image) error {
	entries, err := os.ReadDir(d.Files())
	for _, entry := range entries {
		if !entry.Type().IsRegular() {
			return fmt.Errorf("CRIU has left %s, which is no plain file", entry.Name())
		}
		// A pre-dump's files are root's already, and would be read again if their stamps changed.
		if name := filepath.Join(d.Files(), entry.Name()); !strings.HasPrefix(entry.Name(), parentPrefix) {
			err = errors.Join(err, os.Lchown(name, 0, 0), os.Chmod(name, 0o644))
		}
	}
	if err != nil {
		return err
	}
	return d.describeAs(dump)
}

func (d *Dir) describeAs(dump *pb.Image) error {
	data, err := proto.Marshal(dump)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(d.Files(), descriptionFile), data, 0o644)
}

// describeInput records how much of its piped input a guest has read. What is still in the pipe is sent again.
func describeInput(run *pb.Run, dump *pb.Image) error {
	if run.GetLaunch().GetInput() != pb.Input_INPUT_PIPE {
		return nil
	}
	// The supervisor gives nothing to a guest that is parked, so only then is its count sure to be the latest.
	if run.GetParking() == nil {
		return errors.New("its input was not held still")
	}
	link := fmt.Sprintf("/proc/%d/fd/%d", run.GetSandboxPid(), unix.Stdin)
	name, errName := os.Readlink(link)
	pipe, errOpen := unix.Open(link, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	unread, err := unix.IoctlGetInt(pipe, unix.TIOCINQ)
	if errors.Join(errName, errOpen, err, unix.Close(pipe)) != nil {
		return errEnded
	}
	read := run.GetInput().GetGiven() - min(uint64(unread), run.GetInput().GetGiven())
	dump.Pipes = append(dump.Pipes, name)
	dump.Input = &pb.InputState{Given: read, Read: read, Source: run.GetInput().GetSource()}
	dump.Input.Ended = run.GetInput().GetEnded() && unread == 0
	return nil
}
