//go:build linux

package lazyfs

import (
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// A file system connects to its layer's socket, and sends the range of chunks that a guest is waiting for. The agent
// hangs up once it has tried to fetch them. Whether they are there is told by the index alone.

const (
	socketFile = "socket"
	// askAgainAfter is the pause while no agent listens, and lookEvery how often a reader is looked at meanwhile.
	askAgainAfter, lookEvery = 20 * time.Millisecond, 200 * time.Millisecond
)

type request struct{ First, End uint32 }

// await returns false only for a reader that is being killed, which the kernel would not let go without an answer.
// Other signals interrupt too, but a read from a disk does not fail for them, and so programs do not expect it.
func (f *fileSystem) await(first, end uint32, interrupted <-chan struct{}, reader int) bool {
	wanted := func() bool {
		select {
		case <-interrupted:
			return !dying(reader)
		default:
			return true
		}
	}
	for pause := time.Duration(0); !f.index.Has(first, end); pause = askAgainAfter {
		if time.Sleep(pause); !wanted() {
			return false
		}
		f.ask(request{first, end}, wanted)
	}
	return true
}

func dying(thread int) bool {
	pending, err := strconv.ParseUint(strings.Join(proc.Status(thread)["SigPnd"], ""), 16, 64)
	return err != nil || pending&(1<<(unix.SIGKILL-1)) != 0
}

func (f *fileSystem) ask(req request, wanted func() bool) {
	conn, err := proc.AtSocket(f.dir, socketFile, func(path string) (net.Conn, error) {
		return new(net.Dialer).DialContext(context.Background(), "unix", path)
	})
	if err != nil {
		return
	}
	defer conn.Close()
	if binary.Write(conn, binary.LittleEndian, req) != nil {
		return
	}
	for wanted() && !f.index.Has(req.First, req.End) && conn.SetReadDeadline(time.Now().Add(lookEvery)) == nil {
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
}

// Fetch gets a range of chunks that a guest waits for. By calling answer it lets the guest go on before it returns.
type Fetch func(ctx context.Context, first, end uint32, answer func())

// Listen answers the file systems of the layer in dir. stop returns once no call of fetch is left.
func Listen(ctx context.Context, dir string, fetch Fetch) (stop func(), err error) {
	if err := os.Remove(filepath.Join(dir, socketFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := proc.AtSocket(dir, socketFile, func(path string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Name: path})
	})
	if err != nil {
		return nil, err
	}
	// Its path named a descriptor, which is another's by now.
	listener.SetUnlinkOnClose(false)
	ctx, cancel := context.WithCancel(ctx)
	var calls sync.WaitGroup
	calls.Go(func() {
		for ctx.Err() == nil {
			conn, err := listener.Accept()
			if err != nil {
				time.Sleep(time.Millisecond)
				continue
			}
			calls.Go(func() {
				hangUp := func() { _ = conn.Close() }
				defer hangUp()
				defer context.AfterFunc(ctx, hangUp)()
				var req request
				if binary.Read(conn, binary.LittleEndian, &req) == nil {
					fetch(ctx, req.First, req.End, hangUp)
				}
			})
		}
	})
	return func() {
		cancel()
		_ = listener.Close() // Nothing was written to it.
		calls.Wait()
	}, nil
}
