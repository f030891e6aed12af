package cli

import (
	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// WatchInput warns if bytes wait on standard input: at once or, since they may be slow to come, when done is called.
// It neither reads nor refuses them, since they may be the rest of a `while read` loop's list,
// and it does not wait, since a CI job's input is often an idle pipe.
func (p Printer) WatchInput(advice string) (done func()) {
	var warned bool
	look := func() {
		if n, err := unix.IoctlGetInt(unix.Stdin, bytesWaiting); err == nil && n != 0 && !warned &&
			!term.IsTerminal(unix.Stdin) {
			warned = true
			p.Remark("sublet: warning: standard input does not reach the command; "+
				"%s, or add `< /dev/null` if it is not meant to", advice)
		}
	}
	look()
	return look
}
