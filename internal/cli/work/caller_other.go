//go:build !linux

package work

import "net"

// ownAccount admits everyone, since only Linux says whose a socket is.
func ownAccount(net.Conn) error { return nil }
