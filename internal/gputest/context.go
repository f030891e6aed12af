//go:build linux

package gputest

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Context is a process's own hold on its cards.
type Context struct{ dir string }

// Join puts the calling process on some cards of one machine, until it dies. under is that machine's Dir or Root.
func Join(under string, uuids []string, mib int, busy bool) (*Context, error) {
	machine, _, err := findCard(under, uuids[0])
	if err != nil {
		return nil, err
	}
	key := "joined-" + rand.Text()
	draft, dir := filepath.Join(machine, "processes", "."+key), filepath.Join(machine, "processes", key)
	if err := errors.Join(makeDir(draft), holdAlive(filepath.Join(draft, "alive"))); err != nil {
		return nil, err
	}
	for _, uuid := range uuids {
		_, card, err := findCard(machine, uuid)
		if err != nil {
			return nil, err
		}
		if err := writeUse(draft, Process{Card: card, MiB: mib, Busy: busy}); err != nil {
			return nil, err
		}
	}
	return &Context{dir}, os.Rename(draft, dir)
}

// Blocked reports whether a CUDA call would now wait.
func (c *Context) Blocked() bool { return stateIn(c.dir) != Running }

// A process in a PID namespace does not know the id that the agent sees. The kernel translates that of a lock's holder.
func holdAlive(path string) error {
	if err := write(path, ""); err != nil {
		return err
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return unix.FcntlFlock(uintptr(fd), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
}

func findCard(under, uuid string) (machine string, card int, err error) {
	for _, pattern := range []string{"card*", "machine-*/card*"} {
		paths, _ := filepath.Glob(filepath.Join(under, pattern)) // A bad pattern finds nothing.
		for _, path := range paths {
			if text, _ := os.ReadFile(path); strings.HasPrefix(string(text), uuid+" ") {
				_, err = fmt.Sscanf(filepath.Base(path), "card%d", &card)
				return filepath.Dir(path), card, err
			}
		}
	}
	return "", 0, fmt.Errorf("no card under %s is called %q", under, uuid)
}
