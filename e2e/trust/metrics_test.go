//go:build linux

package trust

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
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
