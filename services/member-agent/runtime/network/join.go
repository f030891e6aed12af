//go:build linux

package network

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	bufferBytes = virtioBytes + ethernetBytes + mtu
	// lastWordsWithin is for a server that answers and hangs up without reading all.
	lastWordsWithin = 2 * time.Second
	acceptPause     = 50 * time.Millisecond
)

var buffers = sync.Pool{New: func() any { return new([bufferBytes]byte) }}

// stream is a TCP or Unix connection.
type stream interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
}

// readWith waits for something to read before it takes a buffer, so an idle socket costs no memory. io.Copy would hold
// a pipe for each, out of a budget that a rootless supervisor shares with the machine's owner.
func readWith(c syscall.RawConn, read func(fd int, into []byte) (int, error), use func([]byte)) error {
	var (
		buffer *[bufferBytes]byte
		n      int
		err    error
	)
	errWait := c.Read(func(fd uintptr) bool {
		buffer = buffers.Get().(*[bufferBytes]byte)
		if n, err = read(int(fd), buffer[:]); err != nil {
			buffers.Put(buffer)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	if err = cmp.Or(errWait, err); err == nil {
		use(buffer[:n])
		buffers.Put(buffer)
	}
	return err
}

// join copies both ways until both have ended, and closes the connections. One that has not had its end passed on is
// reset, so that a stream which was cut short cannot pass for whole.
func join(ctx context.Context, a, b stream) {
	interrupt := func(after time.Duration) {
		// Deadlines fail only on a connection that is closed.
		_, _ = a.SetDeadline(time.Now().Add(after)), b.SetDeadline(time.Now().Add(after))
	}
	defer context.AfterFunc(ctx, func() { interrupt(0) })()
	var broken atomic.Bool
	pass := func(from, to stream) (whole bool) {
		errRead, errWrite := copyAll(from, to)
		switch {
		case errRead != nil:
			interrupt(0)
		case errWrite != nil:
			// The write has taken the error, so reading that connection finds what looks like a proper end.
			if !broken.Swap(true) {
				interrupt(lastWordsWithin)
			}
		case !broken.Load():
			return to.CloseWrite() == nil
		}
		return false
	}
	toA := make(chan bool)
	go func() { toA <- pass(b, a) }()
	for c, whole := range map[stream]bool{b: pass(a, b), a: <-toA} {
		if !whole {
			abort(c)
		}
		_ = c.Close()
	}
}

func copyAll(from, to stream) (errRead, errWrite error) {
	raw, errRead := from.SyscallConn()
	for ended := false; errRead == nil && errWrite == nil && !ended; {
		errRead = readWith(raw, unix.Read, func(data []byte) {
			if ended = len(data) == 0; !ended {
				_, errWrite = to.Write(data)
			}
		})
	}
	return errRead, errWrite
}

func abort(c stream) {
	if tcp, ok := c.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // It is already closed.
	}
	_ = c.Close()
}

func listenTCP(ctx context.Context, address string) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: keepAlive}
	config.SetMultipathTCP(false) // It costs each new network a set-up of its own.
	return config.Listen(ctx, "tcp", address)
}

// accept returns once the listener is closed.
func accept(listener net.Listener, each func(stream)) {
	for {
		switch c, err := listener.Accept(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(acceptPause)
		default:
			each(c.(stream))
		}
	}
}

// relay joins each connection that a listener gets to one from dial.
func (n *Network) relay(listener net.Listener, dial func(accepted stream) (*net.TCPConn, error)) {
	accept(listener, func(c stream) {
		carried := n.carry(func() {
			if other, err := dial(c); err == nil {
				join(n.ctx, c, other)
			} else {
				abort(c)
			}
		})
		if !carried {
			abort(c)
		}
	})
}

// firstOf returns the first connection that can be made to a port.
func firstOf(hosts []netip.Addr, port uint16, dial func(netip.AddrPort) (*net.TCPConn, error)) (*net.TCPConn, error) {
	var failures error
	for _, host := range hosts {
		c, err := dial(netip.AddrPortFrom(host, port))
		if err == nil {
			return c, nil
		}
		failures = errors.Join(failures, err)
	}
	return nil, failures
}

func addressOf(tcp net.Addr) netip.AddrPort {
	a := tcp.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(a.Addr().Unmap(), a.Port())
}
