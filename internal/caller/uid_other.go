//go:build !linux

package caller

import "os"

// UID takes every caller for this account, since only Linux says whose a socket is.
func UID(_, _ string) (uid int, found bool) { return os.Getuid(), true }
