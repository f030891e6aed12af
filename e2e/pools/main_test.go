//go:build linux

// Package pools tests pools of CI runners, with real services and runner processes, against a stand-in for GitHub.
package pools

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestMain(m *testing.M) { harness.Main(m) }

const repository, hookSecret = "lab/code", "what the webhook signs with"

var labels = []string{"self-hosted", "GPU"}

// lab is a fleet of one member, with the warm-pool service in a process of its own.
type lab struct {
	*harness.Fleet
	t       *testing.T
	hub     *github.Server
	service *harness.Process
	webhook string
}

func newLab(t *testing.T, options github.Options) *lab {
	t.Parallel()
	// The stand-in must outlast the fleet, whose runners would otherwise fail as the test ends.
	l := &lab{t: t, hub: github.Start(t, options, repository)}
	l.Fleet = harness.New(t)
	args := []string{"up", "--without", "warmpool,priority", "--share", harness.Bin, "--share-port", l.hub.Port()}
	for _, setting := range harness.Calm {
		args = append(args, "--set", setting)
	}
	l.Serve(args...)
	l.secret("TOKEN", github.Token)
	l.secret("HOOK", hookSecret)
	l.serve()
	return l
}

func (l *lab) secret(name, value string) {
	l.t.Helper()
	_, err := l.Client().SetSecret(l.t.Context(), name, []byte(value))
	l.Must(err)
}

func (l *lab) serve() {
	l.t.Helper()
	l.service = l.Serve("serve", "warmpool", "--poll-every", "200ms", "--webhook", "127.0.0.1:0")
	l.webhook = regexp.MustCompile(`http://127\.0\.0\.1:\d+`).FindString(l.service.Output())
}

// apply makes a pool, with these keys in place of the usual ones. An empty value leaves a key out.
func (l *lab) apply(name string, keys ...string) {
	l.t.Helper()
	values := map[string]string{
		"repository": repository, "labels": "[self-hosted, gpu]", "credential": "TOKEN", "webhook_secret": "HOOK",
		"command": "[" + github.Program(l.t) + "]", "needs": "{cpu: 0.01}",
	}
	for _, key := range keys {
		key, value, _ := strings.Cut(key, ":")
		values[key] = value
	}
	text := fmt.Sprintf("kind: pool\nname: %s\napi_url: %s\n", name, l.hub.API)
	for key, value := range values {
		if value != "" {
			text += key + ": " + value + "\n"
		}
	}
	l.Apply(text)
}

// await waits until a pool passes. One that is gone is nil.
func (l *lab) await(name, what string, ok func(*pb.PoolView) bool) (pool *pb.PoolView) {
	l.t.Helper()
	passed := false
	defer func() {
		if !passed {
			l.t.Logf("the pool: %v\nGitHub: %+v %+v", pool, l.hub.Runners(), l.hub.Counts())
		}
	}()
	l.Await(name+" "+what, func() bool {
		pools, err := l.Client().Pools(l.t.Context())
		if pool = nil; err != nil {
			return false
		}
		if i := slices.IndexFunc(pools, func(p *pb.PoolView) bool { return p.GetName() == name }); i >= 0 {
			pool = pools[i]
		}
		return ok(pool)
	})
	passed = true
	return pool
}

func (l *lab) awaitProblem(name, pattern string) *pb.PoolView {
	l.t.Helper()
	return l.await(name, "to say "+pattern,
		func(p *pb.PoolView) bool { return regexp.MustCompile(pattern).MatchString(p.GetProblem()) })
}

// awaitCalm waits until a pool has no problem, no queued job, and exactly these runners,
// by its own account and by GitHub's.
func (l *lab) awaitCalm(name string, idle, busy int) *pb.PoolView {
	l.t.Helper()
	return l.await(name, fmt.Sprintf("to have %d idle and %d busy", idle, busy), func(p *pb.PoolView) bool {
		return p.GetPolledAt() != nil && p.GetProblem() == "" && p.GetQueued() == 0 && int(p.GetIdle()) == idle &&
			int(p.GetBusy()) == busy &&
			len(p.GetRunners()) == idle+busy && l.hub.Idle() == idle && l.hub.Counts().Processes == idle+busy
	})
}

// awaitPolls waits for two polls to begin and end, so that whatever the service would do about the present has
// been done.
func (l *lab) awaitPolls(name string) *pb.PoolView {
	l.t.Helper()
	pool := l.await(name, "to be listed", func(p *pb.PoolView) bool { return p != nil })
	for range 2 {
		last := pool.GetPolledAt().AsTime()
		pool = l.await(name, "to be polled", func(p *pb.PoolView) bool { return p.GetPolledAt().AsTime().After(last) })
	}
	return pool
}

func (l *lab) awaitSuccess(run int64) {
	l.t.Helper()
	l.await("ci", "to see a run through", func(*pb.PoolView) bool { return l.hub.Succeeded(run) })
}

// awaitBegun waits until a run's nth job, counted over all attempts from 1, is with a runner's process.
func (l *lab) awaitBegun(run int64, n int) github.Job {
	l.t.Helper()
	l.await("ci", fmt.Sprint("to begin job ", n), func(*pb.PoolView) bool {
		jobs := l.hub.Jobs(run)
		return len(jobs) >= n && !jobs[n-1].BegunAt.IsZero()
	})
	return l.hub.Jobs(run)[n-1]
}

// deleteAll deletes the pool, and checks that nothing of it is left anywhere but these registrations.
func (l *lab) deleteAll(others ...string) {
	l.t.Helper()
	l.Run("delete", "ci")
	l.await("ci", "to be gone", func(p *pb.PoolView) bool { return p == nil && l.hub.Counts().Processes == 0 })
	var left []string
	for _, r := range l.hub.Runners() {
		left = append(left, r.Name)
	}
	if !slices.Equal(left, others) {
		l.t.Errorf("GitHub still has %v, want %v", left, others)
	}
	if abandoned := l.hub.Counts().Abandoned; abandoned > 0 {
		l.t.Errorf("%d runners were stopped while GitHub could still give them a job", abandoned)
	}
	if work := strings.TrimSpace(l.Run("ps", "--all", "--json")); work != "[]" {
		l.t.Errorf("the fleet still has %s", work)
	}
}

func jobs(n int) github.Stage { return github.Stage{Jobs: n, Labels: labels} }
func held(n int) github.Stage { return github.Stage{Jobs: n, Labels: labels, Held: true} }

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}
