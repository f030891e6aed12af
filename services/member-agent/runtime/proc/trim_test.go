//go:build linux

package proc

import (
	"fmt"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestOnlyWhatTheFileCanGiveBackIsLetGo(t *testing.T) {
	path := t.TempDir() + "/a program"
	if err := os.WriteFile(path, make([]byte, 1<<16), 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	mapped := func(prot int) []byte {
		data, err := unix.Mmap(int(file.Fd()), 0, 1<<16, prot, unix.MAP_PRIVATE)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = unix.Munmap(data) })
		return data
	}
	text, relocated := mapped(unix.PROT_READ), mapped(unix.PROT_READ|unix.PROT_WRITE)
	mapped(unix.PROT_READ | unix.PROT_WRITE)
	relocated[0] = 1
	if err := unix.Mprotect(relocated, unix.PROT_READ); err != nil {
		t.Fatal(err)
	}
	smaps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	start := uintptr(unsafe.Pointer(&text[0]))
	if got, want := fmt.Sprint(unchanged(string(smaps), path)),
		fmt.Sprint([][2]uintptr{{start, start + 1<<16}}); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
