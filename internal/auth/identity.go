package auth

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nats-io/jwt/v2"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ErrNotEnrolled means that a home is part of a fleet, but not as the identity that was asked for.
var ErrNotEnrolled = errors.New("not enrolled")

const (
	memberPrefix, credsSuffix = "member-", ".creds"
	maxLearnt                 = 16
)

// AdminFile is the credentials file of the founding home's admin.
func AdminFile(h home.Home) string { return h.Auth("admin.creds") }

// File is where a home keeps the credentials that it enrolled for.
func File(h home.Home, r pb.Role, name string) string {
	if r == pb.Role_ROLE_MEMBER {
		return h.Auth(memberPrefix + name + credsSuffix)
	}
	return h.Auth(fleet.Word(r) + credsSuffix)
}

// UserFile is the credentials file with which commands in this home act.
func UserFile(h home.Home) string {
	if Founded(h) {
		return AdminFile(h)
	}
	return File(h, pb.Role_ROLE_USER, "")
}

// User returns the identity of the admin, or of whoever has logged in.
func User(h home.Home) (bus.Identity, error) { return Stored(h, UserFile(h)) }

// Stored returns the identity in a credentials file.
func Stored(h home.Home, path string) (bus.Identity, error) {
	credentials, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		site, err := h.Site()
		if err == nil {
			if err = ErrNoFleet; site.GetAccount() != "" && !Founded(h) {
				err = ErrNotEnrolled
			}
		}
		return bus.Identity{}, err
	}
	if err != nil {
		return bus.Identity{}, fmt.Errorf("%w; run this as the user who owns %s, or set %s to a home of your own",
			err, h, home.Env)
	}
	text, _ := jwt.ParseDecoratedJWT(credentials) // What is no JWT fails below.
	claims, err := jwt.DecodeUserClaims(text)
	if err != nil {
		return bus.Identity{}, fmt.Errorf("%s is damaged; remove it, and enrol again with a new token", path)
	}
	return bus.Identity{Name: claims.Name, Credentials: credentials, Locator: homeLocator{h}}, nil
}

// Members lists the members that have enrolled in a home.
func Members(h home.Home) []string {
	entries, _ := os.ReadDir(h.Auth("")) // A home that has joined nothing has none.
	var names []string
	for _, entry := range entries {
		if name, ok := strings.CutPrefix(entry.Name(), memberPrefix); ok && filepath.Ext(name) == credsSuffix {
			names = append(names, strings.TrimSuffix(name, credsSuffix))
		}
	}
	return names
}

// Issue returns the identity of a service or member: the one that it enrolled with or, in the founding home, a new one.
func Issue(h home.Home, name string) (bus.Identity, error) {
	r, file := role(name), h.Auth(name+credsSuffix)
	if fleet.CheckIdentityName(name) == nil {
		r, file = memberRole, File(h, pb.Role_ROLE_MEMBER, name)
	}
	id, err := Stored(h, file)
	if !errors.Is(err, ErrNoFleet) {
		return id, err
	}
	a, err := Open(h)
	if err != nil {
		return id, err
	}
	credentials, err := a.mint(r, name)
	return bus.Identity{Name: name, Credentials: credentials, Locator: homeLocator{h}}, err
}

// homeLocator reads the home at each dial, so that a bus which comes back elsewhere is found.
type homeLocator struct{ home home.Home }

func (l homeLocator) Addresses() ([]string, error) {
	site, err := l.home.Site()
	addresses := site.GetAddresses()
	for _, address := range site.GetLearnt() {
		if !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	return addresses, err
}

func (l homeLocator) Verify(chain []*x509.Certificate) error {
	site, err := l.home.Site()
	if err != nil {
		return err
	}
	text, err := os.ReadFile(l.home.CA())
	cas := pki.Parse(text)
	switch {
	case site.GetForeign() && (len(cas) > 0 || errors.Is(err, fs.ErrNotExist)):
		return pki.Verify(chain, cas, Hosts(site.GetAddresses()))
	case len(cas) == 0:
		return fmt.Errorf("%s is missing or damaged; copy it from another machine of the fleet", l.home.CA())
	}
	if err := pki.Verify(chain, cas, []string{pki.ServerName}); err != nil {
		return err
	}
	return CheckServer(l.home, chain[0])
}

// Learn keeps what it knew of a server that is away.
// An existing cluster's gossip is ignored, since its names are what we trust.
func (l homeLocator) Learn(addresses []string) {
	// If the home cannot be written, the addresses that it has still serve.
	_ = l.home.EditSite(func(site *pb.Site) {
		for _, address := range addresses {
			if !site.GetForeign() && !slices.Contains(site.GetLearnt(), address) &&
				!slices.Contains(site.GetAddresses(), address) {
				site.Learnt = append(site.Learnt[max(0, len(site.Learnt)-maxLearnt+1):], address)
			}
		}
	})
}

// Hosts takes the ports off addresses.
func Hosts(addresses []string) []string {
	hosts := slices.Clone(addresses)
	for i, address := range addresses {
		if host, _, err := net.SplitHostPort(address); err == nil {
			hosts[i] = host
		}
	}
	return hosts
}
