//go:build linux

package network

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/pki"
)

// certificateEnds shakes hands with a server as any NATS client that has the fleet's CA would.
func (m *machine) certificateEnds(host string) (time.Time, error) {
	ca, err := os.ReadFile(filepath.Join(m.Home, "ca.pem"))
	m.Must(err)
	conn, err := new(net.Dialer).DialContext(m.t.Context(), "tcp", host+clientPort)
	m.Must(err)
	defer conn.Close()
	if _, err := bufio.NewReader(conn).ReadString('\n'); err != nil {
		return time.Time{}, err
	}
	secure := tls.Client(conn, &tls.Config{RootCAs: pki.Pool(pki.Parse(ca)), ServerName: host})
	if err := secure.HandshakeContext(m.t.Context()); err != nil {
		return time.Time{}, err
	}
	return secure.ConnectionState().PeerCertificates[0].NotAfter, nil
}

func (m *machine) awaitShortCertificate(host string, lasts time.Duration) (ends time.Time) {
	m.Await("a short certificate on "+host, func() bool {
		var err error
		ends, err = m.certificateEnds(host)
		return err == nil && time.Until(ends) <= lasts
	})
	return ends
}

func TestCertificatesRenewOnEveryServer(t *testing.T) {
	t.Parallel()
	const lasts = 12 * time.Second
	c, admin := foundTrio(t, "--certificate-lasts", lasts.String())
	// A renewal has a third of that time, which the bus's growing or a busy machine may take up in any one round.
	admin.Await("every certificate to be renewed before it ends", func() bool {
		var first [3]time.Time
		for i, host := range c.hosts {
			first[i] = admin.awaitShortCertificate(host, lasts)
		}
		for i, host := range c.hosts {
			admin.Await("the certificate of "+host+" to have ended", func() bool { return time.Since(first[i]) > time.Second })
			if ends, err := admin.certificateEnds(host); err != nil || !ends.After(first[i]) {
				t.Logf("the certificate of %s ends at %s: %v", host, ends, err)
				return false
			}
		}
		return true
	})

	member, _ := admin.addMember("m1")
	for _, m := range append(c.machines[:], member) {
		m.checkKeysStayed(append(c.machines[:], member))
	}
}

func TestBusReturnsAfterItsCertificatesHaveEnded(t *testing.T) {
	t.Parallel()
	const lasts = 6 * time.Second
	c, admin := foundTrio(t, "--certificate-lasts", lasts.String())
	for _, host := range c.hosts {
		admin.awaitShortCertificate(host, lasts)
	}
	for _, p := range c.processes {
		p.Kill()
	}
	killed := time.Now()
	admin.Await("every certificate to have ended", func() bool { return time.Since(killed) > lasts })
	for _, m := range c.machines[1:] {
		m.serve("up", "--certificate-lasts", "1h")
	}
	admin.serve("up", "--certificate-lasts", "1h")
	admin.addUser("alice")
}

var privateKey = regexp.MustCompile(`\bS[OAU][A-Z2-7]{56}\b|PRIVATE KEY-----\n(.{64})`)

// checkKeysStayed looks for the machine's private keys in the others' homes, which hold all that the bus has stored.
func (m *machine) checkKeysStayed(others []*machine) {
	m.t.Helper()
	var keys []string
	m.eachFile(filepath.Join(m.Home, "auth"), func(path, text string) {
		for _, match := range privateKey.FindAllString(text, -1) {
			keys = append(keys, match[len(match)-50:])
			if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
				m.t.Errorf("%s is open to others", path)
			}
		}
	})
	if len(keys) == 0 {
		m.t.Fatalf("%s has no private key", m.Home)
	}
	for _, other := range others {
		m.eachFile(other.Dir, func(path, text string) {
			for _, key := range keys {
				if other != m && strings.Contains(text, key) {
					m.t.Errorf("a private key of %s is in %s", m.Home, path)
				}
			}
		})
	}
}

func (m *machine) eachFile(dir string, each func(path, text string)) {
	m.Must(filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			var text []byte
			text, err = os.ReadFile(path)
			each(path, string(text))
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	}))
}
