//go:build linux

package e2e

import (
	"fmt"
	"runtime"
	"testing"
)

var everyCore = fmt.Sprint(runtime.NumCPU())

func TestASweepLetsANewcomerGoNext(t *testing.T) {
	f := calmFleet(t, 1)
	ann, bob := f.User("ann"), f.User("bob")
	gated := []string{
		"--detach", "--no-ship", "--cpu", everyCore, "--", "sh", "-c", "until test -e go; do sleep 0.05; done",
	}
	ann.Run(append([]string{"run", "--name", "sweep", "--array", "1-1000"}, gated...)...)
	ann.AwaitRunning("sweep/1", "")
	bob.Run(append([]string{"run", "--name", "one"}, gated...)...)

	// The priority service counts ann's running subtask, and the leader hears of it.
	bob.AwaitOutput(
		`(?s)1 +one +bob +sched .*fairshare 12.00.*has reserved m1\n2 +\(private\) +ann +sched +999 .*fairshare 4.00`,
		"queue")
	ann.Try("exec", "sweep/1", "--", "touch", "go")
	bob.AwaitRunning("one", "")
	if sweep, err := ann.Client().Progress(t.Context(), "sweep"); err != nil || sweep.GetSummary().GetSucceed() != 1 ||
		sweep.GetSummary().GetPending() != 999 {
		t.Errorf("the sweep stands at %v, %v", sweep.GetSummary(), err)
	}
}

func TestAWholeMemberComesFreeDespiteAStream(t *testing.T) {
	f := calmFleet(t, 1)
	f.Run("run", "--name", "stream", "--detach", "--no-ship", "--array", "1-1000000", "--cpu", "0.4", "--", "sh", "-c",
		"sleep 0.$((SUBLET_INDEX % 3 + 2))")
	f.AwaitOutput("stream +task +running", "ps")
	f.Run("run", "--name", "whole", "--detach", "--no-ship", "--cpu", everyCore, "--", "true")
	if state := f.AwaitTask("whole").GetResult(); state != "ok" {
		t.Errorf("it ended as %v", state)
	}
}

func TestAPreemptedTaskCarriesOnFromItsState(t *testing.T) {
	f := calmFleet(t, 1)
	f.Run("settings", "set", "preempt_after=0s")
	f.Run("run", "--name", "low", "--detach", "--no-ship", "--cpu", everyCore, "--", "sh", "-c",
		"test -e saved && exec cat saved; trap 'echo my progress > saved; exit 1' TERM; echo begun; sleep 600 & wait")
	f.AwaitOutput("begun", "logs", "low")
	f.Run("run", "--no-ship", "--cpu", everyCore, "--priority", "100", "--", "true")
	f.Run("wait", "low")
	f.AwaitOutput("my progress", "logs", "low")
	contains(t, f.Run("events"), "for a task of a better priority")
}
