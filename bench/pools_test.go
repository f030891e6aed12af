//go:build linux

package bench

import (
	"fmt"
	"regexp"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/e2e/harness"
)

// warmRunner times, on the stand-in's clock, from a job's being queued until a runner's process has begun it,
// and until the next runner has connected. Polls are too rare to help, so the second is the webhook's doing.
func warmRunner(b *testing.B) (taken, replaced []time.Duration) {
	const repository, secret = "lab/code", "what the webhook signs with"
	hub := github.Start(b, github.Options{}, repository)
	job := github.Stage{Jobs: 1, Labels: []string{"self-hosted"}, Held: true}
	hub.RanAt(time.Now().Add(-10*time.Minute), repository, "CI", job)
	f := harness.New(b)
	args := []string{"up", "--share", harness.Bin, "--webhook", "127.0.0.1:0", "--poll-every", "10m"}
	args = append(args, "--share-port", hub.Port())
	for _, setting := range harness.Calm {
		args = append(args, "--set", setting)
	}
	hub.Hook(regexp.MustCompile(`http://127\.0\.0\.1:\d+`).FindString(f.Serve(args...).Output()), secret)
	for name, value := range map[string]string{"TOKEN": github.Token, "HOOK": secret} {
		_, err := f.Client().SetSecret(b.Context(), name, []byte(value))
		f.Must(err)
	}
	f.Apply(fmt.Sprintf("{kind: pool, name: ci, repository: %s, api_url: %q, credential: TOKEN, webhook_secret: HOOK, "+
		"warm: 1, command: [%s]}",
		repository, hub.API, github.Program(b)))
	for range 21 {
		f.Await("one runner to wait", func() bool { return hub.Idle() == 1 && hub.Counts().Processes == 1 })
		run := hub.Run(repository, "CI", job)
		f.Await("its replacement", func() bool { return hub.Idle() == 1 && !hub.Jobs(run)[0].BegunAt.IsZero() })
		first, next := hub.Jobs(run)[0], hub.Runners()[1]
		if !first.FoundRunner {
			b.Fatalf("the job found no runner: %+v", first)
		}
		taken, replaced =
			append(taken, first.BegunAt.Sub(first.QueuedAt)), append(replaced, next.OnlineAt.Sub(first.QueuedAt))
		hub.Release(run)
	}
	return taken, replaced
}

func BenchmarkJobTakenByWarmRunner(b *testing.B) {
	taken, _ := warmRunner(b)
	report(b, taken, 100*time.Millisecond)
}

func BenchmarkWarmRunnerReplaced(b *testing.B) {
	_, replaced := warmRunner(b)
	report(b, replaced, time.Second)
}
