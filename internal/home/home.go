// Package home says where sublet keeps things on this machine.
package home

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
)

// Env names the variable that chooses the home.
const Env = "SUBLET_HOME"

// GuestPathEnv names the variable with the PATH that an agent gives guests, if that is not its own.
const GuestPathEnv = "SUBLET_GUEST_PATH"

// Home is the absolute path of the directory that holds a fleet's state and credentials.
type Home string

// At returns the home at dir or, if dir is "", the one that the environment names.
func At(dir string) (Home, error) {
	if dir == "" {
		dir = os.Getenv(Env)
	}
	if dir == "" {
		usual, err := usual()
		if dir = string(usual); os.Geteuid() == 0 && !usual.inUse() && Installed.inUse() {
			return Installed, nil
		}
		if !usual.inUse() && Local().ours() {
			return Local(), nil
		}
		if err != nil {
			return "", fmt.Errorf("cannot tell where to keep state: %w; set %s", err, Env)
		}
	}
	abs, err := filepath.Abs(dir)
	return Home(abs), err
}

// Installed is where root's systemd units keep their state, since other accounts cannot pass through /root.
const Installed Home = "/var/lib/sublet"

func usual() (Home, error) {
	user, err := os.UserHomeDir()
	return Home(filepath.Join(user, ".local", "state", "sublet")), err
}

func (h Home) inUse() bool {
	_, err := os.Stat(h.siteFile())
	return err == nil
}

// ToInstall returns the directory to give At for a home that systemd is to run from.
func ToInstall() string {
	if usual, _ := usual(); os.Geteuid() == 0 && os.Getenv(Env) == "" && !usual.inUse() {
		return string(Installed)
	}
	return ""
}

// Private lists the directories that may hold this account's keys: this home, the usual one and the local one.
func (h Home) Private() []string {
	dirs := []string{Resolve(string(h))}
	if usual, err := usual(); err == nil && Resolve(string(usual)) != dirs[0] {
		dirs = append(dirs, Resolve(string(usual)))
	}
	if h != Local() && Local().ours() {
		dirs = append(dirs, Resolve(string(Local())))
	}
	return dirs
}

// Resolve follows the links in as much of a path as exists.
func Resolve(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil || filepath.Dir(path) == path {
		return cmp.Or(resolved, path)
	}
	return filepath.Join(Resolve(filepath.Dir(path)), filepath.Base(path))
}

// Within reports whether a path is top or lies beneath it.
func Within(top, path string) bool {
	rest, err := filepath.Rel(top, path)
	return err == nil && filepath.IsLocal(rest)
}

// Forget removes all that ties a home to a fleet that it had joined.
func (h Home) Forget() error {
	err := errors.Join(os.RemoveAll(h.Auth("")), os.RemoveAll(h.CA()), os.RemoveAll(h.siteFile()))
	// These were sublet's choice of directory, and not one that somebody made for it.
	if usual, _ := usual(); err == nil && (h == Installed || h == Local() || h == usual) {
		for _, path := range []string{h.siteLock(), h.Member(""), string(h)} {
			_ = os.Remove(path) // It holds something else.
		}
	}
	return err
}

// Auth names a file among the home's keys and credentials, or with "" their directory.
func (h Home) Auth(name string) string { return filepath.Join(string(h), "auth", name) }

// CA is the file of the certificates that the bus is checked against.
func (h Home) CA() string { return filepath.Join(string(h), "ca.pem") }

// Store names a part of what the bus's server keeps, or with "" all of it.
func (h Home) Store(name string) string { return filepath.Join(string(h), "store", name) }

// Member holds one member's directories and records.
func (h Home) Member(name string) string { return filepath.Join(string(h), "members", name) }

func (h Home) upFile() string { return filepath.Join(string(h), "up.members") }

// UpMembers returns how many members `sublet up` last ran here, and whether it has run.
func (h Home) UpMembers() (count int, ran bool) {
	text, _ := os.ReadFile(h.upFile()) // It has never run here.
	count, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return count, err == nil
}

// SetUpMembers records how many members `sublet up` runs.
func (h Home) SetUpMembers(count int) error { return WriteFile(h.upFile(), fmt.Appendln(nil, count)) }

// WriteFile replaces a private file atomically and durably.
func WriteFile(path string, data []byte) error {
	if err := renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(filepath.Dir(path))); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
}

// SyncDir makes the names in a directory durable.
func SyncDir(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// ErrLocked means that another process holds a lock.
var ErrLocked = errors.New("in use by another process")

// Lock creates a private directory and takes a named lock in it, until the result is closed or the process ends.
func Lock(dir, name string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("%w; set %s to a directory that you can write to", err, Env)
	}
	lock := flock.New(filepath.Join(dir, name+".lock"))
	locked, err := lock.TryLock()
	if err == nil && !locked {
		err = ErrLocked
	}
	return lock, err
}

// Lenders lists the homes in which an owner's members may be: the one that the environment names,
// or else the usual one, root's installed one and the local one.
func Lenders() ([]Home, error) {
	if os.Getenv(Env) != "" {
		h, err := At("")
		return []Home{h}, err
	}
	if usual, err := usual(); err == nil {
		homes := slices.Compact([]Home{Home(Resolve(string(usual))), Home(Resolve(string(Installed)))})
		if Local().ours() {
			homes = append(homes, Local())
		}
		return homes, nil
	}
	return []Home{Installed}, nil
}
