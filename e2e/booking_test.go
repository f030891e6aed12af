//go:build linux

package e2e

import (
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func running(t *testing.T, user *harness.Fleet, name string) uint32 {
	task, err := user.Client().Show(t.Context(), name)
	user.Must(err)
	return task.GetSummary().GetRunning()
}

func TestWorkThatNamesNoCoresIsBookedByUse(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Up(0, harness.Calm...)
	f.Serve("serve", "agent", "--name", "m1", "--cpus", "0")
	ann := f.User("ann")
	ann.Run("run", "--detach", "--no-ship", "--name", "busy", "--array", "1-40", "--", "sh", "-c", "while :; do :; done")
	ann.AwaitOutput("has been seen to want that", "why", "busy")
	if n := running(t, ann, "busy"); n != 1 {
		t.Errorf("%d busy subtasks run on one core", n)
	}
	ann.Run("run", "--no-ship", "--", "true")
	ann.Run("delete", "busy")

	ann.Run("run", "--detach", "--no-ship", "--name", "idle", "--array", "1-7", "--", "sleep", "600")
	f.Await("all the sleepers to run at once", func() bool { return running(t, ann, "idle") == 7 })
}

func TestARetryFindsItsCheckpointOnAnotherMember(t *testing.T) {
	ann := calmFleet(t, 2).User("ann")
	ann.InProject("")
	const script = `if [ -e checkpoint ]; then echo $(cat checkpoint) $SUBLET_MEMBER > result; exit; fi
		echo $SUBLET_MEMBER > checkpoint; exit 1`
	ann.Run("run", "--retries", "1", "--output", "result", "--", "sh", "-c", script)
	if got := ann.Read("result"); got != "m1 m2\n" && got != "m2 m1\n" {
		t.Errorf("its two attempts were on %q", got)
	}
}

func TestAMemberThatFailsEveryoneIsFedNoMore(t *testing.T) {
	f := calmFleet(t, 2)
	command := []string{"--", "sh", "-c", `[ $SUBLET_MEMBER != m1 ]`}
	var user *harness.Fleet
	for _, name := range []string{"ann", "bob"} {
		user = f.User(name)
		user.Try(append([]string{"run", "--no-ship", "--on", "m1", "--array", "1-3"}, command...)...)
	}
	f.AwaitOutput(`m1 +up,failing(?s:.*)m1 is failing: 5 subtasks of 2 users`, "members")
	f.AwaitOutput("m1 is failing", "events")
	user.Run(append([]string{"run", "--no-ship", "--array", "1-8"}, command...)...)
}
