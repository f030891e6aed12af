//go:build linux

package trust

import (
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
)

// e2e/network has the same from another machine. Here a request comes as it would through a proxy.
func TestMetricsTakeATokenOffLoopback(t *testing.T) {
	proxied := []string{"--dashboard-url", "https://sublet.example.org"}
	for name, flags := range map[string][]string{"direct": nil, "proxied": proxied} {
		f := newHome(t)
		f.Serve("serve", "bus")
		service := f.Serve(append([]string{"serve", "metrics", "--http", "127.0.0.1:0"}, flags...)...)
		near := visitor{t, regexp.MustCompile(`http://127[\d.:]+`).FindString(service.Output()), http.Header{}}
		token, err := os.ReadFile(filepath.Join(f.Home, "auth", "metrics.token"))
		must(t, err)
		answers := func(v visitor, path string) bool {
			resp := v.request(http.MethodGet, path, "")
			must(t, resp.Body.Close())
			return resp.StatusCode == http.StatusOK
		}
		afar := []visitor{near.with("Host", "sublet.example.org"), near.with("X-Forwarded-For", "192.0.2.1")}
		if flags != nil {
			afar = []visitor{near}
		} else if !answers(near, "/metrics") {
			t.Error("loopback is refused")
		}
		for _, v := range afar {
			for _, path := range []string{"/metrics", "/metrics/process"} {
				for _, wrong := range []string{"", "Bearer", "Bearer guess"} {
					if answers(v.with("Authorization", wrong), path) {
						breach(t, "%s: %s answers %v with the token %q", name, path, v.header, wrong)
					}
				}
				if !answers(v.with("Authorization", "Bearer "+strings.TrimSpace(string(token))), path) {
					t.Errorf("%s: %s refuses its token", name, path)
				}
			}
			if !answers(v, "/healthz") {
				t.Errorf("%s: a probe is refused", name)
			}
		}
	}
}

func TestMetricsTakeATokenFromAnotherPersonsAccount(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a socket to another account")
	}
	f := newHome(t)
	f.Serve("serve", "bus")
	service := f.Serve("serve", "metrics", "--http", "127.0.0.1:0")
	address := regexp.MustCompile(`http://127[\d.:]+`).FindString(service.Output())
	token, err := os.ReadFile(filepath.Join(f.Home, "auth", "metrics.token"))
	must(t, err)
	status := func(uid int, token string) int {
		dialer := net.Dialer{Control: func(_, _ string, socket syscall.RawConn) (err error) {
			errControl := socket.Control(func(fd uintptr) { err = syscall.Fchown(int(fd), uid, uid) })
			return errors.Join(err, errControl)
		}}
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, address+"/metrics", nil)
		must(t, err)
		req.Header.Set("Authorization", "Bearer "+token)
		resp, err := (&http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}).RoundTrip(req)
		must(t, err)
		must(t, resp.Body.Close())
		return resp.StatusCode
	}
	const system, person = 117, 4242
	if got := status(person, ""); got != http.StatusUnauthorized {
		breach(t, "another person's account gets %d without a token", got)
	}
	if got := status(person, strings.TrimSpace(string(token))); got != http.StatusOK {
		t.Errorf("another person's account gets %d with the token", got)
	}
	if got := status(system, ""); got != http.StatusOK {
		t.Errorf("a system account gets %d", got)
	}
}
