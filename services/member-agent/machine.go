//go:build linux

package agent

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"runtime"
	"slices"

	"github.com/sublet/sublet/services/member-agent/runtime/ptrace"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/services/member-agent/layers/lazyfs"
	"github.com/sublet/sublet/services/member-agent/runtime/cgroup"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/sample"
	"github.com/sublet/sublet/services/member-agent/sshd"
)

// ThisMachine returns the cores that this process may use, and the machine's memory.
func ThisMachine() (Machine, error) {
	sampler, err := sample.New(procfs.DefaultMountPoint, nil)
	if err != nil {
		return Machine{}, err
	}
	return Machine{proc.Affinity(0), sampler.MemoryBytes()}, nil
}

// Supervise is the main function of a supervisor's process.
func Supervise(dir string, log *slog.Logger) error { return supervisor.Run(dir, log) }

// RunAsSandbox takes over a process that was started as a tracer or a sandbox, or in one to call CRIU, show a layer or
// serve SSH. It returns in any other.
func RunAsSandbox() {
	if len(os.Args) == 2 && os.Args[1] == sandbox.Argument {
		sandbox.Main()
		os.Exit(0)
	}
	mains := map[string]func([]string) error{sandbox.CRIUArgument: criu.Main, lazyfs.Argument: lazyfs.Main}
	mains[sshd.Argument], mains[ptrace.Argument] = sshd.Main, ptrace.Main
	if len(os.Args) > 2 && mains[os.Args[1]] != nil {
		if err := mains[os.Args[1]](os.Args[2:]); err != nil {
			_, _ = os.Stdout.WriteString(err.Error())
			os.Exit(1)
		}
		os.Exit(0)
	}
}

// TagAsOwn marks this process as one of sublet's services, so that no member takes its load for an owner's.
func TagAsOwn() error { return proc.Wear(proc.Own) }

// ActAsOwner makes this process count as the owner's although sublet started it, and keeps the calling goroutine on
// one core.
func ActAsOwner(cpu int) error {
	runtime.LockOSThread()
	var set unix.CPUSet
	set.Set(cpu)
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return err
	}
	return proc.Wear(0)
}

// GuestsShare measures how much of a core a guest takes from a busy process of the caller's session, by weights alone.
func GuestsShare(ctx context.Context) (float64, error) {
	if err := cgroup.Possible(); err != nil {
		return 0, errors.ErrUnsupported
	}
	return cgroup.GuestsShare(ctx)
}

// RemoveMountPoint removes the directory on which root's guests get their own paths, if nothing else of sublet's runs.
// Removing it would take those paths from any guest that is left.
func RemoveMountPoint() error {
	found, err := new(proc.Finder).Find()
	if err != nil {
		return err
	}
	// A supervisor with neither an agent nor a guest is on its way out.
	for tag, pids := range found {
		if tag.Guest() || tag == proc.Own && !slices.Equal(pids, []int{os.Getpid()}) {
			return nil
		}
	}
	return os.RemoveAll(sandbox.Root)
}
