package auth

import (
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/nats-io/jwt/v2"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A server that joins gets signing keys of its own, and never the fleet's, so that revoking it leaves it nothing to
// sign with. The account's JWT names every such server in a tag, and lists the signing keys of those not revoked.

const serverTag, seedFile = "server:", "standby.seed"

var standbyRoles = []role{memberRole, userRole, invitationRole, fleet.Registrar}

// ErrServerRevoked is the answer to a revoked server's certificate.
var ErrServerRevoked = errors.New("that server has been revoked")

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

func serversOf(claims *jwt.AccountClaims) (servers []string) {
	if claims == nil {
		return nil
	}
	for _, tag := range claims.Tags {
		if server, ok := strings.CutPrefix(tag, serverTag); ok {
			servers = append(servers, strings.ToUpper(server))
		}
	}
	return servers
}

// RevokedServers lists the keys of the servers that an account's JWT has revoked. claims may be nil.
func RevokedServers(claims *jwt.AccountClaims) []string {
	return slices.DeleteFunc(serversOf(claims), func(server string) bool { return claims.Revocations[server] == 0 })
}

// Distrust has a home refuse these servers from now on.
func Distrust(h home.Home, servers []string) error {
	return h.EditSite(func(site *pb.Site) { site.RevokedServers = union(site.GetRevokedServers(), servers) })
}

// CheckServer refuses a revoked server's certificate, and learns of others from a good one's.
// The CA must have signed it.
func CheckServer(h home.Home, leaf *x509.Certificate) error {
	site, err := h.Site()
	if err != nil {
		return err
	}
	known := site.GetRevokedServers()
	if all := union(known, pki.ServersIn(leaf).Revoked); len(all) > len(known) {
		_ = Distrust(h, all) // A home that cannot be written can still connect.
	}
	return notRevoked(leaf, known)
}

func notRevoked(leaf *x509.Certificate, revoked []string) error {
	if slices.Contains(revoked, pki.ServersIn(leaf).Own) {
		return ErrServerRevoked
	}
	return nil
}

func (a *Authority) standby(server string) (*Authority, error) {
	seed, err := hkdf.Key(sha256.New, a.account.seed, nil, "sublet server "+server, 32)
	return &Authority{account: key{public: a.account.public, seed: seed}}, err
}

// Certify issues the certificate of a server, and with a box key its signing seed. server is its key, if it has joined.
func (a *Authority) Certify(server string, req *pb.CertificateRequest) (*pb.Certificate, error) {
	_, account, err := a.kept(accountFile)
	if err != nil {
		return nil, err
	}
	signed, err := a.CA.Sign(req, pki.Servers{Own: server, Revoked: RevokedServers(account)})
	if err != nil || server == "" {
		return signed, err
	}
	standby, err := a.standby(server)
	if err == nil {
		signed.SealedSeed, err = seal.To(req.GetBoxKey(), wrapperspb.Bytes(standby.account.seed))
	}
	return signed, err
}

// ServerKey returns the key of the server whose JWT this is, if it has that name and is not revoked.
func (a *Authority) ServerKey(name, token string) (string, error) {
	signer, errSigner := a.signer(serverRole)
	_, account, errAccount := a.kept(accountFile)
	if err := errors.Join(errSigner, errAccount); err != nil {
		return "", err
	}
	claims, err := jwt.DecodeUserClaims(token)
	if err != nil || claims.Issuer != signer.public || claims.Name != name ||
		account != nil && account.IsClaimRevoked(claims) {
		return "", fleet.Refuse(fleet.Forbidden, "%.80s has not shown its own JWT; upgrade sublet on that server", name)
	}
	return claims.Subject, nil
}

// StoreSeed keeps the signing seed that came with a certificate.
func StoreSeed(h home.Home, signed *pb.Certificate, box seal.Key) error {
	seed := &wrapperspb.BytesValue{}
	if err := box.Open(signed.GetSealedSeed(), seed); err != nil {
		return err
	}
	return home.WriteFile(h.Auth(seedFile), seed.GetValue())
}

// OpenStandby reads the keys of a server that has joined, and returns its registrar's identity too.
// They sign for members, users and invitations alone.
func OpenStandby(h home.Home) (*Authority, bus.Identity, error) {
	id := bus.Identity{Name: fleet.Registrar, Locator: homeLocator{h}}
	site, errSite := h.Site()
	seed, errSeed := os.ReadFile(h.Auth(seedFile))
	chain, errChain := os.ReadFile(h.Auth(ServerChainFile))
	if err := errors.Join(errSite, errSeed, errChain); err != nil {
		return nil, id, err
	}
	certificates := pki.Parse(chain)
	if len(certificates) == 0 {
		return nil, id, errors.New(h.Auth(ServerChainFile) + " is damaged")
	}
	a := &Authority{
		home: h, account: key{public: site.GetAccount(), seed: seed},
		CA: &pki.CA{Certificate: certificates[len(certificates)-1]},
	}
	var err error
	id.Credentials, err = a.mint(fleet.Registrar, fleet.Registrar)
	return a, id, err
}
