//go:build linux

package pools

import (
	"fmt"
	"testing"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/github"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestATaskWaitsForABusyRunnerButNotForAnIdleOne(t *testing.T) {
	l := newLab(t, github.Options{})
	members, err := l.Client().Members(t.Context(), client.MemberOptions{})
	l.Must(err)
	// Only one of them fits at a time.
	cores := units.Cores(members[0].GetFacts().GetCores() * 600)
	task := func(name string) {
		l.Apply(fmt.Sprintf(`{kind: task, name: %s, needs: {cpu: %s}, command: ["true"]}`, name, cores))
	}
	l.apply("ci", "warm: 1", "max: 1", "needs: {cpu: "+cores+"}")
	run := l.hub.Run(repository, "CI", held(1))
	l.awaitBegun(run, 1)
	task("patient")
	l.awaitPolls("ci")
	l.AwaitOutput("short of cpu", "why", "patient")
	l.hub.Release(run)
	l.awaitSuccess(run)
	l.Run("wait", "patient")

	idle := l.awaitCalm("ci", 1, 0).GetRunners()[0].GetName()
	task("prompt")
	l.Run("wait", "prompt")
	l.await("ci", "to warm another runner",
		func(p *pb.PoolView) bool { return p.GetIdle() == 1 && p.GetRunners()[0].GetName() != idle })
	contains(t, l.Run("events"), idle+" is to give way, as a task waits for its room")
	l.Run("delete", "patient", "prompt")
	l.deleteAll()
}
