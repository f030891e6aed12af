// Package busserver gives a fleet its bus: an embedded nats-server, the configuration of official ones,
// or an account on an existing cluster. In the fleet's own home it also makes the keys and the stores.
package busserver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// FirstServer is the name of the embedded server in the fleet's own home.
const FirstServer = "sublet"

// Config is how to run the bus.
type Config struct {
	Home home.Home
	// Change holds what is to differ from the last run in this home. It must have passed Check.
	Change *pb.ServerRecord
	Log    *slog.Logger
	// Started is called once servers can be started or reached.
	Started func()
	// Registrar runs from then on in the fleet's own home, and may be nil. It cannot wait for the stores:
	// those need the other servers, which may first need their certificates renewed.
	Registrar func(ctx context.Context, authority *auth.Authority, ready func()) error
	// Standby runs in its place on a server that has joined, and may be nil.
	Standby func(ctx context.Context) error
	// Ready is called once the stores exist and the registrar answers.
	Ready func()
}

// site is one run of the bus.
type site struct {
	Config
	record *pb.ServerRecord
	// authority is nil for a server that has joined.
	authority *auth.Authority
	name      string
	// alone is set for an existing "cluster" of one server.
	alone bool
	group *errgroup.Group
}

// Run serves until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	s := &site{Config: cfg, name: FirstServer}
	joined, err := auth.Stored(cfg.Home, auth.File(cfg.Home, pb.Role_ROLE_SERVER, ""))
	if errors.Is(err, auth.ErrNotEnrolled) {
		return fmt.Errorf("%s has joined a fleet whose bus is elsewhere; "+
			"lend with `sublet serve agent`, or set %s to start another fleet", cfg.Home, home.Env)
	}
	if err != nil && !errors.Is(err, auth.ErrNoFleet) {
		return err
	}
	lock, err := home.Lock(cfg.Home.Store(""), "bus")
	if errors.Is(err, home.ErrLocked) {
		return fmt.Errorf("a fleet is already running in %s; see it with `sublet status`, or set %s for another",
			cfg.Home, home.Env)
	}
	if err != nil {
		return err
	}
	defer lock.Close()
	if s.record, err = Merged(cfg.Home, cfg.Change, joined.Name != ""); err != nil {
		return err
	}
	if joined.Name != "" {
		s.name = joined.Name
	} else if s.authority, err = auth.Establish(cfg.Home); err != nil {
		return err
	}

	running, stop := context.WithCancel(ctx)
	s.group, running = errgroup.WithContext(running)
	err = s.serve(running)
	stop()
	if failure := s.group.Wait(); failure != nil {
		return failure
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (s *site) serve(ctx context.Context) error {
	start := s.embed
	if len(s.record.GetExisting()) > 0 {
		start = s.useExisting
	} else if s.record.GetConfigDir() != "" {
		start = s.configureOfficial
	}
	if err := start(ctx); err != nil {
		return err
	}
	s.Started()
	if s.authority != nil {
		s.startRegistrar(ctx)
		if err := s.prepareStores(ctx); err != nil {
			return err
		}
	} else if s.Standby != nil {
		s.group.Go(func() error { return s.Standby(ctx) })
	}
	if err := s.remember(); err != nil {
		return err
	}
	if ctx.Err() == nil {
		s.Ready()
	}
	<-ctx.Done()
	return nil
}

func (s *site) startRegistrar(ctx context.Context) {
	if s.Registrar == nil {
		return
	}
	starting, ready := context.WithCancel(ctx)
	defer ready()
	s.group.Go(func() error { return s.Registrar(ctx, s.authority, ready) })
	<-starting.Done()
}

// publish tells the home's other processes where the bus is.
// A server that has joined keeps the addresses that it was given.
func (s *site) publish(dial, advertised []string, ca []byte, plain bool) error {
	if s.authority == nil {
		return s.Home.EditSite(func(site *pb.Site) {
			site.Learnt = append(slices.DeleteFunc(site.Learnt, func(address string) bool {
				return address == dial[0]
			}), dial[0])
			site.Advertised = advertised
		})
	}
	write := func() error { return os.RemoveAll(s.Home.CA()) }
	if len(ca) > 0 {
		write = func() error { return home.WriteFile(s.Home.CA(), ca) }
	}
	if err := write(); err != nil {
		return err
	}
	return s.Home.EditSite(func(site *pb.Site) {
		site.Addresses, site.Advertised, site.Plain = dial, advertised, plain
		if site.Account, site.Foreign = s.authority.Account(), len(s.record.GetExisting()) > 0; site.GetForeign() {
			site.Learnt = nil
		}
	})
}

func (s *site) ownCA() []byte {
	if s.authority == nil {
		return nil
	}
	return pki.Encode(s.authority.CA.Certificate.Raw)
}

func (s *site) claims() (*pb.Claims, error) {
	if s.authority == nil {
		return auth.JoinedClaims(s.Home)
	}
	return s.authority.Claims()
}
