// Package home says where sublet keeps things on this machine.
package home

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
)

// Env names the variable that chooses the home.
const Env = "SUBLET_HOME"

// Home is the absolute path of the directory that holds a fleet's state and credentials.
type Home string

// At returns the home at dir or, if dir is "", the one that the environment names.
func At(dir string) (Home, error) {
	if dir == "" {
		dir = os.Getenv(Env)
	}
	if dir == "" {
		user, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("cannot tell where to keep state: %w; set %s", err, Env)
		}
		dir = filepath.Join(user, ".local", "state", "sublet")
	}
	abs, err := filepath.Abs(dir)
	return Home(abs), err
}

// Auth holds the fleet's keys and credentials.
func (h Home) Auth() string { return filepath.Join(string(h), "auth") }

// Store holds the bus's streams and buckets.
func (h Home) Store() string { return filepath.Join(string(h), "store") }

// Member holds one member's directories and records.
func (h Home) Member(name string) string { return filepath.Join(string(h), "members", name) }

func (h Home) addressFile() string { return filepath.Join(string(h), "bus.address") }

// Address returns the HOST:PORT on which the fleet's bus last listened, or "" if it never has.
func (h Home) Address() (string, error) {
	text, err := os.ReadFile(h.addressFile())
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return strings.TrimSpace(string(text)), err
}

// SetAddress records where the bus listens.
func (h Home) SetAddress(address string) error {
	return WriteFile(h.addressFile(), []byte(address+"\n"))
}

func (h Home) upFile() string { return filepath.Join(string(h), "up.members") }

// UpMembers returns how many members `sublet up` last ran here, or 0.
func (h Home) UpMembers() int {
	text, _ := os.ReadFile(h.upFile()) // It has never run here.
	count, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return count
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
