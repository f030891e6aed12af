//go:build linux

// Package cards tests, on a stand-in for the driver, what an owner meets whose GPU is lent.
package cards

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/gputest"
)

func TestMain(m *testing.M) { harness.Main(m) }

// desk is a fleet whose member m1 has stand-in cards. No owner stays long enough to force a guest off.
type desk struct {
	*harness.Fleet
	*gputest.Machine
	t     *testing.T
	agent *harness.Process
}

func newDesk(t *testing.T, m *gputest.Machine) *desk {
	d := &desk{Fleet: harness.New(t), Machine: m, t: t}
	d.Up(0, append([]string{"owner_for=1h"}, harness.Calm...)...)
	d.startAgent()
	return d
}

func (d *desk) startAgent() {
	d.Fleet.Env = d.Machine.Env()
	defer func() { d.Fleet.Env = nil }()
	d.agent = d.Serve("serve", "agent", "--name", "m1")
}

// guest starts a program that holds 100 MiB of a card, and returns its process id once the agent has seen that.
func (d *desk) guest(needs, flags string) int {
	d.Apply(fmt.Sprintf("{kind: program, name: a, needs: {%s}, stop: {grace: 5m}, "+
		"command: [$GUEST, -gpu-dir, %s, -gpu, 100%s]}", needs, d.Root, flags))
	d.AwaitOutput(`running .*GPU \d+%, 100MiB`, "guests")
	return d.AwaitSighting("started", 1).PID
}

// program starts one of the owner's, which opens the card, prints "opened", and ends once the file go-on is there.
func (d *desk) program(name string, libraries ...string) *harness.Process {
	command := append(d.Program(name, libraries...),
		`initialise; echo opened; until test -e go-on; do LD_PRELOAD= sleep 0.1; done`)
	return d.Start(command[0], command[1:]...)
}

func held(p *harness.Process) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID())) // It has ended.
	return strings.Contains(string(status), "tracing stop")
}

func (d *desk) awaitHeld(p *harness.Process) {
	d.t.Helper()
	d.Await("the owner's program to be held", func() bool { return held(p) })
}

func (d *desk) awaitState(pid int, state gputest.State) {
	d.t.Helper()
	d.Await("the guest to be "+string(state), func() bool { return d.State(pid) == state })
}

func (d *desk) contains(text string, parts ...string) {
	d.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			d.t.Fatalf("%q is not in:\n%s", part, text)
		}
	}
}
