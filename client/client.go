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
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
)

// The errors that a caller can test for with errors.Is.
var (
	// ErrNoFleet means that there is no bus to connect to.
	ErrNoFleet = errors.New("no fleet is running")
	// ErrNoLogin means that the home is part of a fleet, but nobody has logged in there.
	ErrNoLogin = errors.New("nobody has logged in")
	// ErrRevoked means that the bus refuses the home's credentials.
	ErrRevoked = errors.New("the bus refuses the credentials")
	// ErrUnavailable means that the service which answers a request did not. A write may or may not have taken effect.
	ErrUnavailable = errors.New("no answer")
)

// The codes of a refused request, which follow HTTP's. A fault in a service gives one of 500 or more.
const (
	Invalid   = fleet.Invalid
	Forbidden = fleet.Forbidden
	NotFound  = fleet.NotFound
	Conflict  = fleet.Conflict
	// TryLater means that the same request may succeed shortly.
	TryLater = fleet.TryLater
)

// Code returns the code with which the fleet refused a request, or 0 for any other error.
func Code(err error) int { return int(fleet.CodeOf(err)) }

const (
	// A service that is not there at all is given long enough for a takeover, and one that is slow, longer.
	absentFor = 4 * time.Second
	slowFor   = 20 * time.Second
	// electionFor is added to both where the bus has several servers, which take up to this long to replace one.
	electionFor = 12 * time.Second
	pollEvery   = 100 * time.Millisecond
)

// Options says which fleet to reach. The zero value reaches the one in $SUBLET_HOME, as whoever has logged in there.
type Options struct {
	// Home is the directory that holds the credentials.
	Home string
	// Keyspace defaults to the user's own.
	Keyspace string
	// Member connects as a member that has joined in this home, which may only look at the fleet and leave it.
	Member string
}

// Client is a connection to a fleet. It may be used from several goroutines.
type Client struct {
	conn     *nats.Conn
	home     home.Home
	id       bus.Identity
	caller   string
	keyspace string
	asMember bool
	refused  *atomic.Bool
}

// Connect reaches a fleet, or says why it cannot.
func Connect(opts Options) (*Client, error) {
	h, err := home.At(opts.Home)
	if err != nil {
		return nil, err
	}
	if err := fleet.CheckName(opts.Keyspace); err != nil && opts.Keyspace != "" {
		return nil, fmt.Errorf("keyspace: %w", err)
	}
	id, err := auth.User(h)
	if opts.Member != "" {
		id, err = auth.Issue(h, opts.Member)
	}
	switch {
	case errors.Is(err, auth.ErrNoFleet):
		return nil, fmt.Errorf("%w in %s; start one with `sublet up`, use a colleague's with `sublet login TOKEN`, "+
			"or try `sublet demo`", ErrNoFleet, h)
	case errors.Is(err, auth.ErrNotEnrolled):
		return nil, fmt.Errorf("%w in %s; run `sublet login TOKEN`, with a token from an admin's `sublet invite user`",
			ErrNoLogin, h)
	case err != nil:
		return nil, err
	}
	c := &Client{
		home: h, id: id, caller: id.Name, keyspace: cmp.Or(opts.Keyspace, id.Name), asMember: opts.Member != "",
		refused: new(atomic.Bool),
	}
	c.conn, err = bus.Connect(id, nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
		if bus.Refused(err) {
			c.refused.Store(true)
		}
	}))
	switch founded := auth.Founded(h); {
	case err == nil:
		return c, nil
	case bus.Refused(err):
		return nil, c.revoked()
	case founded && errors.Is(err, nats.ErrTLS):
		return nil, fmt.Errorf("%w in %s: something else has its address (%w); start it with `sublet up`", ErrNoFleet, h, err)
	case founded:
		return nil, fmt.Errorf("%w in %s; start one with `sublet up`, or try `sublet demo`", ErrNoFleet, h)
	case errors.Is(err, nats.ErrTLS) || errors.Is(err, nats.ErrSecureConnWanted):
		return nil, fmt.Errorf("%w at %s: the server there is not this fleet's (%w); "+
			"check this machine's clock, and ask an admin", ErrNoFleet, c.where(), err)
	}
	return nil, fmt.Errorf("%w at %s, or it is out of reach (%w); "+
		"check the network, and ask an admin whether the bus is up", ErrNoFleet, c.where(), err)
}

func (c *Client) revoked() error {
	return fmt.Errorf("%w of %s, which have been revoked; ask an admin for a new token", ErrRevoked, c.caller)
}

func (c *Client) where() string {
	addresses, _ := c.id.Addresses() // Only for show.
	return strings.Join(addresses, ", ")
}

// Close ends the connection.
func (c *Client) Close() {
	remote.HangUp(c.conn)
	c.conn.Close()
}

// Name is who the client acts as.
func (c *Client) Name() string { return c.caller }

// Keyspace is the keyspace that names are looked up in.
func (c *Client) Keyspace() string { return c.keyspace }

// In returns a client that looks names up in another keyspace.
// The two share a connection, so closing either closes both.
func (c *Client) In(keyspace string) *Client {
	other := *c
	other.keyspace = keyspace
	return &other
}

// Env returns the variables with which the nats CLI reaches this fleet as the same user.
func (c *Client) Env() (map[string]string, error) {
	site, err := c.home.Site()
	env, scheme := map[string]string{"NATS_CREDS": auth.UserFile(c.home)}, "nats://"
	if !site.GetPlain() {
		if _, err := os.Stat(c.home.CA()); err == nil {
			env["NATS_CA"] = c.home.CA()
		}
		scheme = "tls://"
	}
	env["NATS_URL"] = scheme + strings.ReplaceAll(c.where(), ", ", ","+scheme)
	return env, err
}

func newKey() string { return rand.Text() }

// timeout stretches a wait where the bus may be choosing a new leader among its servers.
func (c *Client) timeout(d time.Duration) time.Duration {
	if c.conn.ConnectedClusterName() != "" || !c.conn.IsConnected() && c.id.Servers() > 1 {
		return d + electionFor
	}
	return d
}

// call asks a service, and waits out its absence for a while.
func call[Reply proto.Message](
	ctx context.Context, c *Client, verb string, req proto.Message, reply Reply,
) (Reply, error) {
	asking, giveUp := context.WithTimeout(ctx, c.timeout(slowFor))
	defer giveUp()
	present := time.Now()
	err := bus.Retry(asking, bus.FirstTry, func(ctx context.Context) error {
		err := bus.Request(ctx, c.conn, bus.API(c.caller, verb), req, reply)
		if errors.Is(err, context.DeadlineExceeded) {
			present = time.Now()
		}
		if err != nil && (c.refused.Load() || time.Since(present) > c.timeout(absentFor)) {
			giveUp()
		}
		return err
	})
	if err == nil {
		return reply, nil
	}
	service := fleet.Leader
	switch verb {
	case bus.Logs, bus.Items:
		service = fleet.Store
	case bus.Trace, bus.Use, bus.Finished:
		service = fleet.Metrics
	case bus.Usage:
		service = fleet.Priority
	case bus.SignIn:
		service = fleet.Dashboard
	case bus.Pools:
		service = fleet.WarmPool
	case bus.Invite, bus.Enforce:
		service = fleet.Registrar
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
	case c.refused.Load():
		return c.revoked()
	case !bus.Transient(err):
		return err
	case !c.conn.IsConnected() && auth.Founded(c.home):
		return fmt.Errorf("%w: the bus in %s has gone away; start it again with `sublet up`", ErrUnavailable, c.home)
	case !c.conn.IsConnected():
		return fmt.Errorf("%w: the bus at %s has gone out of reach; check the network, and ask an admin",
			ErrUnavailable, c.where())
	case service == fleet.Dashboard:
		return fmt.Errorf("%w from the dashboard, which needs a leader and a metrics service with --http; "+
			"`sublet dashboard --here` serves one on this machine", ErrUnavailable)
	case service == fleet.Registrar:
		return fmt.Errorf("%w from the registrar; "+
			"it needs a leader, and `sublet up` or `sublet serve bus` in the fleet's own home", ErrUnavailable)
	}
	return fmt.Errorf("%w from the %s service; if it is not running, start it with `sublet serve %s`",
		ErrUnavailable, service, service)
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

// ConnectFor is for the dashboard, and works only in the fleet's own home.
// Its client asks in a user's name, with the few verbs that the bus allows it.
func ConnectFor(dir, user string) (*Client, error) {
	h, err := home.At(dir)
	if err != nil {
		return nil, err
	}
	id, err := auth.Issue(h, fleet.Dashboard)
	if err != nil {
		return nil, err
	}
	c := &Client{home: h, id: id, caller: user, keyspace: user, refused: new(atomic.Bool)}
	if c.conn, err = bus.Connect(id, nats.CustomInboxPrefix(bus.DashboardInbox(user)),
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {})); err != nil {
		return nil, fmt.Errorf("%w from the bus: %w", ErrUnavailable, err)
	}
	return c, nil
}

// follow reads pages until one is empty or, to keep following, until ctx ends.
// Once something has answered, a follower waits out any outage.
func follow(ctx context.Context, keepOn bool, next func() (more bool, err error)) error {
	for answered := false; ; {
		more, err := next()
		switch {
		case err == nil:
			answered = true
		case !keepOn || !answered || !errors.Is(err, ErrUnavailable):
			return err
		}
		switch {
		case more:
		case !keepOn:
			return nil
		case !bus.Pause(ctx, pollEvery):
			return ctx.Err()
		}
	}
}
