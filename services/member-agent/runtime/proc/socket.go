//go:build linux

package proc

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// AtSocket names a socket through a descriptor of its directory, since a socket's path may have only 107 bytes.
// It needs no right to list the directory.
func AtSocket[T any](dir, name string, use func(path string) (T, error)) (result T, err error) {
	f, err := os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return result, err
	}
	defer f.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", f.Fd(), name))
}
