//go:build linux

package pools

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestKillingTheServiceLosesNoJobAndLeaksNoRunner(t *testing.T) {
	l := newLab(t, github.Options{PageSize: 3})
	l.apply("ci", "warm: 1")
	run := l.hub.Run(repository, "CI", held(2), jobs(4))
	l.awaitBegun(run, 1)
	l.service.Kill()

	ours := l.hub.Runners()[0].Name
	l.hub.Register(repository, ours+"000")
	others := []string{"someones-own", "sublet-0123456789-ci-1"}
	for _, name := range others {
		l.hub.Register(repository, name)
	}
	l.hub.Release(run)
	l.serve()
	l.await("ci", "to be at the second stage", func(p *pb.PoolView) bool {
		return len(l.hub.Jobs(run)) == 6 && p.GetStarting() > 0 || l.hub.Succeeded(run)
	})
	l.service.Kill()
	l.serve()
	l.awaitSuccess(run)
	if n := len(l.hub.Jobs(run)); n != 6 {
		t.Errorf("the run has had %d jobs, want 6", n)
	}
	if _, stderr, code := l.Try("serve", "warmpool"); code != 1 || !strings.Contains(stderr, "already running") {
		t.Errorf("a second service exited with %d: %s", code, stderr)
	}
	l.awaitPolls("ci")
	l.deleteAll(others...)
}

func TestOwnerReturnsToABusyAndAnIdleRunner(t *testing.T) {
	l := newLab(t, github.Options{})
	l.Run("settings", "set", "owner_for=1h")
	l.apply("ci", "warm: 1")
	run := l.hub.Run(repository, "CI", held(1))
	first := l.awaitBegun(run, 1)
	l.awaitCalm("ci", 1, 1)

	l.Run("reclaim", "m1")
	l.await("ci", "to give up its idle runner", func(*pb.PoolView) bool { return l.hub.Counts().Processes == 1 })
	if left := l.hub.Runners(); len(left) != 1 || left[0].Name != first.Runner ||
		l.hub.Jobs(run)[0].Status != "in_progress" {
		t.Fatalf("only the busy runner should be left, but GitHub has %+v", left)
	}
	l.Run("settings", "set", "owner_for=1s")
	l.await("ci", "to have the job re-run",
		func(p *pb.PoolView) bool { return l.hub.Counts().Reruns == 1 && p.GetQueued() == 1 })
	l.Run("lend", "m1")
	second := l.awaitBegun(run, 2)

	// That the job has had its one re-run must outlast the service.
	l.await("ci", "to forget the first runner", func(p *pb.PoolView) bool {
		return !slices.ContainsFunc(p.GetRunners(),
			func(r *pb.PoolRunner) bool { return strings.HasSuffix(first.Runner, r.GetName()) })
	})
	l.service.Kill()
	l.serve()
	l.Run("reclaim", "m1")
	l.await("ci", "to forget the second runner", func(p *pb.PoolView) bool {
		return p != nil && !slices.ContainsFunc(p.GetRunners(),
			func(r *pb.PoolRunner) bool { return strings.HasSuffix(second.Runner, r.GetName()) })
	})
	l.awaitPolls("ci")
	if all := l.hub.Jobs(run); len(all) != 2 || all[1].Conclusion != "failure" {
		t.Errorf("want two attempts that were both cut short, got %+v", all)
	}
	l.deleteAll()
}

func TestAJobFindsItsSetupsHomeAndNoOtherJobs(t *testing.T) {
	l := newLab(t, github.Options{})
	const script = `grep -q setup ~/tool && test ! -e ~/left && echo job >~/tool && touch ~/left && exec "$0"`
	l.apply("ci", "warm: 0", "setup: [sh, -c, 'echo setup >~/tool']",
		"command: [sh, -c, '"+script+"', "+github.Program(t)+"]")
	l.awaitSuccess(l.hub.Run(repository, "CI", jobs(1), jobs(1)))
}

func TestDeletedPoolLetsItsJobFinish(t *testing.T) {
	l := newLab(t, github.Options{})
	l.apply("ci", "warm: 1")
	run := l.hub.Run(repository, "CI", held(1))
	l.awaitBegun(run, 1)
	pool := l.awaitCalm("ci", 1, 1)
	l.AwaitOutput("listening for a job", "logs", pool.GetRunners()[0].GetName())

	jit := &pb.JitRequest{Keyspace: pool.GetKeyspace(), Name: pool.GetRunners()[0].GetName()}
	if err := bus.Request(t.Context(), l.Bus(), bus.API(fleet.Admin, bus.Jit), jit,
		&pb.JitReply{}); fleet.CodeOf(err) != fleet.Forbidden {
		t.Errorf("asking for the configuration of m1's runner as the admin gives %v", err)
	}
	secrets := append(l.hub.Configs(), github.Token, hookSecret)
	l.Must(filepath.WalkDir(l.Dir, func(path string, entry fs.DirEntry, _ error) error {
		if entry == nil || !entry.Type().IsRegular() {
			return nil
		}
		data, _ := os.ReadFile(path) // It may have gone.
		for _, secret := range secrets {
			if bytes.Contains(data, []byte(secret)) {
				t.Errorf("%s holds the secret %q", path, secret)
			}
		}
		return nil
	}))

	// A job that the service cannot have heard of yet is as safe as one that it knows.
	l.service.Kill()
	l.Run("delete", "ci")
	unheard := l.hub.Run(repository, "CI", held(1))
	l.serve()
	if pool := l.awaitCalm("ci", 0, 2); !pool.GetClosing() || l.hub.Counts().RefusedAsBusy == 0 {
		t.Errorf("the pool is %v, and GitHub has seen %+v", pool, l.hub.Counts())
	}
	l.hub.Release(run)
	l.hub.Release(unheard)
	l.await("ci", "to be gone", func(p *pb.PoolView) bool { return p == nil })
	if !l.hub.Succeeded(run) || !l.hub.Succeeded(unheard) || len(l.hub.Runners()) > 0 {
		t.Errorf("GitHub has %+v, %+v and %+v", l.hub.Jobs(run), l.hub.Jobs(unheard), l.hub.Runners())
	}
}

func TestGitHubsRunnerIsFetchedOnce(t *testing.T) {
	l := newLab(t, github.Options{})
	l.hub.Publish(t, true)
	l.apply("ci", "command:")
	l.awaitSuccess(l.hub.Run(repository, "CI", jobs(1), jobs(2)))
	if downloads := l.hub.Counts().Downloads; downloads != 1 {
		t.Errorf("it was fetched %d times", downloads)
	}
}

func TestRunnerWithTheWrongChecksumIsNotRun(t *testing.T) {
	l := newLab(t, github.Options{})
	l.hub.Publish(t, false)
	l.apply("ci", "command:")
	run := l.hub.Run(repository, "CI", jobs(1))
	pool := l.awaitProblem("ci", "failed in a row")
	i := slices.IndexFunc(pool.GetRunners(), func(r *pb.PoolRunner) bool { return r.GetState() == "failed" })
	l.Await("the log to blame the checksum", func() bool {
		stdout, stderr, _ := l.Try("logs", pool.GetRunners()[i].GetName())
		return strings.Contains(stdout+stderr, "does not have its published checksum")
	})
	if job := l.hub.Jobs(run)[0]; job.Status != "queued" {
		t.Errorf("the job is %+v", job)
	}
}

func TestFailingRunnersBackOff(t *testing.T) {
	for name, c := range map[string]struct{ command, why string }{
		"with an error": {"[sh, -c, exit 3]", "3"},
		"without":       {`["true"]`, "it exited without taking a job"},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, github.Options{})
			l.apply("ci", "command: "+c.command)
			run := l.hub.Run(repository, "CI", jobs(1))
			// The wait doubles with each failure. A look that comes too late for the third's has the next one's to see.
			l.await("ci", "to back off", func(p *pb.PoolView) bool {
				started := len(l.hub.Configs())
				wait, long := map[int]string{3: "[34]", 4: "[5-8]", 5: "(9|1[0-6])"}[started]
				pattern := fmt.Sprintf(`%d runners failed in a row, lastly ci-\d+: .*%s.*the next starts in %ss`,
					started, c.why, wait)
				return long && regexp.MustCompile(pattern).MatchString(p.GetProblem())
			})
			l.apply("ci")
			l.awaitSuccess(run)
			l.await("ci", "to be well", func(p *pb.PoolView) bool { return p.GetProblem() == "" })
			l.deleteAll()
		})
	}
}
