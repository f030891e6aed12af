// Package registrar signs for those whom the leader admits, and has the bus refuse those whom it revokes.
//
// It decides nothing. It runs beside the first server of the bus, in the one home that has the fleet's signing keys,
// so that those need not be copied to every leader. While it is away, the other servers enrol members and users.
package registrar

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	"github.com/sublet/sublet/internal/seal"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Config is how to run the registrar.
type Config struct {
	Home      home.Home
	Authority *auth.Authority
	Log       *slog.Logger
	// Ready is called once it answers.
	Ready func()
}

const (
	serviceName, about = "sublet-registrar", "signs for those who join a sublet fleet"

	askWithin = 5 * time.Second
	// enforceEvery covers an event that was missed, and a server that lost its disk.
	enforceEvery, enforceAgainAfter = 30 * time.Second, time.Second
)

type registrar struct {
	Config
	nc, system *nats.Conn
	pushing    sync.Mutex
	news       wake.Signal
}

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) (err error) {
	news := wake.New()
	r := &registrar{Config: cfg, news: news}
	id, errOwn := auth.Issue(cfg.Home, fleet.Registrar)
	system, errSystem := cfg.Authority.System()
	if err := errors.Join(errOwn, errSystem); err != nil {
		return err
	}
	if r.nc, err = bus.ConnectService(id, cfg.Log, nats.ReconnectHandler(func(*nats.Conn) { news.Raise() })); err != nil {
		return err
	}
	defer r.nc.Close()
	if r.system, err = bus.Connect(system, nats.RetryOnFailedConnect(true)); err != nil {
		return err
	}
	defer r.system.Close()
	if _, err := r.nc.Subscribe(bus.Event("identity.revoked"), func(*nats.Msg) { news.Raise() }); err != nil {
		return err
	}
	stop, err := bus.Serve(ctx, r.nc, serviceName, about, append(r.enrolment(),
		bus.Handle(bus.Renew, "for servers: renew a certificate", r.renew),
		bus.Handle(bus.Enforce, "have the bus refuse all that has been revoked",
			func(ctx context.Context, _ string, none *emptypb.Empty) (*emptypb.Empty, error) {
				return none, r.enforce(ctx)
			}),
	))
	if err != nil {
		return err
	}
	defer stop()
	cfg.Ready()
	for {
		pause := enforceEvery
		if err := r.enforce(ctx); err != nil {
			if pause = enforceAgainAfter; !errors.Is(err, bus.ErrNoAnswer) && ctx.Err() == nil {
				cfg.Log.Warn("cannot tell the bus what has been revoked", "error", err)
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-news:
		case <-time.After(pause):
		}
	}
}

func (r *registrar) enrolment() []bus.Endpoint {
	return []bus.Endpoint{
		bus.Handle(bus.Invite, "make a token", r.invite),
		bus.Handle(bus.Enrol, "for invitations: have a key signed", r.enrol),
	}
}

// ask stays silent while there is no leader, so that the caller asks again.
func (r *registrar) ask(ctx context.Context, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	err := try(ctx)
	if bus.Transient(err) {
		return bus.ErrNoAnswer
	}
	return err
}

func (r *registrar) write(ctx context.Context, verb string, req proto.Message) (*pb.WriteReply, error) {
	reply := &pb.WriteReply{}
	return reply, r.ask(ctx, func(ctx context.Context) error {
		return bus.Request(ctx, r.nc, bus.API(fleet.Registrar, verb), req, reply)
	})
}

func (r *registrar) invite(ctx context.Context, caller string, req *pb.InviteRequest) (*pb.InviteReply, error) {
	if req.Actor = caller; req.GetKey() == "" {
		req.Key = rand.Text()
	}
	// Receipts are kept by caller, and here that is the registrar for everyone.
	req.Key = caller + "/" + req.GetKey()
	reply, err := r.write(ctx, bus.Invitation, req)
	if err != nil {
		return nil, err
	}
	token, addresses, err := r.Authority.Token(reply.GetInvitation())
	note := reply.GetEffects()[0].GetNote()
	return &pb.InviteReply{Token: token, Invitation: reply.GetInvitation(), Addresses: addresses, Note: note}, err
}

func (r *registrar) enrol(ctx context.Context, invitation string, req *pb.EnrolRequest) (*pb.EnrolReply, error) {
	key, err := nkeys.FromPublicKey(req.GetPublicKey())
	if err != nil || !nkeys.IsValidPublicUserKey(req.GetPublicKey()) ||
		key.Verify(auth.Proof(invitation, req), req.GetProof()) != nil {
		return nil, fleet.Refuse(fleet.Invalid, "public_key must be a user's nkey, and proof its signature")
	}
	// A standby has no key with which to sign a server's certificate, and must not spend its token.
	if r.system == nil && req.GetCertificate() != nil {
		return nil, bus.ErrNoAnswer
	}
	admitted, err := r.write(ctx, bus.Admit,
		&pb.AdmitRequest{Invitation: invitation, Name: req.GetName(), PublicKey: req.GetPublicKey()})
	if err != nil {
		return nil, err
	}
	reply := &pb.EnrolReply{Identity: admitted.GetIdentity()}
	site, err := r.Home.Site()
	if err != nil {
		return nil, err
	}
	if !site.GetForeign() {
		reply.Ca = pki.Encode(r.Authority.CA.Certificate.Raw)
	}
	if reply.Jwt, err = r.Authority.Sign(reply.GetIdentity(), req.GetPublicKey()); err == nil &&
		reply.GetIdentity().GetRole() == pb.Role_ROLE_SERVER && req.GetCertificate() != nil {
		err = r.equipServer(req, reply)
	}
	return reply, err
}

func (r *registrar) equipServer(req *pb.EnrolRequest, reply *pb.EnrolReply) error {
	secrets, err := auth.SecretsKey(r.Home)
	if err != nil {
		return err
	}
	// The bus has yet to hear of the new server's signing keys.
	r.news.Raise()
	var errs [4]error
	req.Certificate.BoxKey = req.GetBoxKey()
	reply.LeaderJwt, errs[0] = r.Authority.SignLeader(req.GetPublicKey())
	reply.Claims, errs[1] = r.Authority.Claims()
	reply.Certificate, errs[2] = r.Authority.Certify(req.GetPublicKey(), req.GetCertificate())
	reply.SealedSecretsKey, errs[3] = seal.To(req.GetBoxKey(), wrapperspb.Bytes(secrets))
	return errors.Join(errs[:]...)
}

// renew needs no leader, which a bus whose certificates have run out could not have.
// Only servers may publish the request.
func (r *registrar) renew(_ context.Context, caller string, req *pb.CertificateRequest) (*pb.Certificate, error) {
	server, err := r.Authority.ServerKey(caller, req.GetJwt())
	if err != nil {
		return nil, err
	}
	return r.Authority.Certify(server, req)
}

func (r *registrar) enforce(ctx context.Context) error {
	return r.ask(ctx, func(ctx context.Context) error {
		revoked := &pb.RevokedKeys{}
		if err := bus.Request(ctx, r.nc, bus.API(fleet.Registrar, bus.Revoked), &emptypb.Empty{}, revoked); err != nil {
			return err
		}
		// Held through the push, or an older JWT could follow a newer one.
		r.pushing.Lock()
		defer r.pushing.Unlock()
		account, err := r.Authority.AccountJWT(revoked)
		if err != nil {
			return err
		}
		return auth.Push(ctx, r.system, account)
	})
}
