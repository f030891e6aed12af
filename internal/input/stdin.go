package input

import (
	"errors"
	"io"
	"io/fs"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// Piped returns a file or pipe as a source that is not read until the guest reads. It returns false for a terminal or a
// device, for what is already at its end, and for a pipe that this system cannot look into.
func Piped(f *os.File) (Source, bool) {
	info, err := f.Stat()
	if err != nil {
		return Source{}, false
	}
	source, fd := Source{Reader: f}, int(f.Fd())
	switch mode := info.Mode(); {
	case mode.IsRegular():
		start, err := f.Seek(0, io.SeekCurrent)
		source.Again = io.NewSectionReader(f, start, math.MaxInt64-start)
		source.Peek = func(p []byte) (int, error) { return source.Again.ReadAt(p, 0) }
		n, _ := source.Peek(make([]byte, 1))
		return source, err == nil && n > 0
	case mode&fs.ModeSocket != 0:
		source.Peek = func(p []byte) (int, error) { return whenReadable(fd, p, peekSocket) }
	case mode&fs.ModeNamedPipe != 0 && peekPipe != nil:
		source.Peek = func(p []byte) (int, error) { return whenReadable(fd, p, peekPipe) }
	default:
		return Source{}, false
	}
	polled := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	if ready, _ := unix.Poll(polled, 0); ready > 0 {
		n, _ := source.Peek(make([]byte, 1))
		return source, n > 0
	}
	return source, true
}

// whenReadable waits by polling, since the descriptor is shared, and may or may not block.
func whenReadable(fd int, p []byte, peek func(int, []byte) (int, error)) (int, error) {
	for {
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1) // Peeking says what is wrong.
		if n, err := peek(fd, p); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

func peekSocket(fd int, p []byte) (int, error) {
	n, _, err := unix.Recvfrom(fd, p, unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return n, err
}
