package main

import (
	"context"
	"log/slog"
	"net/http"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/cli/admin"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/signin"
)

const (
	usualHTTP  = "127.0.0.1:7420"
	upHTTPHelp = "serve the dashboard, /healthz and /readyz on `HOST:PORT`, or with '' not at all (default: " + usualHTTP +
		", or a free port if that is taken)"
)

func signInsFile(h home.Home) string { return h.Auth("lasting-sign-ins.json") }

// listenByDefault takes the port that wall screens are open at, or the usual one, so that bookmarks last, or else any.
func (s site) listenByDefault(ctx context.Context) (stop func(), err error) {
	addresses := []string{usualHTTP, "127.0.0.1:0"}
	watched, ok := strings.CutPrefix(signin.Watched(signInsFile(s.home)), "http://")
	if ok && dashboard.Loopback(watched) {
		addresses = append([]string{watched}, addresses...)
	}
	for _, address := range addresses {
		if stop, err = s.health.listen(ctx, address); err == nil {
			break
		}
	}
	return stop, err
}

// dashboardURL is the value of --dashboard-url.
type dashboardURL string

func (u *dashboardURL) String() string { return string(*u) }
func (u *dashboardURL) Type() string   { return "string" }

func (u *dashboardURL) Set(text string) error {
	checked, err := dashboard.CheckURL(text)
	*u = dashboardURL(checked)
	return err
}

func (u *dashboardURL) addTo(cmd *cobra.Command) {
	cmd.Flags().Var(u, "dashboard-url", "the `URL` by which browsers reach the dashboard through an HTTPS proxy or a "+
		"published port (default: that of --http, on loopback)")
}

// dashboardAt is where browsers reach this process's dashboard, or "".
func (s site) dashboardAt(given dashboardURL) string {
	if given != "" && s.health.address != "" {
		return string(given)
	}
	return dashboard.LocalURL(s.health.address)
}

// withDashboard serves the dashboard for as long as the collector runs.
// It starts once that is ready, and so is known to be the only one.
func (s site) withDashboard(collector service, given dashboardURL) service {
	s.health.proxied.Store(strings.HasPrefix(string(given), "https:"))
	return func(parent context.Context, ready func()) error {
		var running sync.WaitGroup
		defer running.Wait()
		ctx, stop := context.WithCancel(parent)
		defer stop()
		log := s.log.With("service", "dashboard")
		return collector(ctx, func() {
			d := dashboard.New(dashboard.Config{
				URL: s.dashboardAt(given), SignInsFile: signInsFile(s.home), Log: log,
				Connect: func(user string) (*client.Client, error) { return client.ConnectFor(string(s.home), user) },
			}, s.health.mux)
			answer := s.as(fleet.Dashboard,
				func(ctx context.Context, id bus.Identity, _ func()) error { return d.Answer(ctx, id) })
			running.Go(func() { d.Run(ctx) })
			running.Go(func() {
				if err := answer(ctx, func() {}); err != nil {
					log.Warn("cannot give out sign-in links; `sublet dashboard --here` needs none", "error", err)
				}
			})
			ready()
		})
	}
}

// serveHere serves a dashboard that has only this home's credentials. All that crosses the network is then on the bus,
// under its TLS.
func serveHere(ctx context.Context, user string, readOnly bool, show func(*pb.SignInLink) error) error {
	h := &health{mux: http.NewServeMux()}
	stop, err := h.listen(ctx, "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer stop()
	d := dashboard.New(dashboard.Config{
		URL: dashboard.LocalURL(h.address), Log: slog.Default(),
		Connect: func(string) (*client.Client, error) { return client.Connect(client.Options{}) },
	}, h.mux)
	link, err := d.Link(ctx, user, &pb.SignInRequest{ReadOnly: readOnly})
	if err == nil {
		err = show(link)
	}
	if err == nil {
		d.Run(ctx)
	}
	return err
}

func dashboardCommand() *cobra.Command {
	return admin.DashboardCommand(serveHere, func() bool {
		h, err := home.At("")
		return err == nil && auth.Founded(h)
	})
}
