//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/home"
)

// up runs a fleet without members until the test ends.
func (m *machine) up(flags ...string) {
	m.t.Helper()
	cmd := m.sublet(append([]string{
		"up", "--members=0", "--listen=127.0.0.1:0", "--http=", "--without=priority,warmpool",
	}, flags...)...)
	stdout, err := cmd.StdoutPipe()
	check(m.t, errors.Join(err, cmd.Start()))
	m.t.Cleanup(func() { _ = cmd.Wait() }) // The test's context has killed it.
	if line, err := bufio.NewReader(stdout).ReadString('\n'); !strings.HasPrefix(line, "ready") {
		m.t.Fatalf("up said %q: %v", line, err)
	}
}

func (m *machine) write(name, text string) string {
	path := filepath.Join(filepath.Dir(string(m.home)), name)
	check(m.t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)))
	return path
}

func TestAFlagInPlaceOfACommandIsWrongUsage(t *testing.T) {
	m := newMachine(t)
	m.expect(m.sublet("--json", "ps"), 2, "sublet has no flag --json", "after the command")
	m.expect(m.sublet("--bogus"), 2, "no flag --bogus")
	m.expect(m.sublet("stauts", "--json"), 2, `did you mean "status"?`)
	m.expect(m.sublet("secret", "--help"), 0, "Usage:")
	m.expect(m.sublet("--version"), 0, "sublet version")
}

// An unset variable in a script gives these.
func TestAnEmptyShareIsNotTheCurrentDirectory(t *testing.T) {
	m := newMachine(t)
	m.expect(m.sublet("serve", "agent", "--share", ":rw"), 2, "--share: \":rw\" has no path")
	m.expect(m.sublet("up", "--listen=127.0.0.1:0", "--http=", "--members=0", "--share", ":ro"), 2, "has no path")
	t.Chdir("/") // Sharing this is refused.
	m.up("--share", "")
}

func TestBackupDoesNotWaitForAPipe(t *testing.T) {
	m := newMachine(t)
	m.up("--without=metrics")
	pipe := filepath.Join(t.TempDir(), "pipe")
	check(t, syscall.Mkfifo(pipe, 0o600))
	m.expect(m.sublet("backup", pipe), 1, "is no backup that could be replaced")
}

func TestADryRunUploadsNothing(t *testing.T) {
	m := newMachine(t)
	m.up("--without=metrics")
	file := m.write("work/task.yaml", "{kind: task, name: sweep, ship: ., command: [echo], each: [a, b]}")
	check(t, os.Symlink("../data", filepath.Join(filepath.Dir(file), "data")))
	m.expect(m.sublet("apply", "--dry-run", "-f", file), 0, "sweep would be submitted",
		"may dangle on a member: data -> ../data")
}

func TestARunThatIsInterruptedEarlySubmitsNothing(t *testing.T) {
	m := newMachine(t)
	m.up("--without=metrics")
	ctx, interrupt := context.WithCancel(t.Context())
	interrupt()
	root := newRoot()
	root.SetArgs([]string{"run", "--no-ship", "--", "true"})
	root.SetErr(io.Discard)
	if code := cli.Execute(ctx, root); code != 130 {
		t.Errorf("it exits with %d", code)
	}
	m.expect(m.sublet("ps", "--all", "--json"), 0, "[]\n")
}

func TestASecondLoginStillPrintsJSON(t *testing.T) {
	m := newMachine(t)
	m.up("--without=metrics")
	token, err := m.sublet("invite", "user", "ann").Output()
	check(t, err)
	t.Setenv(home.Env, t.TempDir())
	for range 2 {
		m.expect(m.sublet("login", strings.TrimSpace(string(token)), "--json"), 0, `"name": "ann"`)
	}
}
