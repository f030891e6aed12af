//go:build linux

package harness

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"time"

	"github.com/creack/pty"
)

// Command is a sublet command that has yet to start.
func (f *Fleet) Command(args ...string) *exec.Cmd { return f.command(Sublet(), args...) }

// Terminal is a sublet command on a terminal of its own.
type Terminal struct {
	// Master takes keys.
	Master *os.File
	fleet  *Fleet
	cmd    *exec.Cmd
	mu     sync.Mutex
	screen bytes.Buffer
}

// OnTerminal starts a sublet command on a terminal of this size.
func (f *Fleet) OnTerminal(rows, columns uint16, args ...string) *Terminal {
	f.t.Helper()
	t := &Terminal{fleet: f, cmd: f.Command(args...)}
	var err error
	t.Master, err = pty.StartWithSize(t.cmd, &pty.Winsize{Rows: rows, Cols: columns})
	f.Must(err)
	f.t.Cleanup(func() {
		_, _ = t.cmd.Process.Kill(), t.Master.Close()
		if t.mu.Lock(); f.t.Failed() {
			f.t.Logf("the terminal showed:\n%q", t.screen.String())
		}
		t.mu.Unlock()
	})
	go func() { _, _ = io.Copy(t, t.Master) }()
	return t
}

func (t *Terminal) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.screen.Write(p)
}

// Type presses keys, and waits for a text to have been shown.
func (t *Terminal) Type(keys, shown string) {
	t.fleet.t.Helper()
	_, err := t.Master.WriteString(keys)
	t.fleet.Must(err)
	t.fleet.Await("the terminal to show "+shown, func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		return bytes.Contains(t.screen.Bytes(), []byte(shown))
	})
}

// Wait returns the exit code.
func (t *Terminal) Wait() int {
	defer time.AfterFunc(patience, func() { _ = t.cmd.Process.Kill() }).Stop()
	_ = t.cmd.Wait() // ExitCode tells.
	return t.cmd.ProcessState.ExitCode()
}

// AwaitOutput waits for the process to print something, and returns the pattern's last group.
func (p *Process) AwaitOutput(pattern string) string {
	p.fleet.t.Helper()
	var found []string
	p.fleet.Await("a process to print "+pattern, func() bool {
		exited := p.Exited()
		if found = regexp.MustCompile(pattern).FindStringSubmatch(p.Output()); found == nil && exited {
			p.fleet.t.Fatalf("%v ended without printing %s:\n%s", p.cmd.Args, pattern, p.Output())
		}
		return found != nil
	})
	return found[len(found)-1]
}

// Forward runs `sublet forward`, and returns the address at which it listens.
func (f *Fleet) Forward(args ...string) (*Process, string) {
	f.t.Helper()
	p := f.Start(Sublet(), append([]string{"forward"}, args...)...)
	return p, p.AwaitOutput(`(?m)^(127\.0\.0\.1:\d+)\n`)
}

// Exchange sends data, closes its half of the connection, and returns all of the answer.
func Exchange(address string, data []byte) ([]byte, error) {
	conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return nil, err
	}
	sent := make(chan error, 1)
	go func() {
		_, err := conn.Write(data)
		sent <- errors.Join(err, conn.(*net.TCPConn).CloseWrite())
	}()
	answer, err := io.ReadAll(conn)
	return answer, errors.Join(err, <-sent)
}
