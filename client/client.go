// Package client is the Go client of a sublet fleet. The sublet command uses nothing else to reach one.
//
// Its requests carry on across a change of leader or a restart of the bus, and a write that is retried
// takes effect once. Records are the messages of package subletv1.
package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/home"
)

// The errors that a caller can test for with errors.Is.
var (
	// ErrNoFleet means that there is no bus to connect to.
	ErrNoFleet = errors.New("no fleet is running")
	// ErrUnavailable means that the service which answers a request did not. A write may or may not have taken effect.
	ErrUnavailable = errors.New("no answer")
)

// The codes of a refused request.
const (
	Invalid  = fleet.Invalid
	NotFound = fleet.NotFound
	Conflict = fleet.Conflict
	// TryLater means that the same request may succeed shortly.
	TryLater = fleet.TryLater
)

// Code returns the code with which the fleet refused a request, or 0 for any other error.
func Code(err error) int { return int(fleet.CodeOf(err)) }

const (
	// A service that is not there at all is given long enough for a takeover, and one that is slow, longer.
	absentFor = 4 * time.Second
	slowFor   = 20 * time.Second
	pollEvery = 100 * time.Millisecond
)

// Options says which fleet to reach. The zero value reaches the one in $SUBLET_HOME.
type Options struct {
	Home string
	// Keyspace defaults to the user's own.
	Keyspace string
}

// Client is a connection to a fleet. It may be used from several goroutines.
type Client struct {
	conn     *nats.Conn
	home     home.Home
	caller   string
	keyspace string
}

// Connect reaches a fleet, or says how to start one.
func Connect(opts Options) (*Client, error) {
	h, err := home.At(opts.Home)
	if err != nil {
		return nil, err
	}
	id, err := auth.Admin(h)
	if err != nil && !errors.Is(err, auth.ErrNoFleet) {
		return nil, err
	}
	c := &Client{home: h, caller: id.Name, keyspace: cmp.Or(opts.Keyspace, id.Name)}
	if err := fleet.CheckName(c.keyspace); err != nil {
		return nil, fmt.Errorf("keyspace: %w", err)
	}
	if err == nil {
		c.conn, err = bus.Connect(id)
	}
	if errors.Is(err, nats.ErrAuthorization) {
		return nil, fmt.Errorf("%w in %s: another bus has its address; start it with `sublet up`", ErrNoFleet, h)
	}
	if err != nil {
		return nil, fmt.Errorf("%w in %s; start one with `sublet up`, or try `sublet demo`", ErrNoFleet, h)
	}
	return c, nil
}

// Close ends the connection.
func (c *Client) Close() { c.conn.Close() }

// Keyspace is the keyspace that names are looked up in.
func (c *Client) Keyspace() string { return c.keyspace }

// Env returns the variables with which the nats CLI reaches this fleet as the same user.
func (c *Client) Env() (map[string]string, error) {
	address, err := c.home.Address()
	return map[string]string{"NATS_URL": "nats://" + address, "NATS_CREDS": auth.AdminFile(c.home)}, err
}

func newKey() string { return rand.Text() }

// call asks a service, and waits out its absence for a while.
func call[Reply proto.Message](ctx context.Context, c *Client, verb string, req proto.Message, reply Reply) (Reply, error) {
	asking, giveUp := context.WithTimeout(ctx, slowFor)
	defer giveUp()
	present := time.Now()
	err := bus.Retry(asking, bus.FirstTry, func(ctx context.Context) error {
		err := bus.Request(ctx, c.conn, bus.API(c.caller, verb), req, reply)
		if errors.Is(err, context.DeadlineExceeded) {
			present = time.Now()
		} else if time.Since(present) > absentFor {
			giveUp()
		}
		return err
	})
	if err == nil {
		return reply, nil
	}
	service := "leader"
	if verb == bus.Logs || verb == bus.Trace {
		service = "metrics"
	}
	var none Reply
	return none, c.explain(ctx, service, err)
}

// explain turns silence into advice.
func (c *Client) explain(ctx context.Context, service string, err error) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, nats.ErrMaxPayload):
		return fleet.Refuse(fleet.Invalid, "the request is too large for the bus; split it")
	case !bus.Transient(err):
		return err
	case !c.conn.IsConnected():
		return fmt.Errorf("%w: the bus in %s has gone away; start it again with `sublet up`", ErrUnavailable, c.home)
	}
	return fmt.Errorf("%w from the %s service; if it is not running, start it with `sublet serve %s`", ErrUnavailable, service, service)
}

// poll calls check until it says that it is done. A service that is away is waited for.
func poll(ctx context.Context, every time.Duration, check func() (done bool, err error)) error {
	for {
		done, err := check()
		if done && err == nil || err != nil && !errors.Is(err, ErrUnavailable) {
			return err
		}
		if !bus.Pause(ctx, every) {
			return ctx.Err()
		}
	}
}
