// Package busserver runs the embedded nats-server and makes its stores.
package busserver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"strconv"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/home"
)

// Config is how to run the bus.
type Config struct {
	Home home.Home
	// Listen is a loopback HOST:PORT; port 0 picks a free one. Left empty, the last address is tried first.
	Listen string
	Log    *slog.Logger
	// Ready is called once the stores exist and the address is in the home.
	Ready func()
}

const (
	anyLoopbackPort = "127.0.0.1:0"
	startTimeout    = time.Minute
)

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	host, port, err := listenAddress(ctx, cfg)
	if err != nil {
		return err
	}
	lock, err := home.Lock(cfg.Home.Store(), "bus")
	if errors.Is(err, home.ErrLocked) {
		return fmt.Errorf("a fleet is already running in %s; see it with `sublet status`, or set %s for another", cfg.Home, home.Env)
	}
	if err != nil {
		return err
	}
	defer lock.Close()

	opts, err := options(cfg.Home, host, port)
	if err != nil {
		return err
	}
	s, err := server.NewServer(opts)
	if err != nil {
		return fmt.Errorf("setting up the bus: %w", err)
	}
	log := &logger{log: cfg.Log, fatal: make(chan string, 1)}
	s.SetLogger(log, false, false)
	s.Start()
	defer s.WaitForShutdown()
	defer s.Shutdown()
	if err := awaitReady(s, log); err != nil {
		return err
	}

	address := s.Addr().String()
	if err := makeStores(ctx, cfg.Home, address); err != nil {
		return fmt.Errorf("making the stores in %s: %w", cfg.Home.Store(), err)
	}
	if err := cfg.Home.SetAddress(address); err != nil {
		return err
	}
	cfg.Ready()
	select {
	case <-ctx.Done():
		return nil
	case text := <-log.fatal:
		return fmt.Errorf("the bus failed: %s", text)
	}
}

func awaitReady(s *server.Server, log *logger) error {
	for deadline := time.Now().Add(startTimeout); !s.ReadyForConnections(50 * time.Millisecond); {
		select {
		case text := <-log.fatal:
			return fmt.Errorf("the bus cannot start: %s; if the port is taken, choose another with --listen", text)
		default:
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("the bus was not ready within %s", startTimeout)
		}
	}
	return nil
}

// CheckListen says what is wrong with an address to listen on.
func CheckListen(address string) error {
	_, _, err := splitLoopback(address)
	return err
}

func splitLoopback(address string) (host string, port int, err error) {
	host, portText, err := net.SplitHostPort(address)
	number, errPort := strconv.ParseUint(portText, 10, 16)
	if err != nil || errPort != nil {
		return "", 0, fmt.Errorf("%q is not HOST:PORT; write one such as 127.0.0.1:4222", address)
	}
	if host == "" || host == "localhost" {
		host = "127.0.0.1"
	}
	if !net.ParseIP(host).IsLoopback() {
		return "", 0, fmt.Errorf("%q is not a loopback address, and the bus has no TLS; use 127.0.0.1:%d", address, number)
	}
	return host, int(number), nil
}

// listenAddress prefers the last port, so that exports from `sublet env` stay good across a restart.
func listenAddress(ctx context.Context, cfg Config) (host string, port int, err error) {
	address := cfg.Listen
	if address == "" {
		address = anyLoopbackPort
		if last, _ := cfg.Home.Address(); CheckListen(last) == nil {
			if probe, err := new(net.ListenConfig).Listen(ctx, "tcp", last); err == nil && probe.Close() == nil {
				address = last
			}
		}
	}
	if host, port, err = splitLoopback(address); port == 0 {
		port = server.RANDOM_PORT
	}
	return host, port, err
}

func options(h home.Home, host string, port int) (*server.Options, error) {
	trust, err := auth.Establish(h)
	if err != nil {
		return nil, err
	}
	accounts := &server.MemAccResolver{}
	for key, token := range trust.Accounts {
		if err := accounts.Store(key, token); err != nil {
			return nil, err
		}
	}
	return &server.Options{
		ServerName: "sublet", Host: host, Port: port, NoSigs: true,
		TrustedOperators: []*jwt.OperatorClaims{trust.Operator}, SystemAccount: trust.Operator.SystemAccount, AccountResolver: accounts,
		JetStream: true, StoreDir: h.Store(), DisableJetStreamBanner: true,
		// By default the server syncs every two minutes, and a power cut would lose acknowledged commits.
		SyncAlways: true,
		// Each store has its own cap. A limit taken from today's free space would stop the server from starting on a fuller day.
		JetStreamMaxStore: math.MaxInt64 / 2, JetStreamMaxMemory: 64 << 20,
	}, nil
}

// logger passes on what matters in the server's log.
type logger struct {
	log   *slog.Logger
	fatal chan string
}

func (l *logger) Noticef(string, ...any)            {}
func (l *logger) Debugf(string, ...any)             {}
func (l *logger) Tracef(string, ...any)             {}
func (l *logger) Warnf(format string, args ...any)  { l.log.Warn(fmt.Sprintf(format, args...)) }
func (l *logger) Errorf(format string, args ...any) { l.log.Error(fmt.Sprintf(format, args...)) }

func (l *logger) Fatalf(format string, args ...any) {
	select {
	case l.fatal <- fmt.Sprintf(format, args...):
	default:
	}
}
