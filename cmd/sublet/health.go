package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
)

const (
	healthWithin  = 2 * time.Second
	scrapesAtOnce = 2
	httpHelp      = "serve /healthz and /readyz on `HOST:PORT`; port 0 picks a free one"
)

// liveHeap is what the last collection left, in which a leak shows sooner than in the resident size.
var liveHeap = collectors.GoRuntimeMetricsRule{Matcher: regexp.MustCompile(`^/gc/heap/live:bytes$`)}

// health answers a supervisor's probes: /healthz once the process has started, and /readyz while it is of use.
type health struct {
	address string
	// mux is where services add their own routes.
	mux *http.ServeMux
	// tokenFile guards the metrics. proxied is set if requests from afar may arrive over loopback.
	tokenFile string
	proxied   atomic.Bool
	alive     atomic.Bool
	ready     atomic.Pointer[func(context.Context) error]
	// connected is nil in a process that only serves the bus.
	connected atomic.Pointer[func() bool]
}

func (h *health) follow(connected func() bool) { h.connected.Store(&connected) }

// onBus is the check of a service that runs alone.
func (h *health) onBus(context.Context) error {
	if connected := h.connected.Load(); connected != nil && !(*connected)() {
		return errors.New("the bus is out of reach")
	}
	return nil
}

func (h *health) becomeReady(check func(context.Context) error) { h.ready.Store(&check) }

// listen does nothing without an address.
func (h *health) listen(ctx context.Context, address string) (stop func(), err error) {
	if address == "" {
		return func() {}, nil
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, cli.Usage("--http: %v; give a free HOST:PORT, such as 127.0.0.1:8080", err)
	}
	h.address = listener.Addr().String()
	mux := h.mux
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if !h.alive.Load() {
			http.Error(w, "starting", http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), healthWithin)
		defer cancel()
		err := errors.New("starting")
		if check := h.ready.Load(); check != nil {
			err = (*check)(ctx)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	process := prometheus.NewRegistry()
	process.MustRegister(collectors.NewGoCollector(collectors.WithGoCollectorRuntimeMetrics(liveHeap)),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux.Handle("GET /metrics/process",
		promhttp.HandlerFor(process, promhttp.HandlerOpts{MaxRequestsInFlight: scrapesAtOnce}))
	server := &http.Server{Handler: h.guardMetrics(mux), ReadTimeout: healthWithin, IdleTimeout: time.Minute}
	// If it fails, so do the probes, which is what they are for.
	go func() { _ = server.Serve(listener) }()
	return func() { _ = server.Close() }, nil
}

func probeCommand() *cobra.Command {
	return &cobra.Command{
		Use: "probe URL", Short: "Exit 0 if a URL answers 200, for health checks in an image without curl", Hidden: true,
		Args: cli.Takes,
		RunE: func(cmd *cobra.Command, args []string) error {
			req, err := http.NewRequestWithContext(cmd.Context(), http.MethodGet, args[0], nil)
			if err != nil {
				return cli.Usage("%v", err)
			}
			// A proxy that Docker puts in the environment has no part in this.
			resp, err := (&http.Client{Timeout: 2 * healthWithin, Transport: &http.Transport{}}).Do(req)
			if err != nil {
				return err
			}
			if resp.StatusCode != http.StatusOK {
				err = fmt.Errorf("%s answers %s", args[0], resp.Status)
			}
			return errors.Join(err, resp.Body.Close())
		},
	}
}
