package caller

import (
	"net"

	"github.com/prometheus/procfs"
)

// UID returns the account whose socket is connected from one TCP address of this machine to another.
func UID(from, to string) (uid int, found bool) {
	fs, _ := procfs.NewDefaultFS() // Then no socket is found.
	// The kernel's list may skip a socket while others come and go.
	for range 3 {
		//nolint:staticcheck // Netlink is quicker, but this is read once for each connection or scrape.
		for _, list := range []func() (procfs.NetTCP, error){fs.NetTCP, fs.NetTCP6} {
			sockets, _ := list() // A kernel may lack IPv6.
			for _, s := range sockets {
				local := net.TCPAddr{IP: s.LocalAddr, Port: int(s.LocalPort)}
				remote := net.TCPAddr{IP: s.RemAddr, Port: int(s.RemPort)}
				// A socket that has been closed has no inode, and is listed as root's.
				if s.Inode != 0 && local.String() == from && remote.String() == to {
					return int(s.UID), true
				}
			}
		}
	}
	return 0, false
}
