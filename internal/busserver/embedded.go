package busserver

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/pki"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	startTimeout = time.Minute
	clusterName  = "sublet"
	// accountsEvery is how soon a server that was away learns what was revoked meanwhile.
	accountsEvery = 2 * time.Second
	// Each store has its own cap.
	// A limit taken from today's free space would stop the server from starting on a fuller day.
	maxStore, maxMemory = math.MaxInt64 / 2, 64 << 20
	// handshakeSeconds is longer than the server's default, which a member whose owner is busy can miss.
	handshakeSeconds = float64(bus.LongestHandshake / time.Second)
	// A server that loses power closes no connection, and by default its peers would send it their requests for over
	// a minute.
	peerPingEvery, peerPingsMissed = time.Second, 4
)

// embed starts a server in this process.
func (s *site) embed(ctx context.Context) error {
	host, port, err := s.listenAddress(ctx)
	if err != nil {
		return err
	}
	advertise := s.record.GetAdvertise()
	if len(advertise) == 0 {
		if advertise = []string{host}; net.ParseIP(host).IsUnspecified() {
			advertise = ownHosts()
		}
	}
	certificate, err := s.keepCertificate(ctx, s.Home.Auth(""), auth.Hosts(advertise), nil)
	if err != nil {
		return err
	}
	listen := func(host string, port int) (*embedded, error) {
		opts, err := s.options(host, port, certificate)
		if err == nil && replicas(s.record) > 1 {
			opts.ClientAdvertise, err = advertise[0], s.addPeers(opts, certificate)
		}
		if err != nil {
			return nil, err
		}
		return start(opts, s.Log)
	}
	running, err := listen(host, port)
	if err != nil {
		return err
	}
	_, bound, _ := net.SplitHostPort(running.Addr().String())
	port, _ = strconv.Atoi(bound)
	listening, plain, cut := host, loopback(host), wake.New()
	s.group.Go(func() error {
		return s.keepRunning(ctx, running, cut, func() (*embedded, error) { return listen(listening, port) })
	})
	if s.record.Listen = net.JoinHostPort(host, bound); net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	if err := s.publish([]string{net.JoinHostPort(host, bound)}, withPorts(advertise, bound), s.ownCA(),
		plain); err != nil {
		return err
	}
	s.group.Go(func() error { return s.followRevocations(ctx, certificate, cut) })
	return nil
}

// listenAddress keeps the last port, which tokens and the exports of `sublet env` name. Only a bus that nobody
// else can reach moves to another if that is taken.
func (s *site) listenAddress(ctx context.Context) (host string, port int, err error) {
	address, reachable := s.record.GetListen(), len(s.record.GetAdvertise()) > 0 || replicas(s.record) > 1
	if host, _, _ := split(address); s.Change.GetListen() == "" && loopback(host) && !reachable {
		if probe, err := new(net.ListenConfig).Listen(ctx, "tcp", address); err != nil || probe.Close() != nil {
			s.Log.Warn("the bus's last port is taken, so it takes another; to go back, give --listen", "last", address)
			address = ""
		}
	}
	if address == "" {
		if address = "127.0.0.1:0"; reachable {
			address = net.JoinHostPort("0.0.0.0", clientPort)
		}
	}
	host, port, err = split(address)
	return host, cmp.Or(port, server.RANDOM_PORT), err
}

func (s *site) options(host string, port int, certificate *certificate) (*server.Options, error) {
	claims, err := s.claims()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(s.Home.Store("accounts"), 0o700); err != nil {
		return nil, err
	}
	accounts, err := server.NewDirAccResolver(s.Home.Store("accounts"), 0, accountsEvery, server.NoDelete)
	if err != nil {
		return nil, err
	}
	opts, err := baseOptions(claims, accounts, s.storeDir())
	if err != nil {
		return nil, err
	}
	opts.ServerName, opts.Host, opts.Port = s.name, host, port
	opts.TLSConfig = &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate.Load(), nil },
	}
	opts.TLSTimeout, opts.AuthTimeout, opts.AllowNonTLS = handshakeSeconds, handshakeSeconds, loopback(host)
	return opts, nil
}

func baseOptions(claims *pb.Claims, accounts server.AccountResolver, storeDir string) (*server.Options, error) {
	operator, err := jwt.DecodeOperatorClaims(claims.GetOperator())
	if err != nil {
		return nil, err
	}
	for _, text := range claims.GetAccounts() {
		account, err := jwt.DecodeAccountClaims(text)
		if err == nil {
			// A resolver on disk keeps a newer one that it was sent.
			err = accounts.Store(account.Subject, text)
		}
		if err != nil {
			return nil, err
		}
	}
	return &server.Options{
		NoSigs: true, TrustedOperators: []*jwt.OperatorClaims{operator}, SystemAccount: operator.SystemAccount,
		AccountResolver: accounts,
		JetStream:       true, StoreDir: storeDir, DisableJetStreamBanner: true, JetStreamMaxStore: maxStore,
		JetStreamMaxMemory: maxMemory,
		// By default the server syncs every two minutes, and a power cut would lose acknowledged commits.
		SyncAlways: true,
	}, nil
}

// addPeers lets in whoever has a certificate from the fleet's CA, which only servers do, and is not revoked.
func (s *site) addPeers(opts *server.Options, certificate *certificate) error {
	host, port, err := split(cmp.Or(s.record.GetPeerListen(), net.JoinHostPort(opts.Host, peerPort)))
	if err != nil {
		return err
	}
	chain := certificate.Load().Certificate
	cas := pki.Pool(pki.Parse(pki.Encode(chain[len(chain)-1])))
	config := opts.TLSConfig.Clone()
	config.RootCAs, config.ClientCAs, config.ClientAuth, config.ServerName =
		cas, cas, tls.RequireAndVerifyClientCert, pki.ServerName
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		return certificate.Load(), nil
	}
	config.VerifyConnection = func(state tls.ConnectionState) error {
		return auth.CheckServer(s.Home, state.PeerCertificates[0])
	}
	opts.Cluster = server.ClusterOpts{
		Name: clusterName, Host: host, Port: port, TLSConfig: config, TLSTimeout: handshakeSeconds,
	}
	opts.Cluster.PingInterval, opts.Cluster.MaxPingsOut = peerPingEvery, peerPingsMissed
	for _, peer := range slices.Compact(withPorts(s.record.GetPeers(), peerPort)) {
		opts.Routes = append(opts.Routes, &url.URL{Scheme: "nats-route", Host: peer})
	}
	return nil
}

// embedded is a running server. It passes on what matters in the server's log.
type embedded struct {
	*server.Server
	fatal chan string
	// unwritable is raised once a store has failed to write.
	unwritable wake.Signal
}

func start(opts *server.Options, log *slog.Logger) (*embedded, error) {
	s, err := server.NewServer(opts)
	if err != nil {
		return nil, fmt.Errorf("setting up the bus: %w", err)
	}
	e := &embedded{s, make(chan string, 1), wake.New()}
	s.SetLogger(logger{log, e}, false, false)
	s.Start()
	for deadline := time.Now().Add(startTimeout); !s.ReadyForConnections(50 * time.Millisecond); {
		select {
		case text := <-e.fatal:
			e.stop()
			return nil, fmt.Errorf("the bus cannot start: %s; "+
				"if the port is taken or the address is not this machine's, choose another with --listen or --peer-listen", text)
		default:
		}
		if time.Now().After(deadline) {
			e.stop()
			return nil, fmt.Errorf("the bus was not ready within %s on port %s", startTimeout, strconv.Itoa(opts.Port))
		}
	}
	return e, nil
}

func (e *embedded) stop() {
	e.Shutdown()
	e.WaitForShutdown()
}

type logger struct {
	log    *slog.Logger
	server *embedded
}

func (l logger) Noticef(string, ...any)           {}
func (l logger) Debugf(string, ...any)            {}
func (l logger) Tracef(string, ...any)            {}
func (l logger) Warnf(format string, args ...any) { l.log.Warn(fmt.Sprintf(format, args...)) }

func (l logger) Errorf(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	// The log is the only place where the server tells of this.
	if l.log.Error(text); strings.Contains(strings.ToLower(text), "critical write error") ||
		strings.Contains(text, "will be DISABLED") {
		l.server.unwritable.Raise()
	}
}

func (l logger) Fatalf(format string, args ...any) {
	select {
	case l.server.fatal <- fmt.Sprintf(format, args...):
	default:
	}
}
