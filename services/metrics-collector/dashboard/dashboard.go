// Package dashboard shows a fleet in a browser.
//
// It holds no rule on who may see or do what.
// It asks the API in the name of whoever has signed in, and draws the answers. Only the members and the fleet's totals,
// which are the same for everyone, are asked for under its own name and shared.
package dashboard

import (
	"context"
	"log/slog"
	"net/http"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/pages"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/signin"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const tidyEvery = time.Minute

// Config is how to run a dashboard.
type Config struct {
	// Connect makes a client that asks in a user's name, or in the dashboard's own.
	Connect func(user string) (*client.Client, error)
	// URL is where browsers reach it, and has passed CheckURL. It is empty if they cannot do so safely.
	URL string
	// SignInsFile is where lasting sign-ins outlast a restart. With none, they do not.
	SignInsFile string
	Log         *slog.Logger
}

// Dashboard serves the pages, and keeps the sign-ins.
type Dashboard struct {
	Config
	signIns *signin.Store
	viewers *viewer.Pool
}

// New adds a dashboard's routes to mux. Run must follow.
func New(cfg Config, mux *http.ServeMux) *Dashboard {
	d := &Dashboard{Config: cfg, signIns: signin.Open(cfg.SignInsFile, cfg.URL, cfg.Log)}
	d.viewers = viewer.NewPool(cfg.Connect)
	handle := func(pattern string, handler http.HandlerFunc) { mux.Handle(pattern, d.guard(handler)) }
	for pattern, draw := range pages.ByPattern {
		handle("GET "+pattern, serveShell)
		handle("GET /live"+pattern, d.live(draw))
	}
	for name, act := range actions {
		handle("POST /do/"+name, d.act(act))
	}
	handle("GET /static/{file}", serveStatic)
	handle("POST /do/signin", d.signIn)
	handle("POST /do/signout", d.signOut)
	return d
}

// Run lets go of what nobody has looked at lately, and of everything once ctx ends.
func (d *Dashboard) Run(ctx context.Context) {
	for bus.Pause(ctx, tidyEvery) {
		d.viewers.DropIdle()
		d.signIns.DropExpired()
		d.signIns.Save()
	}
	d.viewers.Close()
}

// Link makes a sign-in link. Whoever calls it vouches for the user's name.
func (d *Dashboard) Link(ctx context.Context, user string, req *pb.SignInRequest) (*pb.SignInLink, error) {
	if d.URL == "" {
		return nil, fleet.Refuse(fleet.Conflict,
			"the metrics service offers no dashboard, since it has neither --http on loopback nor --dashboard-url; "+
				"`sublet dashboard --here` serves one on this machine")
	}
	if req.GetLasting() && !req.GetReadOnly() {
		return nil, fleet.Refuse(fleet.Invalid, "only a read-only sign-in may outlast a restart; ask for read_only too")
	}
	c, err := d.Connect(user)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	caller, err := c.WhoAmI(ctx)
	if err != nil {
		return nil, err
	}
	// A browser sends the fragment to nobody, so neither a proxy's log nor a chat's preview can spend the code.
	code, expires := d.signIns.NewCode(signin.Grant{
		Person: signin.PersonOf(caller), ReadOnly: req.GetReadOnly(), Lasting: req.GetLasting(),
	})
	return &pb.SignInLink{Url: d.URL + "/#signin=" + code, ExpiresAt: expires}, nil
}

// Answer gives links to the users who ask over the bus, until ctx ends.
func (d *Dashboard) Answer(ctx context.Context, id bus.Identity) error {
	nc, err := bus.ConnectService(id, slog.New(slog.DiscardHandler)) // The collector tells of trouble with the bus.
	if err != nil {
		return err
	}
	defer nc.Close()
	stop, err := bus.Serve(ctx, nc, "sublet-dashboard", "shows the fleet in a browser", []bus.Endpoint{
		bus.Handle(bus.SignIn, "make a sign-in link", d.Link),
	})
	if err != nil {
		return err
	}
	defer stop()
	<-ctx.Done()
	return nil
}
