package home

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Local is the home of an account's member where the usual one is on the network. There every machine that the user
// logs in to would run the same member, and guests' directories would be slow and take no overlay.
func Local() Home { return Home(fmt.Sprint("/var/tmp/sublet-", os.Geteuid())) }

// ours is false for a directory that another account has made, or could change.
func (h Home) ours() bool {
	info, err := os.Lstat(string(h))
	if err != nil || !info.IsDir() || info.Mode().Perm()&0o022 != 0 {
		return false
	}
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && int(stat.Uid) == os.Geteuid()
}

// OfMember returns the directory to give At for the home of a member that has joined.
func OfMember() string {
	if os.Getenv(Env) == "" && Local().ours() && Local().inUse() {
		return string(Local())
	}
	return ""
}

// ToJoin returns the directory to give At for the home of a member that is joining, and makes the local one.
func ToJoin() (string, error) {
	usual, err := usual()
	if err != nil || os.Getenv(Env) != "" || os.Geteuid() == 0 || !OnNetwork(string(usual)) {
		return OfMember(), nil //nolint:nilerr // At says that there is no home.
	}
	// A member that has its guests' files there stays.
	if members, _ := os.ReadDir(usual.Member("")); OfMember() == "" {
		for _, member := range members {
			if bound, _ := boundTo(usual.Member(member.Name())); bound == ThisMachine() {
				return "", nil
			}
		}
	}
	if _ = os.Mkdir(string(Local()), 0o700); !Local().ours() { // It may be there already.
		return "", fmt.Errorf("%s is on the network, and %s cannot be made this account's own; "+
			"set %s to a directory on a local disk", usual, Local(), Env)
	}
	return string(Local()), nil
}

// KeepFromCleaning keeps systemd-tmpfiles from deleting the local home's old files, until release is called.
func (h Home) KeepFromCleaning() (release func()) {
	dir, err := os.Open(string(h))
	if err == nil && h == Local() {
		_ = syscall.Flock(int(dir.Fd()), syscall.LOCK_SH) // Then the cleaner cannot lock it either.
	}
	return func() { _ = dir.Close() } // It was only held, if that.
}

// Machine tells one from another. Either part alone would not: machines made from one image can share an id.
type Machine struct{ Name, ID string }

// ThisMachine leaves empty what it cannot find.
func ThisMachine() Machine {
	name, _ := os.Hostname()
	id, _ := os.ReadFile("/etc/machine-id")
	return Machine{name, string(bytes.TrimSpace(id))}
}

func machineFile(dir string) string { return filepath.Join(dir, "machine") }

func boundTo(dir string) (Machine, error) {
	text, err := os.ReadFile(machineFile(dir))
	name, id, _ := strings.Cut(strings.TrimSuffix(string(text), "\n"), "\n")
	return Machine{name, id}, err
}

// Bind ties a member's directory to the first machine that asks, and refuses every other.
func Bind(dir string, here Machine) error {
	switch bound, err := boundTo(dir); {
	case errors.Is(err, fs.ErrNotExist):
		return WriteFile(machineFile(dir), []byte(here.Name+"\n"+here.ID+"\n"))
	case err != nil || bound == here:
		return err
	default:
		return fmt.Errorf("the member in %s is the machine %.80q, which shares that directory with this one; "+
			"lend this machine with a token of its own, or if it is the same machine, delete %s",
			dir, bound.Name, machineFile(dir))
	}
}
