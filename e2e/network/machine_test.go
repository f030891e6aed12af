//go:build linux

package network

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/e2e/harness"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// machine is a home whose commands may run in namespaces.
type machine struct {
	*harness.Fleet
	t *testing.T
	// enter goes before every command.
	enter []string
}

func newMachine(t *testing.T) *machine { return &machine{Fleet: harness.New(t), t: t} }

// found starts a calm fleet that has no members.
func found(t *testing.T, flags ...string) (*machine, *harness.Process) {
	m := newMachine(t)
	return m, m.up(flags...)
}

func (m *machine) up(flags ...string) *harness.Process {
	m.t.Helper()
	args := append([]string{"up", "--members", "0"}, flags...)
	for _, setting := range harness.Calm {
		args = append(args, "--set", setting)
	}
	return m.serve(args...)
}

func (m *machine) exec(words ...string) (stdout, stderr string, code int) {
	m.t.Helper()
	var out, errOut strings.Builder
	words = slices.Concat(m.enter, words)
	cmd := exec.CommandContext(m.t.Context(), words[0], words[1:]...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr =
		m.Dir, slices.Concat(os.Environ(), []string{"SUBLET_HOME=" + m.Home}, m.Env), &out, &errOut
	if err := cmd.Run(); !errors.As(err, new(*exec.ExitError)) {
		m.Must(err)
	}
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

func (m *machine) must(words ...string) string {
	m.t.Helper()
	stdout, stderr, code := m.exec(words...)
	if code != 0 {
		m.t.Fatalf("%.60q exited with %d:\n%s%s", words, code, stdout, stderr)
	}
	return stdout
}

func (m *machine) run(args ...string) string {
	m.t.Helper()
	return m.must(append([]string{harness.Sublet()}, args...)...)
}

// says checks a command's exit code, and that it prints each part to one stream or the other.
func (m *machine) says(want int, args []string, parts ...string) {
	m.t.Helper()
	stdout, stderr, code := m.exec(append([]string{harness.Sublet()}, args...)...)
	if code != want {
		m.t.Fatalf("sublet %.40q exited with %d, want %d:\n%s%s", args, code, want, stdout, stderr)
	}
	contains(m.t, stdout+stderr, parts...)
}

func words(args ...string) []string { return args }

func (m *machine) start(words ...string) *harness.Process {
	m.t.Helper()
	words = slices.Concat(m.enter, words)
	return m.Start(words[0], words[1:]...)
}

func (m *machine) awaitOutput(p *harness.Process, text string) *harness.Process {
	m.t.Helper()
	m.Await(text, func() bool {
		exited := p.Exited()
		if strings.Contains("\n"+p.Output(), text) {
			return true
		}
		if exited {
			m.t.Fatalf("it ended without printing %q:\n%s", text, p.Output())
		}
		return false
	})
	return p
}

func (m *machine) serve(args ...string) *harness.Process {
	m.t.Helper()
	return m.awaitOutput(m.start(append([]string{harness.Sublet()}, args...)...), "\nready")
}

func (m *machine) invite(args ...string) string {
	m.t.Helper()
	return strings.TrimSpace(m.run(append([]string{"invite"}, args...)...))
}

// addMember has a new machine join. The admin owns it, so the test guest can reach its witness file.
func (m *machine) addMember(name string) (*machine, *harness.Process) {
	m.t.Helper()
	member := newMachine(m.t)
	return member, member.serve("join", m.invite("member", name), "--owner", "admin")
}

func (m *machine) addUser(name string, flags ...string) *machine {
	m.t.Helper()
	user := newMachine(m.t)
	user.run("login", m.invite(append([]string{"user", name}, flags...)...))
	return user
}

// member returns nil for one that the fleet does not have.
func (m *machine) member(name string) *pb.MemberView {
	m.t.Helper()
	members, err := m.Client().Members(m.t.Context(), client.MemberOptions{})
	m.Must(err)
	if i := slices.IndexFunc(members, func(v *pb.MemberView) bool { return v.GetName() == name }); i >= 0 {
		return members[i]
	}
	return nil
}

func (m *machine) awaitDown(name string) {
	m.t.Helper()
	m.Await(name+" to be down", func() bool { return m.member(name).GetState() == pb.MemberState_MEMBER_STATE_DOWN })
}

const counter = `
kind: program
name: counter
command: [$GUEST, -payload, 2, -verify]
`

// startCounter returns once the fleet's first guest has proved ok on its only member.
func (m *machine) startCounter(member string) harness.Sighting {
	m.t.Helper()
	m.Apply(counter)
	m.AwaitRunning("counter", member)
	return m.AwaitSighting("started", 1)
}

// checkResumed checks that the counter's second start was on a member, from what its first run had saved.
func (m *machine) checkResumed(member string) {
	m.t.Helper()
	saved, resumed := m.AwaitSighting("saved", 1), m.AwaitSighting("started", 2)
	if resumed.Member != member || resumed.Count != saved.Count || saved.Count == 0 {
		m.t.Errorf("it saved as %+v, and resumed as %+v", saved, resumed)
	}
}
