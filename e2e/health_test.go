//go:build linux

package e2e

import (
	"net/http"
	"regexp"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestReadyOnlyWithALeader(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Serve("up", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--without", "leader")
	get := func(path string) int {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, regexp.MustCompile(`http://\S+`).FindString(up.Output())+path, nil)
		f.Must(err)
		resp, err := http.DefaultClient.Do(req)
		f.Must(err)
		f.Must(resp.Body.Close())
		return resp.StatusCode
	}
	if alive, ready := get("/healthz"), get("/readyz"); alive != http.StatusOK || ready != http.StatusServiceUnavailable {
		t.Errorf("with no leader, /healthz gives %d and /readyz %d", alive, ready)
	}
	_, stderr, _ := f.Try("ps")
	contains(t, stderr, "sublet serve leader")
	f.Serve("serve", "leader")
	if ready := get("/readyz"); ready != http.StatusOK {
		t.Errorf("with a leader, /readyz gives %d", ready)
	}
}
