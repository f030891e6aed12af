package work

import (
	"net"
	"os"
	"strings"
	"testing"
)

func TestAForwardedPortAdmitsOnlyItsOwnAccount(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := listenLocally(0)
	must(err)
	defer func() { _ = listener.Close() }()
	caller, err := new(net.Dialer).DialContext(t.Context(), "tcp", listener.Addr().String())
	must(err)
	conn, err := listener.Accept()
	must(err)
	defer conn.Close()
	refused := func(why string) {
		t.Helper()
		if err := ownAccount(conn); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("got %v, want a refusal with %q", err, why)
		}
	}

	must(ownAccount(conn))
	must(caller.(*net.TCPConn).CloseWrite())
	must(ownAccount(conn))

	// Only root can give a socket to another account.
	if os.Geteuid() == 0 {
		socket, err := caller.(*net.TCPConn).File()
		must(err)
		must(socket.Chown(4242, 4242))
		refused("uid 4242")
		must(socket.Close())
	}
	must(caller.Close())
	refused("closed already")
}
