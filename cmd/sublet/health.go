package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/sublet/sublet/client"
)

const healthWithin = 2 * time.Second

// health answers a supervisor's probes: /healthz while the process lives, and /readyz while a leader answers.
func (s site) health(listener net.Listener) service {
	return func(ctx context.Context, ready func()) error {
		c, err := client.Connect(client.Options{Home: string(s.home)})
		if err != nil {
			return err
		}
		defer c.Close()
		mux := http.NewServeMux()
		mux.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) {})
		mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
			ctx, cancel := context.WithTimeout(r.Context(), healthWithin)
			defer cancel()
			if _, err := c.Status(ctx); err != nil {
				http.Error(w, "no leader answers", http.StatusServiceUnavailable)
			}
		})
		server := &http.Server{Handler: mux, ReadTimeout: healthWithin, IdleTimeout: time.Minute}
		defer context.AfterFunc(ctx, func() { _ = server.Close() })() // Serve reports what matters.
		ready()
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return fmt.Errorf("serving HTTP: %w", err)
		}
		return nil
	}
}
