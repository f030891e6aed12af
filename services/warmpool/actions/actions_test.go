package actions

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func serve(t *testing.T, handle http.HandlerFunc) (url string, requests *atomic.Int32) {
	requests = &atomic.Int32{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		handle(w, r)
	}))
	t.Cleanup(server.Close)
	return server.URL, requests
}

func connect(t *testing.T, url string, quotas *Quotas) *Client {
	c, err := New(Target{URL: url, Name: "lab/code", Credential: "token\n", Secret: "TOKEN"}, quotas)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestTheCredentialDoesNotFollowARedirect(t *testing.T) {
	elsewhere, reached := serve(t, func(http.ResponseWriter, *http.Request) {})
	url, _ := serve(t, func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, elsewhere+r.URL.Path, http.StatusFound)
	})
	if _, err := connect(t, url, &Quotas{}).Access(t.Context()); err == nil ||
		!strings.Contains(err.Error(), "correct api_url") || reached.Load() > 0 {
		t.Errorf("the other server had %d requests, and the error is %v", reached.Load(), err)
	}
}

func TestUnusableTargetsAreRefusedWithoutShowingTheCredential(t *testing.T) {
	for _, c := range []struct{ url, credential, want string }{
		{"http://git.invalid", "hunter2", "unencrypted"},
		{"https://me:hunter2@git.invalid", "hunter2", "no plain address"},
		{"http://127.0.0.1", "hunter2 and more", "neither a token"},
		{"http://127.0.0.1", "12\n-----BEGIN RSA PRIVATE KEY-----\nhunter2", "neither a token"},
	} {
		_, err := New(Target{URL: c.url, Name: "lab", Credential: c.credential}, &Quotas{})
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v gives %v", c, err)
		}
	}
}

func TestALimitPausesEveryClientOfTheCredential(t *testing.T) {
	reset := fmt.Sprint(time.Now().Add(20 * time.Minute).Unix())
	for _, c := range []struct {
		status  int
		header  map[string]string
		message string
		pause   time.Duration
	}{
		{429, map[string]string{"Retry-After": "300", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": reset}, "",
			5 * time.Minute},
		{403, map[string]string{"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": reset}, "", 20 * time.Minute},
		{403, nil, "You have exceeded a secondary rate limit", time.Minute},
		{429, nil, "", time.Minute},
		{403, map[string]string{"X-RateLimit-Remaining": "10"}, "Resource not accessible", 0},
	} {
		url, requests := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			for name, value := range c.header {
				w.Header().Set(name, value)
			}
			http.Error(w, fmt.Sprintf(`{"message": %q}`, c.message), c.status)
		})
		quotas := &Quotas{}
		first, second := connect(t, url, quotas), connect(t, url, quotas)
		_, _ = first.Access(t.Context()) // The second says the same.
		_, err := second.Access(t.Context())
		pause := max(time.Until(second.quota.pausedUntil), 0).Round(time.Minute)
		if limited := c.pause > 0; pause != c.pause || Transient(err) != limited || (requests.Load() == 1) != limited {
			t.Errorf("%+v: paused for %s after %d requests, with %v", c, pause, requests.Load(), err)
		}
	}
}

func TestEachResourceHasItsOwnQuota(t *testing.T) {
	url, requests := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			_, _ = fmt.Fprint(w, `{}`)
			return
		}
		w.Header().Set("X-RateLimit-Resource", "actions_runner_registration")
		w.Header().Set("X-RateLimit-Remaining", "0")
		w.Header().Set("X-RateLimit-Reset", fmt.Sprint(time.Now().Add(time.Hour).Unix()))
		http.Error(w, `{}`, http.StatusForbidden)
	})
	c := connect(t, url, &Quotas{})
	for range 2 {
		if _, _, err := c.Register(t.Context(), "runner", nil); !Transient(err) || requests.Load() != 1 {
			t.Errorf("after %d requests, registering gives %v", requests.Load(), err)
		}
	}
	if _, err := c.Registrations(t.Context(), ""); err != nil || c.Backoff(10) != 0 {
		t.Errorf("polling gives %v, and rests for %s", err, c.Backoff(10))
	}
}

func TestTheLastHalfOfTheQuotaIsMadeToLast(t *testing.T) {
	for remaining, want := range map[int64]time.Duration{2501: 0, 2300: 10 * time.Second, 500: 30 * time.Minute} {
		c := &Client{quota: &quota{limit: 5000, remaining: remaining, reset: time.Now().Add(30 * time.Minute)}}
		if got := c.Backoff(10).Round(10 * time.Second); got != want {
			t.Errorf("with %d left it rests for %s, want %s", remaining, got, want)
		}
	}
}

func TestLostAccessIsNotTakenForARunnerThatIsGone(t *testing.T) {
	url, _ := serve(t, http.NotFound)
	if _, err := connect(t, url, &Quotas{}).Deregister(t.Context(), 7, "runner"); !Denied(err) {
		t.Errorf("got %v", err)
	}
}

func TestSignatureOfGitHubsPublishedExample(t *testing.T) {
	d := Delivery{Header: http.Header{}, Body: []byte("Hello, World!")}
	d.Header.Set("X-Hub-Signature-256", "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17")
	if !d.SignedWith([]byte("It's a Secret to Everybody")) || d.SignedWith([]byte("another")) {
		t.Error("only the published secret should match")
	}
}
