//go:build linux

package sshd

import (
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/gliderlabs/ssh"
	gossh "golang.org/x/crypto/ssh"
)

// stdio is the process's input and output as a connection. The tunnel that carries it has the deadlines.
type stdio struct{}

func (stdio) Read(p []byte) (int, error)       { return os.Stdin.Read(p) }
func (stdio) Write(p []byte) (int, error)      { return os.Stdout.Write(p) }
func (stdio) Close() error                     { return os.Stdout.Close() }
func (stdio) LocalAddr() net.Addr              { return &net.UnixAddr{} }
func (stdio) RemoteAddr() net.Addr             { return &net.UnixAddr{} }
func (stdio) SetDeadline(time.Time) error      { return nil }
func (stdio) SetReadDeadline(time.Time) error  { return nil }
func (stdio) SetWriteDeadline(time.Time) error { return nil }

// The library adds a carriage return to each line feed of a session with a terminal, which spoils the screen of a
// program that draws. So a session's stderr, which it passes on as it is, also leads to the bare stdout.
type (
	newChannel  struct{ gossh.NewChannel }
	channel     struct{ gossh.Channel }
	bothStreams struct {
		io.ReadWriter
		stdout io.Writer
	}
)

func openSession(server *ssh.Server, conn *gossh.ServerConn, opening gossh.NewChannel, ctx ssh.Context) {
	ssh.DefaultSessionHandler(server, conn, newChannel{opening}, ctx)
}

func (n newChannel) Accept() (gossh.Channel, <-chan *gossh.Request, error) {
	c, requests, err := n.NewChannel.Accept()
	return channel{c}, requests, err
}

func (c channel) Stderr() io.ReadWriter { return bothStreams{c.Channel.Stderr(), c.Channel} }

// forward connects a channel to an address, as the guest itself could. Unlike the library's handler, it lets either
// side close its half alone.
func forward(_ *ssh.Server, _ *gossh.ServerConn, opening gossh.NewChannel, ctx ssh.Context) {
	var to struct {
		Host     string
		Port     uint32
		From     string
		FromPort uint32
	}
	var conn net.Conn
	err := gossh.Unmarshal(opening.ExtraData(), &to)
	if err == nil {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(to.Host, fmt.Sprint(to.Port)))
	}
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		_ = opening.Reject(gossh.ConnectionFailed, fmt.Sprint(err)) // The client has gone.
		return
	}
	defer func() { _ = tcp.Close() }()
	c, requests, err := opening.Accept()
	if err != nil {
		return
	}
	defer func() { _ = c.Close() }()
	// Whatever goes wrong in one direction is that direction's end.
	var sending sync.WaitGroup
	sending.Go(func() {
		_, _ = io.Copy(tcp, c)
		_ = tcp.CloseWrite()
	})
	go func() {
		// The requests end when the client has closed the whole channel.
		gossh.DiscardRequests(requests)
		_ = tcp.CloseRead()
	}()
	_, _ = io.Copy(c, tcp)
	_ = c.CloseWrite()
	sending.Wait()
}
