//go:build linux

package criu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

const (
	trialWithin = 5 * time.Minute
	trialMemory = 16 << 20
	// trialScript ends with trialStatus only if it is continued with its memory.
	trialScript, trialStatus = `: >criu-trial; status=42; kill -STOP $$; exit $status`, 42
)

// trial moves a shell from one sandbox to another, by the steps of a real move. With listens, it holds a TCP socket.
func trial(ctx context.Context, l *pb.Launch, listens bool) error {
	ctx, cancel := context.WithTimeout(ctx, trialWithin)
	defer cancel()
	proc.KeepDescriptors()
	_, err := proc.OnSpareThread(func() (none struct{}, err error) {
		if l.GetSandbox().GetConfinement().GetNetwork() {
			l.Network = &pb.Network{Name: "trial"}
			own, err := network.Open(l.GetNetwork())
			if err != nil {
				return none, err
			}
			defer own.Close()
			if err := own.Enter(); err != nil {
				return none, err
			}
		}
		d := At(filepath.Join(filepath.Dir(l.GetPath()), "dump"))
		l.Command = []string{"/bin/sh", "-c", trialScript}
		if err := trialDump(ctx, d, l, listens); err != nil {
			return none, fmt.Errorf("a trial dump failed: %w", err)
		}
		if err := trialRestore(ctx, d, l); err != nil {
			return none, fmt.Errorf("a trial restore failed: %w", err)
		}
		return none, nil
	})
	return err
}

func trialDump(ctx context.Context, d *Dir, l *pb.Launch, listens bool) error {
	s, err := startTrial(ctx, l, listens)
	if err != nil {
		return err
	}
	defer s.end()
	var guest int
	for guest == 0 || !proc.Frozen(guest) {
		if !bus.Pause(ctx, 5*time.Millisecond) || !proc.Living(s.pid) {
			return errors.New("its shell did not stand still")
		}
		guest = s.child()
	}
	run := &pb.Run{Launch: l, SandboxPid: int32(s.pid), InnerPid: proc.InnerID(guest), Tag: uint64(proc.TagOf(s.pid))}
	if err := d.PreDump(ctx, run, []int{guest}, trialMemory); err != nil {
		return err
	}
	return d.Dump(run, []int{guest}, func(<-chan struct{}) {})
}

func trialRestore(ctx context.Context, d *Dir, l *pb.Launch) (err error) {
	var errDescribe error
	l.Portable.Image, errDescribe = d.Describe()
	if l.Portable.ImageDir, err = d.Adapt(l); cmp.Or(errDescribe, err) != nil {
		return cmp.Or(errDescribe, err)
	}
	s, err := startTrial(ctx, l, false)
	if err != nil {
		return err
	}
	defer s.end()
	if guest := s.child(); guest == 0 || syscall.Kill(guest, syscall.SIGCONT) != nil {
		return errors.New("its shell has gone")
	}
	if status := syscall.WaitStatus((<-s.news).GetStatus()); status.ExitStatus() != trialStatus {
		return errors.New("its shell did not carry on")
	}
	return nil
}

// trialSandbox is one whose command has been started or restored.
type trialSandbox struct {
	pid  int
	news chan *pb.SandboxNews
	end  func()
}

// child returns the machine's id for the command's process, or 0.
func (s *trialSandbox) child() (pid int) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", s.pid)) // The pattern is sound.
	for _, list := range lists {
		children, _ := os.ReadFile(list) // That thread has ended, and another has its children.
		_, _ = fmt.Sscan(string(children), &pid)
	}
	return pid
}

func startTrial(ctx context.Context, l *pb.Launch, listens bool) (*trialSandbox, error) {
	stdin, err := trialInput(ctx, listens)
	if err != nil {
		return nil, err
	}
	defer stdin.Close()
	if l.Attachment = nil; listens {
		l.Attachment = &pb.Attachment{}
	}
	// Nothing is written to them, so nothing need read them.
	files := []uintptr{stdin.Fd()}
	for range 2 {
		var pipe [2]int
		if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
			return nil, err
		}
		defer func() { _, _ = unix.Close(pipe[0]), unix.Close(pipe[1]) }()
		// A restore opens them again, under the guest's uid.
		if err := unix.Fchown(pipe[1], int(l.GetUid()), int(l.GetGid())); err != nil {
			return nil, err
		}
		files = append(files, uintptr(pipe[1]))
	}
	pid, news, err := sandbox.Start(l, files)
	if err != nil {
		return nil, err
	}
	first, _ := os.FindProcess(pid)     // It cannot fail on Linux.
	kill := func() { _ = first.Kill() } // It has ended by itself.
	release := context.AfterFunc(ctx, kill)
	s := &trialSandbox{pid, make(chan *pb.SandboxNews, 2), func() {
		release()
		kill()
		_, _ = first.Wait() // Its status has come as news.
	}}
	go sandbox.Follow(news, func(item *pb.SandboxNews) { s.news <- item })
	if item := <-s.news; !item.GetStarted() {
		s.end()
		return nil, errors.New(cmp.Or(item.GetFailure(), "its sandbox was killed"))
	}
	return s, nil
}

func trialInput(ctx context.Context, listens bool) (*os.File, error) {
	if !listens {
		return os.Open(os.DevNull)
	}
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	listener, err := config.Listen(ctx, "tcp4", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	tcp, _ := listener.(*net.TCPListener)
	return tcp.File()
}
