package busserver

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/nats-io/jwt/v2"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// lookAtMost is short, since a timer does not count the time that a machine sleeps.
const lookAtMost, renewWithin = time.Minute, 10 * time.Second

// certificate is the one that a server shows at present. Connections that are open outlast it.
type certificate struct {
	atomic.Pointer[tls.Certificate]
	site      *site
	key, file string
	hosts     []string
	lasts     time.Duration
	// looks asks for a look ahead of time. What it carries is closed after that look.
	looks chan chan struct{}
}

// keepCertificate keeps a certificate in dir good until ctx ends.
// After each renewal it calls reload, until that succeeds.
func (s *site) keepCertificate(
	ctx context.Context, dir string, hosts []string, reload func(context.Context) error,
) (*certificate, error) {
	c := &certificate{
		site: s, key: filepath.Join(dir, auth.ServerKeyFile), file: filepath.Join(dir, auth.ServerChainFile), hosts: hosts,
		lasts: cmp.Or(s.record.GetCertificateLasts().AsDuration(), pki.Lasts), looks: make(chan chan struct{}),
	}
	// A server that has joined starts with what it has: its own server may be what the registrar is waiting for.
	if c.load() != nil || s.authority != nil && c.due() {
		if err := c.renew(ctx); err != nil {
			return nil, fmt.Errorf("getting the server's certificate: %w", err)
		}
	}
	s.group.Go(func() error {
		c.keep(ctx, reload)
		return nil
	})
	return c, nil
}

func (c *certificate) keep(ctx context.Context, reload func(context.Context) error) {
	// Servers that were running may have a certificate from before this process started.
	for stale, pause := reload != nil, time.Second; ; pause = min(c.lasts/12, lookAtMost) {
		looked := make(chan struct{})
		select {
		case <-time.After(pause):
		case looked = <-c.looks:
		case <-ctx.Done():
			return
		}
		var err error
		if c.due() {
			err, stale = c.renew(ctx), reload != nil
		}
		if err == nil && stale {
			stale = reload(ctx) != nil
		}
		if err != nil && ctx.Err() == nil {
			c.site.Log.Warn("cannot renew the server's certificate yet", "ends", c.Load().Leaf.NotAfter, "error", err)
		}
		close(looked)
	}
}

// lookNow returns once a renewal has been tried, if one is due.
func (c *certificate) lookNow(ctx context.Context) {
	looked := make(chan struct{})
	select {
	case c.looks <- looked:
		<-looked
	case <-ctx.Done():
	}
}

// due also holds for a certificate that does not name its joined server, or a server that has since been revoked.
func (c *certificate) due() bool {
	leaf := c.Load().Leaf
	site, _ := c.site.Home.Site() // The next look may do better.
	named := pki.ServersIn(leaf)
	return pki.Due(leaf, c.hosts, c.lasts) || c.site.authority == nil && named.Own == "" ||
		len(named.Revoked) < len(site.GetRevokedServers())
}

func (c *certificate) load() error {
	pair, err := tls.LoadX509KeyPair(c.file, c.key)
	if err == nil {
		c.Store(&pair)
	}
	return err
}

func (c *certificate) renew(ctx context.Context) error {
	req, err := auth.CertificateRequest(c.key, c.hosts)
	if err != nil {
		return err
	}
	req.Lasts = durationpb.New(c.lasts)
	signed, err := c.sign(ctx, req)
	if err != nil {
		return err
	}
	if err := home.WriteFile(c.file, signed.GetChain()); err != nil {
		return err
	}
	return c.load()
}

func (c *certificate) sign(ctx context.Context, req *pb.CertificateRequest) (*pb.Certificate, error) {
	if authority := c.site.authority; authority != nil {
		return authority.Certify("", req)
	}
	id, err := auth.Stored(c.site.Home, auth.File(c.site.Home, pb.Role_ROLE_SERVER, ""))
	if err != nil {
		return nil, err
	}
	nc, err := bus.Connect(id)
	if err != nil {
		return nil, err
	}
	defer nc.Close()
	ctx, cancel := context.WithTimeout(ctx, renewWithin)
	defer cancel()
	signed, box := &pb.Certificate{}, seal.NewKey()
	req.BoxKey = box.Public()
	if req.Jwt, err = jwt.ParseDecoratedJWT(id.Credentials); err != nil {
		return nil, err
	}
	if err := bus.Request(ctx, nc, bus.API(id.Name, bus.Renew), req, signed); err != nil {
		return nil, fmt.Errorf("asking the fleet's first server: %w", err)
	}
	return signed, auth.StoreSeed(c.site.Home, signed, box)
}
