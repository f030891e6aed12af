package work

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/sublet/sublet/internal/caller"
)

// ownAccount refuses a connection over loopback from any account but this one and root. A forwarded notebook would
// otherwise run code for everyone who can log in to the machine.
func ownAccount(conn net.Conn) error {
	const advice = "`sublet forward --any-account` lets it in"
	switch uid, found := caller.UID(conn.RemoteAddr().String(), conn.LocalAddr().String()); {
	case !found:
		return errors.New("refused a connection whose account is not known, as it has been closed already; " + advice)
	case uid != 0 && uid != os.Getuid():
		return fmt.Errorf("refused a connection from another account here, with the uid %d; %s", uid, advice)
	}
	return nil
}
