package busserver

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/nats-io/jwt/v2"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
)

const askWithin = 5 * time.Second

type section = map[string]any

// configureOfficial writes a file for each of the official servers that someone else starts.
func (s *site) configureOfficial(ctx context.Context) error {
	dir, addresses := s.record.GetConfigDir(), withPorts(s.record.GetAdvertise(), clientPort)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return fmt.Errorf("--config-dir: %w", err)
	}
	if err := errors.Join(home.WriteFile(filepath.Join(dir, "ca.pem"), s.ownCA()),
		s.publish(addresses, addresses, s.ownCA(), false)); err != nil {
		return err
	}
	if _, err := s.keepCertificate(ctx, dir, auth.Hosts(addresses), s.reload); err != nil {
		return err
	}
	for _, address := range addresses {
		host, _, _ := net.SplitHostPort(address)
		config, err := s.officialConfig(address, auth.Hosts(addresses))
		if err != nil {
			return err
		}
		// The server reads JSON, but not all of its escapes.
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		encoder.SetIndent("", "  ")
		if err := errors.Join(encoder.Encode(config),
			home.WriteFile(filepath.Join(dir, host+".conf"), text.Bytes())); err != nil {
			return err
		}
	}
	return nil
}

func (s *site) officialConfig(address string, hosts []string) (section, error) {
	claims, err := s.authority.Claims()
	if err != nil {
		return nil, err
	}
	preload := section{}
	for _, text := range claims.GetAccounts() {
		account, err := jwt.DecodeAccountClaims(text)
		if err != nil {
			return nil, err
		}
		preload[account.Subject] = text
	}
	host, port, err := split(address)
	if err != nil {
		return nil, err
	}
	file := func(name string) string { return filepath.Join(s.record.GetConfigDir(), name) }
	tls := func(more section) section {
		more["cert_file"], more["key_file"], more["timeout"] =
			file(auth.ServerChainFile), file(auth.ServerKeyFile), handshakeSeconds
		return more
	}
	listen, monitor := "0.0.0.0", "127.0.0.1"
	if loopback(host) {
		listen, monitor = host, host
	}
	config := section{
		"server_name": host, "listen": net.JoinHostPort(listen, strconv.Itoa(port)),
		"http": net.JoinHostPort(monitor, "8222"), "tls": tls(section{}),
		"operator": claims.GetOperator(), "resolver_preload": preload,
		"resolver": section{"type": "full", "dir": s.Home.Store("accounts"), "interval": accountsEvery.String()},
		"jetstream": section{
			"store_dir": s.storeDir(), "sync_interval": "always", "max_file_store": maxStore, "max_memory_store": maxMemory,
		},
	}
	if replicas(s.record) > 1 {
		var routes []string
		for _, peer := range hosts {
			routes = append(routes, "nats-route://"+net.JoinHostPort(peer, peerPort))
		}
		config["client_advertise"] = address
		config["cluster"] = section{
			"name": clusterName, "listen": net.JoinHostPort(listen, peerPort), "routes": routes,
			"tls":           tls(section{"ca_file": file("ca.pem")}),
			"ping_interval": peerPingEvery.String(), "ping_max": peerPingsMissed,
		}
	}
	return config, nil
}

// reload has each server read its files again. One that is away reads them when it starts.
func (s *site) reload(ctx context.Context) error {
	id, err := s.authority.System()
	if err != nil {
		return err
	}
	nc, err := bus.Connect(id)
	if err != nil {
		return err
	}
	defer nc.Close()
	answers, err := nc.SubscribeSync(nc.NewInbox())
	if err == nil {
		err = nc.PublishRequest("$SYS.REQ.SERVER.PING.IDZ", answers.Subject, nil)
	}
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	for range s.record.GetAdvertise() {
		if err != nil {
			break
		}
		msg, errNext := answers.NextMsgWithContext(ctx)
		if errNext != nil {
			return errNext
		}
		var server struct{ ID string }
		if err = json.Unmarshal(msg.Data, &server); err == nil {
			err = auth.AskServers(ctx, nc, "SERVER."+server.ID+".RELOAD", nil, nil)
		}
	}
	return err
}

// useExisting adds the fleet's account to a cluster that is in operator mode already, and changes nothing else there.
func (s *site) useExisting(ctx context.Context) error {
	if err := s.authority.UseOperator(s.record.GetOperatorKey(), s.record.GetSystemCreds()); err != nil {
		return fmt.Errorf("--operator-key: %w", err)
	}
	system, err := s.authority.System()
	if err != nil {
		return fmt.Errorf("--system-creds: %w", err)
	}
	locator := existing{addresses: withPorts(s.record.GetExisting(), clientPort)}
	if file := s.record.GetCa(); file != "" {
		if locator.ca, err = os.ReadFile(file); err != nil || len(pki.Parse(locator.ca)) == 0 {
			return errors.Join(fmt.Errorf("--ca: cannot read a certificate in PEM from %s", file), err)
		}
	}
	// The home is pointed at the cluster only once that has taken the account, so that a mistake leaves it as it was.
	system.Locator = locator
	nc, err := bus.Connect(system)
	if err != nil {
		return fmt.Errorf("cannot reach the existing cluster as its system user (%w); "+
			"it needs TLS, and --ca unless the system trusts its certificates", err)
	}
	defer nc.Close()
	account, err := s.authority.AccountJWT(nil)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	if err := auth.Push(ctx, nc, account); err != nil {
		return fmt.Errorf("the existing cluster does not take sublet's account (%w); "+
			"it needs a full resolver, and --system-creds of its system account", err)
	}
	admin, err := auth.User(s.Home)
	if err != nil {
		return err
	}
	admin.Locator = locator
	trial, err := bus.Connect(admin)
	if err != nil {
		return fmt.Errorf("the existing cluster does not trust sublet's account (%w); "+
			"--operator-key must be a key of its operator", err)
	}
	defer trial.Close()
	s.alone = trial.ConnectedClusterName() == ""
	return s.publish(locator.addresses, locator.addresses, locator.ca, false)
}

// existing locates a cluster that the home does not know of yet.
type existing struct {
	addresses []string
	ca        []byte
}

func (e existing) Addresses() ([]string, error) { return e.addresses, nil }
func (e existing) Learn([]string)               {}

func (e existing) Verify(chain []*x509.Certificate) error {
	return pki.Verify(chain, pki.Parse(e.ca), auth.Hosts(e.addresses))
}
