package bus

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"
)

// LongestHandshake is how long a server and a patient client give each other.
const LongestHandshake = 30 * time.Second

// dialer starts each dial with the next server, so that one which accepts connections and is of no use is passed over.
type dialer struct {
	Locator
	failover
	turn atomic.Uint32
	// timeouts counts the handshakes in a row that took too long.
	timeouts atomic.Int32
}

func (d *dialer) Dial(network, _ string) (net.Conn, error) {
	addresses, err := d.Addresses()
	if len(addresses) == 0 {
		return nil, cmp.Or(err, errors.New("the bus has no address yet"))
	}
	for range addresses {
		var conn net.Conn
		address := addresses[int(d.turn.Add(1)-1)%len(addresses)]
		if conn, err = (&net.Dialer{Timeout: dialTimeout}).DialContext(context.Background(), network, address); err == nil {
			return &handshakeConn{Conn: conn, timeouts: &d.timeouts, patient: int(d.timeouts.Load()) >= len(addresses)}, nil
		}
	}
	return nil, err
}

// handshakeConn is a connection that notes how its handshake ends. When thousands reconnect together,
// giving up on each handshake and starting another would keep a server too busy to finish any.
// So once every server has been too slow, one that has begun to speak is waited for.
// A frozen one is not, since the library holds the connection's lock meanwhile.
type handshakeConn struct {
	net.Conn
	timeouts *atomic.Int32
	patient  bool
	timedOut atomic.Bool
}

func (g *handshakeConn) Read(p []byte) (int, error) {
	n, err := g.Conn.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) && !g.timedOut.Swap(true) {
		g.timeouts.Add(1)
	}
	if g.patient && err == nil {
		g.patient = false
		err = g.Conn.SetDeadline(time.Now().Add(LongestHandshake))
	}
	return n, err
}

// SetDeadline is called by the library at the start of a handshake, and with zero at its end.
func (g *handshakeConn) SetDeadline(t time.Time) error {
	if t.IsZero() && !g.timedOut.Load() {
		g.timeouts.Store(0)
	}
	return g.Conn.SetDeadline(t)
}
