//go:build linux

package reach

import (
	"cmp"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/tunnel"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// endOfText is Ctrl-D. A terminal has no other way to end its input.
const endOfText = 4

// streams joins an exec's pipes or terminal to its tunnel.
type streams struct {
	ends []*os.File
	// ended is closed once all the output has been sent.
	ended chan struct{}
}

// relay takes what supervisor.Attach returns.
func relay(c *tunnel.Conn, ends []*os.File, input bool) *streams {
	s := &streams{ends, make(chan struct{})}
	var sending sync.WaitGroup
	send := func(channel tunnel.Channel, f *os.File) {
		sending.Go(func() { _ = c.SendAll(channel, output{f}) }) // A terminal's output ends with an error.
	}
	switch len(ends) {
	case 0:
	case 1:
		send(tunnel.Data, ends[0])
		go feed(c, ends[0], true)
		go followWindow(c, ends[0])
	default:
		send(tunnel.Data, ends[1])
		send(tunnel.Stderr, ends[2])
		if input {
			go feed(c, ends[0], false)
		} else {
			_ = ends[0].Close()
		}
	}
	go func() {
		sending.Wait()
		close(s.ended)
	}()
	return s
}

// drain sends what a command that has ended left behind.
// It does not wait for more from whatever else has got hold of the pipes.
func (s *streams) drain() {
	for _, end := range s.ends {
		_ = end.SetReadDeadline(time.Now()) // Its stdin may be closed.
	}
	<-s.ended
}

func (s *streams) close() {
	for _, end := range s.ends {
		_ = end.Close()
	}
}

// output, once past its deadline, reads only what is already there.
type output struct{ file *os.File }

func (o output) Read(p []byte) (int, error) {
	n, err := o.file.Read(p)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return n, err
	}
	if withFD(o.file, func(fd int) { n, _ = unix.Read(fd, p) }); n <= 0 {
		return 0, io.EOF
	}
	return n, nil
}

// withFD does nothing for a file that is closed. Fd would make the file block.
func withFD(f *os.File, use func(fd int)) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}

func feed(c *tunnel.Conn, stdin *os.File, terminal bool) {
	for midLine := false; ; {
		channel, data, err := c.Receive()
		switch {
		case err != nil:
			return
		case channel == tunnel.End && !terminal:
			_ = stdin.Close()
			return
		case channel == tunnel.End:
			data = endOfKeys(midLine)
		}
		if _, err := stdin.Write(data); err != nil {
			return
		}
		if len(data) > 0 {
			midLine = data[len(data)-1] != '\n'
		}
	}
}

func followWindow(c *tunnel.Conn, terminal *os.File) {
	for {
		select {
		case note := <-c.Notes():
			if size := (&pb.WindowSize{}); bus.Decode(note, size) == nil {
				withFD(terminal, func(fd int) { _ = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, windowSize(size)) })
			}
		case <-c.Context().Done():
			return
		}
	}
}

func windowSize(size *pb.WindowSize) *unix.Winsize {
	const rows, columns = 24, 80
	return &unix.Winsize{Row: cmp.Or(uint16(size.GetRows()), rows), Col: cmp.Or(uint16(size.GetColumns()), columns)}
}

// endOfKeys ends a terminal's input. In the middle of a line, the first Ctrl-D only passes that line on.
func endOfKeys(midLine bool) []byte {
	if midLine {
		return []byte{endOfText, endOfText}
	}
	return []byte{endOfText}
}
