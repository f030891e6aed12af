package auth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const enrolWithin = 20 * time.Second

// Proof is what an enrolling key signs.
func Proof(invitation string, req *pb.EnrolRequest) []byte {
	return slices.Concat([]byte(invitation), req.GetBoxKey(), req.GetCertificate().GetPublicKey())
}

// SpentIn returns the name that a token has enrolled in a home, or "" if it has not or that identity has left.
func (t *Token) SpentIn(h home.Home) string {
	name, _ := os.ReadFile(h.Auth(t.claims.Name)) // It has not been used here.
	if id, err := Stored(h, File(h, t.GetRole(), string(name))); err != nil || id.Name != string(name) {
		return ""
	}
	return string(name)
}

// Enrol spends a token on a key that is made here and never sent. name counts only if the token has none.
func Enrol(ctx context.Context, h home.Home, t *Token, name string) (*pb.Identity, error) {
	site, err := h.Site()
	switch {
	case err != nil:
		return nil, err
	case site.GetAccount() != "" && site.GetAccount() != t.Account():
		return nil, fmt.Errorf("%s belongs to another fleet than the token's; set %s to a new directory for this one",
			h, home.Env)
	case Founded(h) && t.GetRole() != pb.Role_ROLE_MEMBER:
		return nil, fmt.Errorf("%s is the fleet's own home, where you are its admin; "+
			"to be another %s here, set %s to a new directory", h, fleet.Word(t.GetRole()), home.Env)
	}
	if err := os.MkdirAll(h.Auth(""), 0o700); err != nil {
		return nil, fmt.Errorf("%w; set %s to a directory that you can write to", err, home.Env)
	}
	// The key is on disk before the token is spent, so that an enrolment which is broken off can be made again.
	pending := h.Auth(t.claims.Name + ".seed")
	own, err := keyIn(pending, nkeys.CreateUser)
	if err != nil {
		return nil, err
	}
	box, req := seal.NewKey(), &pb.EnrolRequest{Name: name, PublicKey: own.public}
	if t.GetRole() == pb.Role_ROLE_SERVER {
		if req.Certificate, err = CertificateRequest(h.Auth(ServerKeyFile), nil); err != nil {
			return nil, err
		}
		req.BoxKey = box.Public()
	}
	if req.Proof, err = own.Sign(Proof(t.claims.Name, req)); err != nil {
		return nil, err
	}
	reply, err := t.ask(ctx, req)
	if err != nil {
		return nil, err
	}
	if err := t.store(h, reply, own, box); err != nil {
		return nil, fmt.Errorf("%w; mend that and run the same command again", err)
	}
	return reply.GetIdentity(), os.Remove(pending)
}

func (t *Token) ask(ctx context.Context, req *pb.EnrolRequest) (*pb.EnrolReply, error) {
	where := strings.Join(t.GetAddresses(), ", ")
	nc, err := bus.Connect(t.identity(), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	expires := time.Unix(t.claims.Expires, 0)
	switch {
	case bus.Refused(err) && !time.Now().Before(expires):
		return nil, fmt.Errorf("the token expired at %s; ask an admin for a new one", expires.Format(time.DateTime))
	case bus.Refused(err):
		return nil, errors.New("the bus refuses the token, which has expired or was altered; ask an admin for a new one")
	case errors.Is(err, nats.ErrTLS) || errors.Is(err, nats.ErrSecureConnWanted):
		return nil, fmt.Errorf("the server at %s is not the token's fleet (%w), so the token was not shown to it; "+
			"check this machine's clock, and ask an admin for a new token", where, err)
	case err != nil:
		return nil, fmt.Errorf("cannot reach the bus at %s (%w); "+
			"check that it runs with an --advertise that this machine can reach, and that no firewall is in the way", where, err)
	}
	defer nc.Close()
	asking, cancel := context.WithTimeout(ctx, enrolWithin)
	defer cancel()
	reply := &pb.EnrolReply{}
	if err = bus.Call(asking, nc, bus.API(t.claims.Name, bus.Enrol), req, reply); bus.Transient(err) {
		err = cmp.Or(ctx.Err(), errors.New("nobody answers: enrolling needs a leader, "+
			"and `sublet up` or `sublet serve bus` in the fleet's own home, for which another server of the bus can "+
			"stand in unless this is a server's token; the token is still good"))
	}
	return reply, err
}

// store writes the credentials last, since they are what says that the home has enrolled.
func (t *Token) store(h home.Home, reply *pb.EnrolReply, own key, box seal.Key) error {
	identity := reply.GetIdentity()
	if err := fleet.CheckIdentityName(identity.GetName()); err != nil {
		return err
	}
	if identity.GetRole() == pb.Role_ROLE_SERVER {
		if err := storeServer(h, reply, own, box); err != nil {
			return err
		}
	}
	if !Founded(h) {
		if ca := append(pki.Encode(t.GetCas()...), reply.GetCa()...); len(ca) > 0 {
			if err := home.WriteFile(h.CA(), ca); err != nil {
				return err
			}
		}
		err := h.EditSite(func(site *pb.Site) {
			site.Addresses, site.Foreign, site.Account = t.GetAddresses(), len(t.GetPin()) == 0, t.Account()
			site.RevokedServers = union(site.GetRevokedServers(), t.GetRevokedServers())
		})
		if err != nil {
			return err
		}
	}
	if err := home.WriteFile(h.Auth(t.claims.Name), []byte(fleet.IdentityID(identity))); err != nil {
		return err
	}
	return writeCredentials(File(h, identity.GetRole(), identity.GetName()), reply.GetJwt(), own)
}

// The files of a server's certificate, and of the claims that a server which has joined starts from.
const (
	ServerKeyFile   = "server.key"
	ServerChainFile = "server.pem"
	claimsFile      = "claims.json"
)

func storeServer(h home.Home, reply *pb.EnrolReply, own key, box seal.Key) error {
	secret := &wrapperspb.BytesValue{}
	if err := box.Open(reply.GetSealedSecretsKey(), secret); err != nil {
		return err
	}
	claims, err := bus.Encode(reply.GetClaims())
	return errors.Join(err, home.WriteFile(h.Auth(secretsKey), secret.GetValue()),
		home.WriteFile(h.Auth(claimsFile), claims),
		StoreSeed(h, reply.GetCertificate(), box), home.WriteFile(h.Auth(ServerChainFile), reply.GetCertificate().GetChain()),
		writeCredentials(h.Auth(fleet.Leader+credsSuffix), reply.GetLeaderJwt(), own))
}

// JoinedClaims returns the claims that a server was given when it enrolled.
func JoinedClaims(h home.Home) (*pb.Claims, error) {
	claims := &pb.Claims{}
	text, err := os.ReadFile(h.Auth(claimsFile))
	return claims, errors.Join(err, bus.Decode(text, claims))
}

// CertificateRequest asks for a certificate for the key in a file, which it makes if there is none.
func CertificateRequest(keyFile string, hosts []string) (*pb.CertificateRequest, error) {
	key, err := pki.Key(keyFile)
	if err != nil {
		return nil, err
	}
	return pki.Request(key, hosts)
}

func writeCredentials(path, token string, own key) error {
	credentials, err := jwt.FormatUserConfig(token, own.seed)
	if err != nil {
		return err
	}
	return home.WriteFile(path, credentials)
}
