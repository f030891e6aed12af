//go:build linux

// Package interactive tests sweeps, input, terminals, SSH and notifications, as a user whose guests are confined.
package interactive

import (
	"os"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

type user struct {
	*harness.Fleet
	t *testing.T
}

func newUser(t *testing.T, admin *harness.Fleet, name string) user {
	u := user{harness.New(t), t}
	u.Run("login", strings.TrimSpace(admin.Run("invite", "user", name)))
	u.Env = []string{"PATH=" + harness.Bin + ":/usr/bin:/bin"}
	u.InProject("")
	return u
}

// sh runs a script in the user's project, and returns all that it printed. It must succeed.
func (u user) sh(script string) string {
	u.t.Helper()
	p := u.Start("bash", "-euo", "pipefail", "-c", script)
	if code := p.Wait(); code != 0 {
		u.t.Fatalf("%s\nexited with %d:\n%s", script, code, p.Output())
	}
	return p.Output()
}

// moveAway moves a task to the other member.
func (u user) moveAway(name string) {
	u.t.Helper()
	from := u.AwaitRunning(name, "").GetMember()
	u.Run("move", name, map[string]string{"m1": "m2", "m2": "m1"}[from])
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

// TestOneFleet gives each story a user of its own.
func TestOneFleet(t *testing.T) {
	t.Parallel()
	admin := harness.New(t)
	admin.Must(os.Chmod(admin.Dir, 0o755))
	admin.Up(2, harness.Calm...)
	for name, story := range map[string]func(user){
		"grid": sweepAGrid, "steps": giveStepsTheirOwn, "pipes": pipeInput, "restart": pipeAcrossARestart,
		"live": pipeAcrossALiveMove, "terminal": typeAcrossAMove, "debugger": stopAtABreakpoint,
		"forward": forwardAPort, "ssh": useOpenSSH,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			story(newUser(t, admin, name))
		})
	}
}
