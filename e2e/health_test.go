//go:build linux

package e2e

import (
	"net/http"
	"regexp"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// probe returns the status with which a process answers at its --http address.
func probe(t *testing.T, p *harness.Process, path string) int {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet,
		regexp.MustCompile(`http://[\d.:]+`).FindString(p.Output())+path, nil)
	if err != nil {
		t.Fatal(err)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	return resp.StatusCode
}

func TestReadyOnlyWithALeader(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	up := f.Serve("up", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--without", "leader")
	if alive, ready := probe(t, up, "/healthz"), probe(t, up, "/readyz"); alive != http.StatusOK ||
		ready != http.StatusServiceUnavailable {
		t.Errorf("with no leader, /healthz gives %d and /readyz %d", alive, ready)
	}
	_, stderr, _ := f.Try("ps")
	contains(t, stderr, "sublet serve leader")
	f.Serve("serve", "leader")
	if ready := probe(t, up, "/readyz"); ready != http.StatusOK {
		t.Errorf("with a leader, /readyz gives %d", ready)
	}
}

func TestEveryServiceIsReadyOnlyOnTheBus(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	serve := func(name string) *harness.Process { return f.Serve("serve", name, "--http", "127.0.0.1:0") }
	bus, services := serve("bus"), map[string]*harness.Process{}
	for _, name := range []string{"leader", "metrics", "priority", "warmpool", "agent"} {
		services[name] = serve(name)
	}
	await := func(ready int) {
		for name, p := range services {
			f.Await(name+" to answer "+http.StatusText(ready), func() bool { return probe(t, p, "/readyz") == ready })
			if alive := probe(t, p, "/healthz"); alive != http.StatusOK {
				t.Errorf("/healthz of %s gives %d", name, alive)
			}
		}
	}
	await(http.StatusOK)
	bus.End(syscall.SIGTERM)
	await(http.StatusServiceUnavailable)
	services["bus"] = serve("bus")
	await(http.StatusOK)
}
