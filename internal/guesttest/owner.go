//go:build linux

package guesttest

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

// Nobody is the uid of the ordinary user that tests stand in for when they run as root.
const Nobody = 65534

// Ordinary returns the credential for a process that must not be root, or nil where the test is not.
func Ordinary() *syscall.Credential {
	if os.Geteuid() != 0 {
		return nil
	}
	return &syscall.Credential{Uid: Nobody, Gid: Nobody}
}

// Owner holds an attempt on each of an owner's things. The file and the sockets are open to every uid,
// so that no mode does a sandbox's work.
type Owner struct{ File, Process, PathSocket, AbstractSocket, Port string }

// NewOwner makes those things in a new directory, until the test ends.
func NewOwner(t testing.TB, home string, user *syscall.Credential) Owner {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	file, socket := filepath.Join(home, "diary"), filepath.Join(home, "socket")
	must(errors.Join(os.Mkdir(home, 0o755), os.WriteFile(file, nil, 0o644), os.Chmod(home, 0o755), os.Chmod(file, 0o644)))
	for _, address := range []string{socket, "@" + socket} {
		listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", address)
		must(err)
		t.Cleanup(func() { _ = listener.Close() })
	}
	port, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(err)
	t.Cleanup(func() { _ = port.Close() })
	must(os.Chmod(socket, 0o777))
	process := exec.CommandContext(t.Context(), "sleep", "3600")
	process.SysProcAttr = &syscall.SysProcAttr{Credential: user, Pdeathsig: syscall.SIGKILL}
	must(process.Start())
	t.Cleanup(func() { _ = process.Wait() }) // The end of the test kills it.
	return Owner{
		"read:" + file, fmt.Sprint("signal:", process.Process.Pid), "dial:" + socket, "dial:@" + socket,
		fmt.Sprint("connect:", port.Addr()),
	}
}

// Install copies the test binary into a directory, since the go command leaves it where no other uid can reach.
func Install(dir string) (string, error) {
	path := filepath.Join(dir, "tester")
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return "", err
	}
	return path, errors.Join(os.WriteFile(path, self, 0o755), os.Chmod(path, 0o755), os.Chmod(dir, 0o755))
}
