// Package linktest gives a test a slow link: a TCP proxy on loopback whose connections share one queue each way.
package linktest

import (
	"bytes"
	"context"
	"net"
	"sync"
	"testing"
	"time"
)

// Link carries connections to one address. Like the worst of routers, it queues all that it is given and drops nothing.
type Link struct {
	// Address is where to connect.
	Address string

	delay       time.Duration
	packetBytes int

	mu             sync.Mutex
	bytesPerSecond float64
	up, down       direction
	conns          []net.Conn
	longest        time.Duration
}

type direction struct {
	bytes int
	// free is when all that is queued will have left.
	free time.Time
}

type packet struct {
	data    []byte
	arrives time.Time
}

// Start runs a link until the test ends. Half of the round trip is added each way.
func Start(t testing.TB, to string, bitsPerSecond float64, roundTrip time.Duration) *Link {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	l := &Link{Address: listener.Addr().String(), bytesPerSecond: bitsPerSecond / 8, delay: roundTrip / 2}
	l.packetBytes = min(max(int(l.bytesPerSecond/200), 1500), 256<<10)
	t.Cleanup(func() { _ = listener.Close(); l.Cut() })
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := new(net.Dialer).DialContext(context.Background(), "tcp", to)
			if err != nil {
				_ = near.Close()
				continue
			}
			l.mu.Lock()
			l.conns = append(l.conns, near, far)
			l.mu.Unlock()
			go l.carry(near, far, &l.up)
			go l.carry(far, near, &l.down)
		}
	}()
	return l
}

func (l *Link) carry(from, to net.Conn, d *direction) {
	queue := make(chan packet, 4096)
	defer close(queue)
	go func() {
		defer to.Close()
		for p := range queue {
			time.Sleep(time.Until(p.arrives))
			if _, err := to.Write(p.data); err != nil {
				_ = from.Close()
			}
		}
	}()
	for buffer := make([]byte, l.packetBytes); ; {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		queue <- packet{bytes.Clone(buffer[:n]), l.enqueue(d, n)}
	}
}

func (l *Link) enqueue(d *direction, n int) (arrives time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	wait := max(d.free.Sub(now), 0) + time.Duration(float64(n)/l.bytesPerSecond*float64(time.Second))
	d.bytes, d.free, l.longest = d.bytes+n, now.Add(wait), max(l.longest, wait)
	return d.free.Add(l.delay)
}

// SetRate changes the speed of what is sent from now on.
func (l *Link) SetRate(bitsPerSecond float64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.bytesPerSecond = bitsPerSecond / 8
}

// Bytes is what has been sent so far, both ways together.
func (l *Link) Bytes() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.up.bytes + l.down.bytes
}

// Await returns once Bytes has reached a number, or ctx has ended.
func (l *Link) Await(ctx context.Context, bytes int) {
	for l.Bytes() < bytes && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
}

// LongestQueue is the most that anything has had before it, as the time that the link needs for that.
func (l *Link) LongestQueue() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.longest
}

// Cut drops the connections that are open, and what they have queued.
func (l *Link) Cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, conn := range l.conns {
		_ = conn.Close()
	}
	l.conns = nil
}
