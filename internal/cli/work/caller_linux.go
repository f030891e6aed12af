package work

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/prometheus/procfs"
)

// ownAccount refuses a connection over loopback from any account but this one and root. A forwarded notebook would
// otherwise run code for everyone who can log in to the machine.
func ownAccount(conn net.Conn) error {
	const advice = "`sublet forward --any-account` lets it in"
	// The kernel's list may skip a socket while others come and go.
	for range 3 {
		switch uid, found := callerOf(conn); {
		case !found:
		case uid == 0 || uid == os.Getuid():
			return nil
		default:
			return fmt.Errorf("refused a connection from another account here, with the uid %d; %s", uid, advice)
		}
	}
	return errors.New("refused a connection whose account is not known, as it has been closed already; " + advice)
}

func callerOf(conn net.Conn) (uid int, found bool) {
	fs, _ := procfs.NewDefaultFS() // Then no socket is found.
	//nolint:staticcheck // Netlink is quicker, but this is read once for each connection.
	for _, list := range []func() (procfs.NetTCP, error){fs.NetTCP, fs.NetTCP6} {
		sockets, _ := list() // A kernel may lack IPv6.
		for _, s := range sockets {
			from := net.TCPAddr{IP: s.LocalAddr, Port: int(s.LocalPort)}
			to := net.TCPAddr{IP: s.RemAddr, Port: int(s.RemPort)}
			// A socket that has been closed has no inode, and is listed as root's.
			if s.Inode != 0 && from.String() == conn.RemoteAddr().String() && to.String() == conn.LocalAddr().String() {
				return int(s.UID), true
			}
		}
	}
	return 0, false
}
