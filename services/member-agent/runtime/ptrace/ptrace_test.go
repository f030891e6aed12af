//go:build linux

package ptrace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// TestMain lets this binary be a tracer, an agent that holds a process, and a process with several threads.
func TestMain(m *testing.M) {
	switch os.Args[min(1, len(os.Args)-1)] {
	case Argument:
		if err := Main(os.Args[2:]); err != nil {
			fmt.Print(err)
			os.Exit(1)
		}
	case "agent":
		pid, _ := strconv.Atoi(os.Args[2])
		fmt.Println(Hold(context.Background(), pid, proc.Birth(pid), time.Hour))
	case "owner":
		_, _ = io.Copy(os.Stdout, os.Stdin)
	default:
		os.Exit(m.Run())
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// owner is a process that echoes what it is sent.
type owner struct {
	*exec.Cmd
	t   *testing.T
	in  io.Writer
	out io.Reader
}

func newOwner(t *testing.T) *owner {
	t.Parallel()
	cmd := exec.CommandContext(t.Context(), os.Args[0], "owner")
	in, errIn := cmd.StdinPipe()
	out, errOut := cmd.StdoutPipe()
	check(t, errors.Join(errIn, errOut, cmd.Start()))
	t.Cleanup(func() { _ = cmd.Wait() })
	o := &owner{cmd, t, in, out}
	o.answers()
	return o
}

func (o *owner) answers() {
	o.t.Helper()
	_, err := o.in.Write([]byte{1})
	check(o.t, err)
	_, err = o.out.Read(make([]byte, 1))
	check(o.t, err)
}

// awaitHeld returns the id of the tracer.
func (o *owner) awaitHeld() int {
	o.t.Helper()
	await(o.t, "every thread to stop", func() bool { return proc.Frozen(o.Process.Pid) })
	if threads, _ := procfs.AllThreads(o.Process.Pid); len(threads) < 2 {
		o.t.Fatalf("it has %d threads", len(threads))
	}
	thread, err := strconv.Atoi(proc.Status(o.Process.Pid)["TracerPid"][0])
	check(o.t, err)
	tracer, err := strconv.Atoi(proc.Status(thread)["Tgid"][0])
	check(o.t, err)
	return tracer
}

func (o *owner) hold(ctx context.Context, most time.Duration) <-chan error {
	ended := make(chan error, 1)
	go func() {
		_, err := Hold(ctx, o.Process.Pid, proc.Birth(o.Process.Pid), most)
		ended <- err
	}()
	return ended
}

func TestAProcessGoesOnWhenItIsLetGo(t *testing.T) {
	o := newOwner(t)
	ctx, letGo := context.WithCancel(t.Context())
	ended := o.hold(ctx, time.Hour)
	o.awaitHeld()
	letGo()
	check(t, <-ended)
	o.answers()
}

func TestAProcessGoesOnWhenItsAgentDies(t *testing.T) {
	o := newOwner(t)
	agent := exec.CommandContext(t.Context(), os.Args[0], "agent", strconv.Itoa(o.Process.Pid))
	check(t, agent.Start())
	o.awaitHeld()
	check(t, agent.Process.Kill())
	_ = agent.Wait()
	o.answers()
}

func TestAProcessGoesOnInTimeThoughItsTracerIsStopped(t *testing.T) {
	o := newOwner(t)
	// On a busy machine a short hold can be over before it is seen.
	for most := 200 * time.Millisecond; most < time.Minute; most *= 2 {
		ended, stopped := o.hold(t.Context(), most), false
		await(t, "the hold to end", func() bool {
			if tracer, _ := strconv.Atoi(proc.Status(o.Process.Pid)["TracerPid"][0]); tracer != 0 && !stopped {
				stopped = proc.Frozen(o.Process.Pid) && syscall.Kill(tracer, syscall.SIGSTOP) == nil
			}
			return len(ended) > 0
		})
		if err := <-ended; !errors.Is(err, ErrTooLong) {
			t.Fatal(err)
		}
		if o.answers(); stopped {
			return
		}
	}
	t.Fatal("it was never held")
}

func TestItsOwnerCanStillEndAProcess(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			o := newOwner(t)
			ended := o.hold(t.Context(), time.Hour)
			o.awaitHeld()
			check(t, o.Process.Signal(signal))
			if err := <-ended; !errors.Is(err, ErrSignalled) {
				t.Fatal(err)
			}
			if _ = o.Wait(); o.ProcessState.Sys().(syscall.WaitStatus).Signal() != signal {
				t.Fatal(o.ProcessState)
			}
		})
	}
}

func TestASecondHoldTakesOverFromTheFirst(t *testing.T) {
	o := newOwner(t)
	ctx, letGo := context.WithCancel(t.Context())
	first := o.hold(ctx, time.Hour)
	before := o.awaitHeld()
	o.hold(t.Context(), time.Hour)
	letGo()
	check(t, <-first)
	await(t, "another tracer", func() bool { return proc.Status(o.Process.Pid)["TracerPid"][0] != "0" })
	if o.awaitHeld() == before {
		t.Fatal("the first tracer is still there")
	}
}

func TestAnotherProcessWithTheSameIDIsLeftAlone(t *testing.T) {
	o := newOwner(t)
	if held, err := Hold(t.Context(), o.Process.Pid, "earlier", time.Hour); held || !errors.Is(err, ErrSignalled) {
		t.Fatal(held, err)
	}
}
