// Package pki is the fleet's certificate authority.
// Only servers of the bus have certificates; everyone else proves an nkey.
package pki

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// ServerName is in every server's certificate, so that servers know each other at any address.
	ServerName = "bus.sublet.internal"
	// Lasts is a server certificate's usual and longest life.
	Lasts = 90 * 24 * time.Hour
	// The CA is what tokens pin and every home trusts, so it outlasts the fleet.
	caLasts = 100 * 365 * 24 * time.Hour
	// skew allows for a machine whose clock is behind.
	skew = 24 * time.Hour
)

// Key returns the private key in a file, which it makes if there is none.
func Key(path string) (*ecdsa.PrivateKey, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		if err != nil {
			return nil, err
		}
		der, err := x509.MarshalECPrivateKey(key)
		if err != nil {
			return nil, err
		}
		return key, home.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
	}
	if err != nil {
		return nil, err
	}
	if block, _ := pem.Decode(text); block != nil {
		if key, err := x509.ParseECPrivateKey(block.Bytes); err == nil {
			return key, nil
		}
	}
	return nil, fmt.Errorf("%s is damaged; put it back from a backup", path)
}

// CA signs servers' certificates.
type CA struct {
	Certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// OpenCA reads a CA from two files, which it makes if need be.
func OpenCA(keyPath, certificatePath string) (*CA, error) {
	key, err := Key(keyPath)
	if err != nil {
		return nil, err
	}
	text, err := os.ReadFile(certificatePath)
	if errors.Is(err, fs.ErrNotExist) {
		self := &x509.Certificate{
			Subject: pkix.Name{CommonName: "sublet fleet CA"}, NotBefore: time.Now().Add(-skew),
			NotAfter: time.Now().Add(caLasts),
			IsCA:     true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
		}
		var der []byte
		if der, err = x509.CreateCertificate(rand.Reader, self, self, key.Public(), key); err == nil {
			text = Encode(der)
			err = home.WriteFile(certificatePath, text)
		}
	}
	if err != nil {
		return nil, err
	}
	chain := Parse(text)
	if len(chain) != 1 || !key.PublicKey.Equal(chain[0].PublicKey) {
		return nil, fmt.Errorf("%s is not the certificate of %s; put both back from a backup", certificatePath, keyPath)
	}
	return &CA{chain[0], key}, nil
}

// Request asks for a certificate for a key.
func Request(key *ecdsa.PrivateKey, hosts []string) (*pb.CertificateRequest, error) {
	der, err := x509.MarshalPKIXPublicKey(key.Public())
	return &pb.CertificateRequest{PublicKey: der, Hosts: hosts}, err
}

// Servers is what a certificate says of the servers that have joined a fleet, by their keys.
// Each carries the list of those revoked, so that whoever connects to any good server learns it on the CA's word.
type Servers struct {
	// Own is empty for the servers of the fleet's own home.
	Own     string
	Revoked []string
}

const ownScheme, revokedScheme = "sublet-server", "sublet-revoked"

// ServersIn reads a certificate.
func ServersIn(leaf *x509.Certificate) (servers Servers) {
	for _, uri := range leaf.URIs {
		switch uri.Scheme {
		case ownScheme:
			servers.Own = uri.Opaque
		case revokedScheme:
			servers.Revoked = append(servers.Revoked, uri.Opaque)
		}
	}
	return servers
}

// Sign issues a server's certificate, which also serves it as a client of its peers.
func (ca *CA) Sign(req *pb.CertificateRequest, servers Servers) (*pb.Certificate, error) {
	key, err := x509.ParsePKIXPublicKey(req.GetPublicKey())
	if err != nil {
		return nil, err
	}
	lasts := req.GetLasts().AsDuration()
	if lasts <= 0 || lasts > Lasts {
		lasts = Lasts
	}
	leaf := &x509.Certificate{
		Subject: pkix.Name{CommonName: "sublet bus"}, NotBefore: time.Now().Add(-skew), NotAfter: time.Now().Add(lasts),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	if servers.Own != "" {
		leaf.URIs = []*url.URL{{Scheme: ownScheme, Opaque: servers.Own}}
	}
	for _, revoked := range servers.Revoked {
		leaf.URIs = append(leaf.URIs, &url.URL{Scheme: revokedScheme, Opaque: revoked})
	}
	for _, host := range append([]string{ServerName, "localhost", "127.0.0.1", "::1"}, req.GetHosts()...) {
		if ip := net.ParseIP(host); ip != nil {
			leaf.IPAddresses = append(leaf.IPAddresses, ip)
		} else {
			leaf.DNSNames = append(leaf.DNSNames, host)
		}
	}
	der, err := x509.CreateCertificate(rand.Reader, leaf, ca.Certificate, key, ca.key)
	return &pb.Certificate{Chain: Encode(der, ca.Certificate.Raw)}, err
}

// Due reports whether a certificate has only a third of its life left, or lacks a host.
func Due(leaf *x509.Certificate, hosts []string, lasts time.Duration) bool {
	return time.Until(leaf.NotAfter) < lasts/3 || time.Until(leaf.NotAfter) > lasts+skew ||
		slices.ContainsFunc(hosts, func(host string) bool { return leaf.VerifyHostname(host) != nil })
}

// Encode writes certificates as PEM.
func Encode(ders ...[]byte) []byte {
	var text []byte
	for _, der := range ders {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return text
}

// Parse returns the certificates in PEM text, and skips anything else.
func Parse(text []byte) []*x509.Certificate {
	var certificates []*x509.Certificate
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if certificate, err := x509.ParseCertificate(block.Bytes); err == nil {
			certificates = append(certificates, certificate)
		}
	}
	return certificates
}

// Pin is how a token names a CA.
func Pin(ca *x509.Certificate) []byte {
	sum := sha256.Sum256(ca.Raw)
	return sum[:]
}

// Pinned returns the certificate in a chain that has this pin, or nil.
func Pinned(chain []*x509.Certificate, pin []byte) *x509.Certificate {
	if i := slices.IndexFunc(chain, func(c *x509.Certificate) bool { return bytes.Equal(Pin(c), pin) }); i >= 0 {
		return chain[i]
	}
	return nil
}

// Pool makes roots of certificates. With none it returns nil, which stands for the system's.
func Pool(cas []*x509.Certificate) *x509.CertPool {
	if len(cas) == 0 {
		return nil
	}
	pool := x509.NewCertPool()
	for _, ca := range cas {
		pool.AddCert(ca)
	}
	return pool
}

// Verify checks that a server's chain leads to one of the CAs, and is for one of the hosts.
func Verify(chain, cas []*x509.Certificate, hosts []string) error {
	err := errors.New("it showed no certificate")
	if len(chain) == 0 {
		return err
	}
	for _, host := range hosts {
		if _, err = chain[0].Verify(
			x509.VerifyOptions{DNSName: host, Roots: Pool(cas), Intermediates: Pool(chain[1:])}); err == nil {
			break
		}
	}
	return err
}

// HolderName is in the certificates that SelfSigned makes.
const HolderName = "holder.sublet.internal"

// SelfSigned makes a key and its certificate for one direct connection, whose caller learns of it over the bus. So its
// dates need to say nothing, and suit any clock.
func SelfSigned() (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	self := &x509.Certificate{
		DNSNames: []string{HolderName}, NotBefore: time.Unix(0, 0), NotAfter: time.Now().Add(caLasts),
	}
	der, err := x509.CreateCertificate(rand.Reader, self, self, key.Public(), key)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}
