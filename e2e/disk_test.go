//go:build linux

package e2e

import (
	"os"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// smallDisk puts a directory on a disk of its own, and returns what fills that to the last byte and what empties
// it again.
func smallDisk(t *testing.T, f *harness.Fleet, dir string) (fill, empty func()) {
	if os.Geteuid() != 0 {
		t.Skip("mounting a small disk needs root")
	}
	f.Must(os.MkdirAll(dir, 0o700))
	f.Must(syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=256m,mode=700"))
	t.Cleanup(func() { f.Must(syscall.Unmount(dir, syscall.MNT_DETACH)) })
	resize := func(size string) func() {
		return func() { f.Must(syscall.Mount("", dir, "", syscall.MS_REMOUNT, size)) }
	}
	return func() {
		resize("size=64m")()
		ballast, err := os.Create(dir + "/ballast")
		for f.Must(err); err == nil; {
			_, err = ballast.Write(make([]byte, 64<<10))
		}
		f.Must(ballast.Close())
	}, resize("size=256m")
}

func TestTheBusOutlivesAFullDisk(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	fill, empty := smallDisk(t, f, f.Home+"/store")
	up := f.Up(1, harness.Calm...)
	f.Apply("{kind: program, name: counter, command: [$GUEST]}")
	guest := f.AwaitSighting("started", 1)
	fill()
	up.AwaitOutput("starts again once their disk has room")
	empty()
	up.AwaitOutput("the bus has started again")
	f.AwaitOutput("written", "run", "--no-ship", "--", "echo", "written")
	if f.AwaitRunning("counter", "m1"); !harness.Alive(guest.PID) {
		t.Error("the guest was disturbed")
	}
}

func TestATaskOutwaitsAFullDisk(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	fill, empty := smallDisk(t, f, f.Home+"/members/m1")
	f.Up(1, harness.Calm...)
	fill()
	f.Run("run", "--detach", "--no-ship", "--name", "patient", "--", "true")
	f.AwaitOutput("disk of m1", "why", "patient")
	empty()
	f.Run("wait", "patient")
}
