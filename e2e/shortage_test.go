//go:build linux

package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

// shipsTooMuch starts an array whose files are more than m1 lends.
func shipsTooMuch(t *testing.T, members int, settings ...string) (admin, ann *harness.Fleet) {
	t.Parallel()
	admin = harness.New(t)
	admin.Up(members, append(settings, harness.Calm...)...)
	admin.Run("lend", "m1", "--disk", "2MiB")
	ann = admin.User("ann")
	ann.InProject("")
	ann.Write("project/data", strings.Repeat("x", 4<<20))
	return admin, ann
}

func TestAnArrayOutwaitsAShortageOfDisk(t *testing.T) {
	admin, ann := shipsTooMuch(t, 1)
	ann.Run("run", "--detach", "--name", "sweep", "--array", "1-3", "--", "test", "-s", "data")
	ann.AwaitOutput("disk of m1", "why", "sweep")
	admin.Run("lend", "m1", "--disk", "6MiB")
	ann.Run("wait", "sweep")
}

func TestASubtaskLeavesAMemberThatIsShortOfDisk(t *testing.T) {
	_, ann := shipsTooMuch(t, 2, "owner_for=1s")
	for _, flag := range []string{"--idempotent=true", "--idempotent=false"} {
		contains(t, ann.Run("run", flag, "--prefer", "member=m1", "--", "printenv", "SUBLET_MEMBER"), "m2")
	}
}

func TestASetupThatMeetsAFullDiskIsRunAgain(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	fill, empty := smallDisk(t, f, f.Home+"/members/m1")
	f.Up(1, harness.Calm...)
	setup := "touch " + f.Path("begun") + "; until test -e " + f.Path("go") +
		"; do sleep 0.05; done; head -c 2M /dev/zero >data"
	f.Run("run", "--detach", "--no-ship", "--name", "sweep", "--array", "1-2", "--setup", setup, "--",
		"test", "-s", "data")
	f.Await("the setup to begin", func() bool { _, err := os.Stat(f.Path("begun")); return err == nil })
	fill()
	f.Write("go", "")
	f.AwaitOutput("disk of m1", "why", "sweep")
	empty()
	f.Run("wait", "sweep")
}

func TestModifyingASubtaskThatHasYetToAskForItsSecret(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	services := f.Apart()
	ann := f.User("ann")
	ann.InProject("")
	ann.Run("secret", "set", "TOKEN", "--file", ann.Write("project/token", "sesame"))
	f.Run("cordon", "m1")
	f.Run("cordon", "m2")
	ann.Run("run", "--detach", "--name", "job", "--secret", "TOKEN", "--setup", "true", "--", "sh", "-c",
		`test -n "$TOKEN"`)
	// With the store away, the setup waits for its files under the first spec.
	services["metrics"].Signal(syscall.SIGSTOP)
	f.Run("uncordon", "m1")
	ann.AwaitOutput("fetching its files", "why", "job")
	ann.Run("modify", "job", "--memory", "200MiB")
	services["metrics"].Signal(syscall.SIGCONT)
	ann.AwaitOutput("succeed", "show", "job")
}
