//go:build linux

// Package sshd serves one SSH or SFTP connection on its standard input and output.
//
// It runs as a command beside a guest, so all that a session does is confined as the guest is. It asks for no key: the
// bus has said who the user is, and the agent that they may run commands there.
package sshd

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/creack/pty"
	"github.com/gliderlabs/ssh"
	"github.com/pkg/sftp"
	gossh "golang.org/x/crypto/ssh"
)

// Argument is the first argument with which this program is the server. The second is ssh or sftp.
const Argument = "--as-sshd"

// Main serves until the input ends.
func Main(args []string) error {
	if args[0] == "sftp" {
		return serveFiles(stdio{})
	}
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return err
	}
	signer, err := gossh.NewSignerFromKey(key)
	if err != nil {
		return err
	}
	reverse := &ssh.ForwardedTCPHandler{}
	server := &ssh.Server{
		Handler:         runSession,
		HostSigners:     []ssh.Signer{signer},
		ChannelHandlers: map[string]ssh.ChannelHandler{"session": openSession, "direct-tcpip": forward},
		RequestHandlers: map[string]ssh.RequestHandler{
			"tcpip-forward": reverse.HandleSSHRequest, "cancel-tcpip-forward": reverse.HandleSSHRequest,
		},
		SubsystemHandlers: map[string]ssh.SubsystemHandler{"sftp": func(s ssh.Session) { finish(s, serveFiles(kept{s})) }},

		// An unconfined guest shares the member's network, to which the user's own machine must not be opened.
		ReversePortForwardingCallback: func(_ ssh.Context, host string, _ uint32) bool {
			return host == "localhost" || net.ParseIP(host).IsLoopback()
		},
	}
	server.HandleConn(stdio{})
	return nil
}

func serveFiles(conn io.ReadWriteCloser) error {
	server, err := sftp.NewServer(conn)
	if err == nil {
		err = server.Serve()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// kept is a session that stays open for its exit status.
type kept struct{ io.ReadWriter }

func (kept) Close() error { return nil }

func runSession(s ssh.Session) {
	shell, err := exec.LookPath("bash")
	if err != nil {
		shell = "/bin/sh"
	}
	// It is no login shell, whose profile would replace the guest's PATH.
	cmd := exec.CommandContext(s.Context(), shell)
	if s.RawCommand() != "" {
		cmd.Args = append(cmd.Args, "-c", s.RawCommand())
	}
	cmd.Env = slices.Concat(os.Environ(), []string{"SHELL=" + shell}, s.Environ())
	if terminal, sizes, ok := s.Pty(); ok {
		finish(s, onTerminal(s, cmd, terminal, sizes))
		return
	}
	// With a reader of its own, Wait would wait for the client to end its input.
	stdin, err := cmd.StdinPipe()
	if err == nil {
		go func() {
			_, _ = io.Copy(stdin, s) // The command need not read it all.
			_ = stdin.Close()
		}()
		cmd.Stdout, cmd.Stderr = s, s.Stderr()
		err = cmd.Run()
	}
	finish(s, err)
}

func onTerminal(s ssh.Session, cmd *exec.Cmd, terminal ssh.Pty, sizes <-chan ssh.Window) error {
	size := func(w ssh.Window) *pty.Winsize { return &pty.Winsize{Rows: uint16(w.Height), Cols: uint16(w.Width)} }
	cmd.Env = append(cmd.Env, "TERM="+terminal.Term)
	master, err := pty.StartWithSize(cmd, size(terminal.Window))
	if err != nil {
		return err
	}
	defer master.Close()
	go func() {
		for w := range sizes {
			_ = pty.Setsize(master, size(w)) // The command has ended.
		}
	}()
	go func() { _, _ = io.Copy(master, s) }()
	shown := make(chan struct{})
	go func() {
		defer close(shown)
		streams, _ := s.Stderr().(bothStreams)
		_, _ = io.Copy(streams.stdout, master) // A terminal's output ends with an error.
	}()
	// What the command has left in the background may keep the terminal open.
	const lastOutputWithin = 2 * time.Second
	err = cmd.Wait()
	select {
	case <-shown:
	case <-time.After(lastOutputWithin):
	}
	return err
}

// finish ends a session with the code that a shell would give.
func finish(s ssh.Session, err error) {
	const exitSignalled, exitUnstarted = 128, 127
	code := 0
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code = exit.ExitCode()
		if status, _ := exit.Sys().(syscall.WaitStatus); status.Signaled() {
			code = exitSignalled + int(status.Signal())
		}
	} else if err != nil {
		code = exitUnstarted
		_, _ = fmt.Fprintln(s.Stderr(), "sublet:", err)
	}
	_ = s.Exit(code) // The client has gone.
}
