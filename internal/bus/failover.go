package bus

import (
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
)

// The first wait outlasts a takeover, and up to as much again is added, so that a whole fleet does not reconnect
// at once.
const failoverAfter, failoverAfterAtMost = 2500 * time.Millisecond, time.Minute

// A crowded fleet's leader may only be slow, and thousands of new connections would not help it.
const crowdedFailoverAfter = 20 * time.Second

// failover takes a connection to the next server when this one has long had nobody to answer requests.
// A server that is cut off from the others still answers pings, so nothing else would.
type failover struct {
	mu sync.Mutex
	// due is zero while requests are answered.
	due       time.Time
	wait      time.Duration
	followers []*nats.Conn
}

// Follow has a connection leave a server whenever another, which makes more requests, finds it to be of no use.
func Follow(follower, first *nats.Conn) {
	if d, ok := first.Opts.CustomDialer.(*dialer); ok {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.followers = append(d.followers, follower)
	}
}

// noteOutcome is told how each request ended.
// A time-out counts for nothing here, since reconnecting would only add to a service's load.
func noteOutcome(nc *nats.Conn, err error) {
	if err == nil || errors.Is(err, nats.ErrNoResponders) {
		noteAnswer(nc, err == nil, failoverAfter)
	}
}

// noteAnswer leaves a server once requests have gone unanswered for between one and two times firstWait.
func noteAnswer(nc *nats.Conn, answered bool, firstWait time.Duration) {
	d, ok := nc.Opts.CustomDialer.(*dialer)
	if !ok {
		return
	}
	followers, due := d.note(answered, firstWait)
	if !due {
		return
	}
	if addresses, _ := d.Addresses(); len(addresses) < 2 {
		return
	}
	useless := nc.ConnectedServerId()
	for _, conn := range append([]*nats.Conn{nc}, followers...) {
		if conn.ConnectedServerId() == useless {
			_ = conn.ForceReconnect() // It fails only once the connection is closed.
		}
	}
}

func (d *failover) note(answered bool, firstWait time.Duration) (followers []*nats.Conn, due bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if answered {
		d.due, d.wait = time.Time{}, 0
		return nil, false
	}
	if time.Now().Before(d.due) {
		return nil, false
	}
	due = !d.due.IsZero()
	d.wait = min(max(2*d.wait, firstWait), failoverAfterAtMost)
	d.due = time.Now().Add(d.wait + rand.N(d.wait))
	return d.followers, due
}
