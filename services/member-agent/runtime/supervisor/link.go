//go:build linux

package supervisor

import (
	"bufio"
	"context"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/encoding/protodelim"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	socketName = "keeper.sock"
	maxUnsent  = 4096
)

func listen(dir string) (*net.UnixListener, error) {
	if err := os.RemoveAll(filepath.Join(dir, socketName)); err != nil {
		return nil, err
	}
	listener, err := proc.AtSocket(dir, socketName,
		func(path string) (*net.UnixListener, error) { return net.ListenUnix("unix", &net.UnixAddr{Name: path}) })
	if err == nil {
		listener.SetUnlinkOnClose(false)
	}
	return listener, err
}

func dial(ctx context.Context, dir string) (net.Conn, error) {
	return proc.AtSocket(dir, socketName,
		func(path string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", path) })
}

// request has no KeeperRequest when its link has closed.
type request struct {
	*pb.KeeperRequest
	from *link
}

// link is the supervisor's end of a connection. Sending never blocks: an agent that is frozen must not hold up a lease.
// Its methods allow a nil receiver, for a supervisor that has no agent.
type link struct {
	conn   net.Conn
	unsent chan *pb.KeeperUpdate
}

func newLink(conn net.Conn) *link {
	l := &link{conn, make(chan *pb.KeeperUpdate, maxUnsent)}
	go func() {
		w := bufio.NewWriter(conn)
		for update := range l.unsent {
			if _, err := protodelim.MarshalTo(w, update); err != nil || w.Flush() != nil {
				_ = conn.Close() // The reader then tells the loop.
			}
		}
	}()
	return l
}

func (l *link) read(requests chan<- request) {
	r := bufio.NewReader(l.conn)
	for {
		req := &pb.KeeperRequest{}
		if protodelim.UnmarshalFrom(r, req) != nil {
			requests <- request{nil, l}
			return
		}
		requests <- request{req, l}
	}
}

func (l *link) send(update *pb.KeeperUpdate) {
	if l == nil {
		return
	}
	select {
	case l.unsent <- update:
	default:
		_ = l.conn.Close() // The agent reconnects, and is told everything.
	}
}

func (l *link) close() {
	if l != nil {
		_ = l.conn.Close()
		close(l.unsent)
	}
}
