package bus

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/core/fleet"
)

// Locator finds a fleet's bus, and tells it from any other.
type Locator interface {
	// Addresses lists its servers. It is asked before every dial.
	Addresses() ([]string, error)
	// Verify checks the certificates that a server shows.
	Verify(chain []*x509.Certificate) error
	// Learn is told of the servers that the bus says it has.
	Learn(addresses []string)
}

// Identity is who connects, and to what.
type Identity struct {
	Name string
	// Credentials are a user JWT and its seed, in the form of a NATS credentials file.
	// An invitation has only a Bearer JWT.
	Credentials []byte
	Bearer      string
	Locator
	// Probe, if set, is given a way to ask whether a service's connection is up.
	Probe func(connected func() bool)
}

const (
	dialTimeout   = 2 * time.Second
	reconnectWait = 100 * time.Millisecond
	// A server that has just started may refuse good credentials.
	// After this many refusals in a row they are taken for revoked, and trying often would only fill the server's log.
	patientRefusals, refusedWait = 20, 15 * time.Second
	// complainEvery spaces out the reasons why a service cannot connect.
	complainEvery = time.Minute
)

// Connect connects now or fails, and from then on reconnects for ever.
//
// It uses TLS on loopback too: a guest can listen there while the bus is away, and must not be able to pass for it.
//
// The library's defaults suit none of our callers: it would wait 2 s between tries, give up after 60,
// take minutes to notice a dead link, and deliver up to 8 MB of stale messages afterwards.
func Connect(id Identity, more ...nats.Option) (*nats.Conn, error) {
	credentials := nats.UserCredentialBytes(id.Credentials)
	if id.Bearer != "" {
		credentials = nats.UserJWT(func() (string, error) { return id.Bearer, nil },
			func([]byte) ([]byte, error) { return nil, nil })
	}
	learn := func(nc *nats.Conn) {
		var addresses []string
		for _, url := range nc.DiscoveredServers() {
			_, address, _ := strings.Cut(url, "://")
			addresses = append(addresses, address)
		}
		if len(addresses) > 0 {
			id.Learn(addresses)
		}
	}
	options := append([]nats.Option{
		nats.Name(id.Name), credentials,
		// VerifyConnection takes the place of the usual check, which would be of the library's idea of the address.
		nats.Secure(&tls.Config{
			MinVersion: tls.VersionTLS12, InsecureSkipVerify: true, ServerName: "localhost",
			VerifyConnection: func(state tls.ConnectionState) error { return id.Verify(state.PeerCertificates) },
		}),
		nats.CustomInboxPrefix(Inbox(id.Name)),
		nats.SetCustomDialer(&dialer{Locator: id}), nats.SkipHostLookup(), nats.DiscoveredServersHandler(learn),
		nats.ConnectHandler(learn),
		nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(),
		nats.ReconnectBufSize(-1),
		nats.PingInterval(2 * time.Second), nats.MaxPingsOutstanding(3),
	}, more...)
	options = append(options, paceReconnects)
	nc, err := nats.Connect(nats.DefaultURL, options...)
	// A server that takes the connection and then fails it, as a frozen one does, is not the last word.
	for tries := id.Servers() - 1; err != nil && !Refused(err) && !errors.Is(err, nats.ErrNoServers) &&
		tries > 0; tries-- {
		nc, err = nats.Connect(nats.DefaultURL, options...)
	}
	return nc, err
}

// paceReconnects must be the last option, since it wraps the handlers that others set.
func paceReconnects(o *nats.Options) error {
	var refusals atomic.Int32
	failed := o.ReconnectErrCB
	o.ReconnectErrCB = func(nc *nats.Conn, err error) {
		if refusals.Add(1); !Refused(err) {
			refusals.Store(0)
		}
		if failed != nil {
			failed(nc, err)
		}
	}
	o.CustomReconnectDelayCB = func(rounds int) time.Duration {
		// The count of rounds starts again with each outage.
		if rounds > 1 && refusals.Load() >= patientRefusals {
			return refusedWait
		}
		return reconnectWait + rand.N(reconnectWait)
	}
	return nil
}

// Servers counts the addresses at which the bus is known.
func (id Identity) Servers() int {
	addresses, _ := id.Addresses() // The dial reports it.
	return len(addresses)
}

// ConnectService connects in the background, since a service may start before its bus.
func ConnectService(id Identity, log *slog.Logger, more ...nats.Option) (*nats.Conn, error) {
	var complainedAt time.Time
	var complaint string
	complain := func(err error) {
		text := err.Error()
		if Refused(err) {
			text = "it refuses these credentials, which have probably been revoked; " +
				"`sublet leave` stops a member's guests and cleans up"
		}
		if text != complaint || time.Since(complainedAt) > complainEvery {
			complaint, complainedAt = text, time.Now()
			log.Warn("trouble with the bus", "error", text)
		}
	}
	options := []nats.Option{
		nats.RetryOnFailedConnect(true), nats.NoCallbacksAfterClientClose(),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) { log.Warn("lost the bus; reconnecting", "error", err) }),
		nats.ReconnectHandler(func(*nats.Conn) { log.Info("reached the bus again") }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { complain(err) }),
		nats.ReconnectErrHandler(func(_ *nats.Conn, err error) {
			if errors.Is(err, nats.ErrTLS) || Refused(err) {
				complain(err)
			}
		}),
	}
	// A server that loses power closes no connection.
	// With others to turn to, it is given up on before a member would count as down.
	if id.Servers() > 1 {
		options = append(options, nats.PingInterval(500*time.Millisecond))
	}
	nc, err := Connect(id, append(options, more...)...)
	if err != nil {
		return nil, fmt.Errorf("connecting to the bus as %s: %w", id.Name, err)
	}
	if id.Probe != nil {
		id.Probe(nc.IsConnected)
	}
	if !nc.IsConnected() {
		addresses, _ := id.Addresses() // Only for show.
		log.Warn("the bus is not in reach yet; waiting for it", "at", strings.Join(addresses, ","))
	}
	return nc, nil
}

// ConnectStreams is ConnectService for one that uses the stores too. The caller closes js.Conn().
func ConnectStreams(id Identity, log *slog.Logger, more ...nats.Option) (js jetstream.JetStream, err error) {
	nc, err := ConnectService(id, log, more...)
	if err != nil {
		return nil, err
	}
	return jetstream.New(nc) // It fails only for a bad option.
}

// AwaitHeard waits until a server has all that was sent, subscriptions included,
// and reports whether ctx is still alive.
func AwaitHeard(ctx context.Context, nc *nats.Conn) bool {
	for !nc.IsConnected() || nc.FlushTimeout(dialTimeout) != nil {
		if !Pause(ctx, reconnectWait) {
			return false
		}
	}
	return true
}

// Refused reports that a server was reached, and turned the credentials down.
func Refused(err error) bool {
	return errors.Is(err, nats.ErrAuthorization) || errors.Is(err, nats.ErrAuthRevoked) ||
		errors.Is(err, nats.ErrAuthExpired)
}

// Transient reports an error that means only that nobody answered this time.
func Transient(err error) bool {
	if fleet.CodeOf(err) == fleet.Busy {
		return true
	}
	for _, known := range []error{
		nats.ErrNoResponders, nats.ErrTimeout, context.DeadlineExceeded,
		nats.ErrReconnectBufExceeded, nats.ErrConnectionReconnecting, nats.ErrDisconnected, nats.ErrHeadersNotSupported,
	} {
		if errors.Is(err, known) {
			return true
		}
	}
	return false
}

// Pause waits for d, and reports whether ctx is still alive.
func Pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
