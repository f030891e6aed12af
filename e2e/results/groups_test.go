//go:build linux

package results

import (
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestARankThatHasSucceededKeepsItsCheckpointForItsGroup(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.WithoutCRIU()
	f.Up(2, harness.Calm...)
	f.InProject("")
	f.Run("run", "--detach", "--name", "pair", "--members", "2", "--output", "model", "--", "sh", "-c",
		`test -e checkpoint && exec cp checkpoint model
		test $RANK = 1 && exec sleep 600
		echo trained >checkpoint; echo early >model`)
	f.AwaitOutput("1 of 2 ok", "show", "pair")
	f.Run("pause", "pair")
	f.AwaitOutput("it is paused\n", "why", "pair")
	f.Run("resume", "pair")
	f.Run("wait", "pair")
	f.Run("get", "pair", "pair")
	want(t, f, map[string]string{"pair/0/model": "trained\n", "pair/1/model": "trained\n"})
}
