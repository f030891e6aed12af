package warmpool

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/net/netutil"

	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	// A job's event is some tens of kilobytes.
	maxDeliveryBytes = 1 << 20
	maxHeaderBytes   = 32 << 10
	maxConnections   = 64
	// deliverWithin is how long GitHub itself waits.
	deliverWithin = 10 * time.Second
)

// webhookSecret lets events through to one source, and no other.
type webhookSecret struct {
	source *source
	value  []byte
}

func (s *service) listen(ctx context.Context) (stop func(), err error) {
	if s.Webhook == "" {
		return func() {}, nil
	}
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", s.Webhook)
	if err != nil {
		return nil, fmt.Errorf("cannot listen for the webhook: %w; choose another address with --webhook", err)
	}
	server := &http.Server{
		Handler: http.HandlerFunc(s.deliver), ReadTimeout: deliverWithin, WriteTimeout: deliverWithin,
		MaxHeaderBytes: maxHeaderBytes,
		BaseContext:    func(net.Listener) context.Context { return ctx },
		ErrorLog:       slog.NewLogLogger(s.Log.Handler(), slog.LevelDebug),
	}
	go func() { _ = server.Serve(netutil.LimitListener(listener, maxConnections)) }() // It ends when it is closed.
	s.Log.Info("taking GitHub's events", "url", "http://"+listener.Addr().String())
	return func() { _ = server.Close() }, nil // Polling makes up for a delivery that is cut off.
}

func (s *service) deliver(w http.ResponseWriter, req *http.Request) {
	if req.Method != http.MethodPost {
		http.Error(w, "this address takes only GitHub's webhook events, by POST", http.StatusMethodNotAllowed)
		return
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, req.Body, maxDeliveryBytes))
	if _, large := errors.AsType[*http.MaxBytesError](err); large {
		http.Error(w, "the event is over 1 MiB; have the webhook send only workflow_job", http.StatusRequestEntityTooLarge)
		return
	}
	delivery := actions.Delivery{Header: req.Header, Body: body}
	var sources []*source
	for _, secret := range s.public.Load().secrets {
		if err == nil && delivery.SignedWith(secret.value) {
			sources = append(sources, secret.source)
		}
	}
	if len(sources) == 0 {
		http.Error(w, "the signature matches no pool's webhook_secret; give the webhook the same secret",
			http.StatusUnauthorized)
		return
	}
	job, err := delivery.Job()
	if err != nil {
		http.Error(w, fmt.Sprintf("this is no workflow_job event: %.200v", err), http.StatusBadRequest)
		return
	}
	s.post(req.Context(), func() {
		for _, src := range sources {
			if src.webhookAt = time.Now(); job != nil {
				src.see(*job)
			}
		}
	})
	w.WriteHeader(http.StatusNoContent)
}
