package cli

import (
	"os"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// warnOfInput reports whether bytes wait on standard input. It neither reads nor refuses them, since they may be
// the rest of a `while read` loop's list, and it does not wait, since a CI job's input is often an idle pipe.
func (p printer) warnOfInput() bool {
	fd := int(os.Stdin.Fd())
	if n, err := unix.IoctlGetInt(fd, bytesWaiting); err != nil || int32(n) == 0 || term.IsTerminal(fd) {
		return false
	}
	p.remark("sublet: warning: standard input does not reach the command; ship it as a file and write " +
		"`sh -c 'COMMAND < FILE'`, or use `--each -` for a subtask a line. `< /dev/null` says that it is not meant for it")
	return true
}
