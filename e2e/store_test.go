package e2e

import (
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestTheStoreRunsInTheCollectorOrByItself(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Serve("up", "--without", "store,metrics")
	f.Run(append([]string{"settings", "set"}, harness.Calm...)...)
	// Each round ships a file, prints it, and reads what earlier rounds have printed, whoever stored that.
	var words []string
	ships := func(word string) {
		t.Helper()
		f.Write("project/word", word+"\n")
		contains(t, f.Run("run", "--name", word, "--", "cat", "word"), word)
		words = append(words, word)
		for _, earlier := range words {
			contains(t, f.Run("logs", earlier), earlier)
		}
	}
	f.InProject("")

	collector := f.Serve("serve", "metrics")
	ships("alone")
	store := f.Serve("serve", "store")
	ships("both")
	_, refusal, _ := f.Try("serve", "store")
	contains(t, refusal, "a store service is already running")

	collector.Signal(syscall.SIGSTOP)
	ships("frozen")
	collector.Signal(syscall.SIGCONT)
	store.Kill()
	ships("again")
}
