package bus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/nats-io/nats.go"
)

// Identity is who connects, and how the bus is found.
type Identity struct {
	Name string
	// Credentials are a user JWT and its seed, in the form of a NATS credentials file.
	Credentials []byte
	// Address is asked before every dial, so that a bus which comes back on another port is found.
	Address func() (string, error)
}

const (
	dialTimeout   = 2 * time.Second
	reconnectWait = 100 * time.Millisecond
)

// Dial opens a connection.
func (id Identity) Dial(network, _ string) (net.Conn, error) {
	address, err := id.Address()
	if err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	return dialer.DialContext(context.Background(), network, address)
}

// Connect connects now or fails, and from then on reconnects for ever.
//
// The library's defaults suit none of our callers: it would wait 2 s between tries, give up after 60,
// take minutes to notice a dead link, and deliver up to 8 MB of stale messages afterwards.
func Connect(id Identity, more ...nats.Option) (*nats.Conn, error) {
	return nats.Connect(nats.DefaultURL, append([]nats.Option{
		nats.Name(id.Name),
		nats.UserCredentialBytes(id.Credentials),
		nats.CustomInboxPrefix(Inbox(id.Name)),
		nats.SetCustomDialer(id), nats.SkipHostLookup(),
		nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(reconnectWait), nats.ReconnectJitter(reconnectWait, reconnectWait),
		nats.ReconnectBufSize(-1),
		nats.PingInterval(2 * time.Second), nats.MaxPingsOutstanding(3),
	}, more...)...)
}

// ConnectService connects in the background, since a service may start before its bus.
func ConnectService(id Identity, log *slog.Logger) (*nats.Conn, error) {
	nc, err := Connect(id,
		nats.RetryOnFailedConnect(true), nats.NoCallbacksAfterClientClose(),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) { log.Warn("lost the bus; reconnecting", "error", err) }),
		nats.ReconnectHandler(func(*nats.Conn) { log.Info("reached the bus again") }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			log.Warn("the bus reports an error", "error", err)
		}),
	)
	if err != nil {
		return nil, fmt.Errorf("connecting to the bus as %s: %w", id.Name, err)
	}
	if !nc.IsConnected() {
		log.Warn("the bus is not there yet; waiting for `sublet up` or `sublet serve bus`")
	}
	return nc, nil
}

// Transient reports an error that means only that nobody answered this time.
func Transient(err error) bool {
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
