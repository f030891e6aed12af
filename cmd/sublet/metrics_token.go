package main

import (
	"bytes"
	"crypto/rand"
	"crypto/subtle"
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/sublet/sublet/internal/caller"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/metrics-collector/dashboard"
)

const metricsTokenFile = "metrics.token"

// metricsToken is read for each request, so that a new one needs no restart. It is empty if there is none.
func metricsToken(path string) []byte {
	text, _ := os.ReadFile(path) // Then nobody is let in by it.
	return bytes.TrimSpace(text)
}

func makeMetricsToken(h home.Home) error {
	if len(metricsToken(h.Auth(metricsTokenFile))) > 0 {
		return nil
	}
	return home.WriteFile(h.Auth(metricsTokenFile), []byte(rand.Text()+"\n"))
}

// fromThisMachine reports whether a request has crossed no network. A proxy's come over loopback too, but are marked
// as forwarded, or are for the host that the browser asked for, or have been announced by --dashboard-url.
func (h *health) fromThisMachine(r *http.Request) bool {
	forwarded := h.proxied.Load() || r.Header.Get("Forwarded") != "" || r.Header.Get("X-Forwarded-For") != ""
	return dashboard.Loopback(r.RemoteAddr) && dashboard.Loopback(r.Host) && !forwarded
}

// fromOwnOrSystemAccount reports whether a request over loopback is from no other person who has an account here.
func fromOwnOrSystemAccount(r *http.Request) bool {
	uid, found := caller.UID(r.RemoteAddr, fmt.Sprint(r.Context().Value(http.LocalAddrContextKey)))
	return found && (uid == os.Getuid() || caller.IsSystem(uid))
}

func (h *health) hasToken(r *http.Request) bool {
	scheme, given, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	token := metricsToken(h.tokenFile)
	return len(token) > 0 && strings.EqualFold(scheme, "Bearer") && subtle.ConstantTimeCompare([]byte(given), token) == 1
}

// guardMetrics covers /metrics and all beneath it.
func (h *health) guardMetrics(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		admitted := !strings.HasPrefix(r.URL.Path, "/metrics") || h.hasToken(r) ||
			h.fromThisMachine(r) && fromOwnOrSystemAccount(r)
		if !admitted {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "from another machine, or another person's account, this takes a token; send that of auth/"+
				metricsTokenFile+" in this service's home as `Authorization: Bearer TOKEN`", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}
