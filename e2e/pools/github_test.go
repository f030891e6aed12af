//go:build linux

package pools

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestWrongTokenAndMissingOrPublicRepository(t *testing.T) {
	l := newLab(t, github.Options{})
	l.hub.SetPublic("lab/open", true)
	l.secret("OTHER", "expired")
	l.apply("ci", "credential: OTHER")
	l.apply("missing", "repository: lab/typo")
	l.apply("open", "repository: lab/open")
	private, public := l.hub.Run(repository, "CI", jobs(1)), l.hub.Run("lab/open", "CI", jobs(1))
	l.awaitProblem("ci", "401")
	l.awaitProblem("missing", "404")
	if open := l.awaitPolls("open"); open.GetQueued() != 1 || len(open.GetRunners()) > 0 {
		t.Errorf("the public repository's pool is %v", open)
	}
	contains(t, l.Run("pools"), "ci: GitHub refuses the credential in the secret OTHER (401 Bad credentials); "+
		"replace it with `sublet secret set OTHER`",
		"missing: cannot read the repository lab/typo: it does not exist", "open: lab/open is public", "allow_public: true")
	if configs := l.hub.Configs(); len(configs) > 0 {
		t.Errorf("%d runners were registered", len(configs))
	}

	l.secret("OTHER", github.Token)
	l.apply("open", "repository: lab/open", "allow_public: true")
	l.awaitSuccess(private)
	l.awaitSuccess(public)
	l.awaitCalm("open", 0, 0)

	// Turning public is noticed before the next runner is registered.
	l.awaitCalm("ci", 0, 0)
	l.hub.SetPublic(repository, true)
	stranger := l.hub.Run(repository, "CI", jobs(1))
	l.awaitProblem("ci", "^lab/code is public")
	if job := l.hub.Jobs(stranger)[0]; job.Status != "queued" || len(l.hub.Configs()) != 2 {
		t.Errorf("the job is %+v, and %d runners were registered", job, len(l.hub.Configs()))
	}
}

func TestLimitsAndOutagesStopNoJob(t *testing.T) {
	l := newLab(t, github.Options{})
	l.apply("ci", "warm: 1")
	run := l.hub.Run(repository, "CI", held(1), jobs(2))
	l.awaitBegun(run, 1)
	l.awaitCalm("ci", 1, 1)
	for _, c := range []struct {
		status  int
		header  func() map[string]string
		problem string
	}{
		{http.StatusTooManyRequests, func() map[string]string { return map[string]string{"Retry-After": "1"} }, "rate limit"},
		{http.StatusForbidden, func() map[string]string {
			return map[string]string{"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": fmt.Sprint(time.Now().Unix() + 1)}
		}, "rate limit"},
		{http.StatusBadGateway, func() map[string]string { return nil }, `is failing \(502`},
		{http.StatusUnauthorized, func() map[string]string { return nil }, "refuses the credential"},
	} {
		l.hub.Fail(&github.Fault{Status: c.status, Message: http.StatusText(c.status), Header: c.header()})
		l.awaitProblem("ci", c.problem)
		l.hub.Fail(nil)
		l.awaitCalm("ci", 1, 1)
	}
	if n := len(l.hub.Configs()); n != 2 {
		t.Errorf("%d runners were registered, want the same two throughout", n)
	}
	l.hub.Release(run)
	l.awaitSuccess(run)
	if counts := l.hub.Counts(); counts.Reruns > 0 || counts.Abandoned > 0 {
		t.Errorf("GitHub has seen %+v", counts)
	}
}

func TestOrganisationWithAnApp(t *testing.T) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		t.Fatal(err)
	}
	l := newLab(t, github.Options{AppKey: &key.PublicKey, PageSize: 2})
	l.secret("APP", github.AppID+"\n"+string(pem.EncodeToMemory(&pem.Block{
		Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key),
	})))
	l.hub.SetPublic("lab/open", true)
	l.hub.SetPublic("lab/paper", false)
	l.hub.AdmitPublic(true)
	l.apply("ci", "repository: lab", "credential: APP")
	l.awaitProblem("ci", "runner group 1 of lab admits public repositories")

	l.hub.AdmitPublic(false)
	stranger, unfit :=
		l.hub.Run("lab/open", "CI", jobs(1)), l.hub.Run(repository, "CI", github.Stage{Jobs: 1, Labels: []string{"windows"}})
	l.awaitSuccess(l.hub.Run("lab/paper", "CI", jobs(1)))
	l.hub.RevokeAppTokens()
	l.awaitSuccess(l.hub.Run(repository, "CI", jobs(1)))
	l.awaitCalm("ci", 0, 0)
	if l.hub.Jobs(stranger)[0].Status != "queued" || l.hub.Jobs(unfit)[0].Status != "queued" || len(l.hub.Configs()) != 2 {
		t.Errorf("%d runners were registered, for %+v and %+v too",
			len(l.hub.Configs()), l.hub.Jobs(stranger), l.hub.Jobs(unfit))
	}
}

func TestWebhookTakesOnlySignedEventsOfItsRepository(t *testing.T) {
	l := newLab(t, github.Options{})
	// Its runners fit nowhere, so a job that gets through stays queued.
	l.apply("ci", "needs: {cpu: 4096}")
	l.awaitPolls("ci")
	event := func(id int, repository string) string {
		return fmt.Sprintf(`{"action": "queued", "repository": {"full_name": %q}, "workflow_job": {"id": %d, "run_id": 1, "status": "queued", "labels": ["gpu"]}}`, repository, id)
	}
	for _, c := range []struct {
		secret, event, body string
		status              int
	}{
		{"another secret", "workflow_job", event(1, repository), http.StatusUnauthorized},
		{"", "workflow_job", event(2, repository), http.StatusUnauthorized},
		{hookSecret, "workflow_job", event(3, repository) + strings.Repeat(" ", 1<<20), http.StatusRequestEntityTooLarge},
		{hookSecret, "workflow_job", "{", http.StatusBadRequest},
		{hookSecret, "ping", "{}", http.StatusNoContent},
		{hookSecret, "workflow_job", event(4, "lab/other"), http.StatusNoContent},
		{hookSecret, "workflow_job", event(5, "Lab/Code"), http.StatusNoContent},
	} {
		if status, err := github.Deliver(l.webhook, c.secret, c.event, []byte(c.body)); status != c.status {
			t.Errorf("%.150s signed with %q got %d (%v), want %d", c.body, c.secret, status, err, c.status)
		}
	}
	if pool := l.await("ci", "to have a job",
		func(p *pb.PoolView) bool { return p.GetQueued() > 0 }); pool.GetQueued() != 1 {
		t.Errorf("%d jobs are queued", pool.GetQueued())
	}
	l.awaitProblem("ci", "the leader starts no runner|waits")
}

func TestUsersSeeOnlyTheirOwnPools(t *testing.T) {
	l := newLab(t, github.Options{})
	l.apply("ci")
	user := harness.New(t)
	user.Run("login", strings.TrimSpace(l.Run("invite", "user", "ada")))
	if seen := strings.TrimSpace(user.Run("pools", "--json")); seen != "[]" {
		t.Errorf("ada sees %s", seen)
	}
	_, err := user.Client().SetSecret(t.Context(), "TOKEN", []byte(github.Token))
	l.Must(err)
	user.Apply(fmt.Sprintf("{kind: pool, name: hers, repository: %s, credential: TOKEN, api_url: %q}",
		repository, l.hub.API))
	if seen := user.Run("pools", "--json"); !strings.Contains(seen, `"name": "hers"`) ||
		strings.Contains(seen, `"name": "ci"`) {
		t.Errorf("ada sees %s", seen)
	}
	contains(t, l.Run("pools"), "\nci ", "\nhers (ada) ")
}
