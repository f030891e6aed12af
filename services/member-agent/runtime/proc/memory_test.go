//go:build linux

package proc

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestSharedMemoryCountsAsHeld(t *testing.T) {
	const size = 64 << 20
	shared, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(shared) }()
	before := Memory([]int{os.Getpid()}, 0)
	for i := 0; i < size; i += os.Getpagesize() {
		shared[i] = 1
	}
	if after := Memory([]int{os.Getpid()}, 0); after < before+size/2 {
		t.Errorf("it went from %d to %d bytes", before, after)
	}
}
