//go:build linux

// Package guesttest turns a test binary into a guest that tries things and says how each went,
// and makes an owner's things for it to try.
package guesttest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The first arguments that Dispatch acts on.
const (
	// Try is followed by attempts, each VERB or VERB:TARGET.
	Try = "--try"
	// Stay does the same, and then waits to be stopped.
	Stay = "--try-and-stay"
	// Without is followed by what a machine is to lack, "namespaces", "landlock" or both with a comma,
	// and a command to run so.
	Without = "--without"
)

const allowed, finished = "ok", "finished"

// Dispatch takes over a process that was given one of the arguments above, and returns in any other.
func Dispatch() {
	if len(os.Args) < 2 {
		return
	}
	switch os.Args[1] {
	case Without:
		fmt.Fprintln(os.Stderr, execWithout(os.Args[2], os.Args[3:]))
		os.Exit(1)
	case Try, Stay:
		for _, attempt := range os.Args[2:] {
			verb, target, _ := strings.Cut(attempt, ":")
			outcome := allowed
			if err := verbs[verb](target); err != nil {
				outcome = strconv.Quote(err.Error())
			}
			fmt.Printf("%s\t%s\n", attempt, outcome)
		}
		if fmt.Println(finished); os.Args[1] == Stay {
			time.Sleep(time.Hour)
		}
		os.Exit(0)
	}
}

// Outcomes reads a guest's output. It returns nil until the guest has tried everything,
// and then each attempt's error or nil.
func Outcomes(output string) map[string]error {
	outcomes := map[string]error{}
	for line := range strings.SplitSeq(output, "\n") {
		switch attempt, outcome, ok := strings.Cut(line, "\t"); {
		case line == finished:
			return outcomes
		case outcome == allowed:
			outcomes[attempt] = nil
		case ok:
			outcomes[attempt] = errors.New(outcome)
		}
	}
	return nil
}

var verbs = map[string]func(target string) error{
	"read":  func(path string) error { _, err := os.ReadFile(path); return err },
	"write": func(path string) error { return os.WriteFile(os.ExpandEnv(path), []byte("written\n"), 0o644) },
	"rename": func(dir string) error {
		return errors.Join(os.MkdirAll(dir+"/sub", 0o755), os.WriteFile(dir+"/moved", nil, 0o644),
			os.Rename(dir+"/moved", dir+"/sub/moved"))
	},
	// The kernel checks this signal like any other, and by default it does nothing.
	"signal": func(pid string) error {
		n, err := strconv.Atoi(pid)
		if err != nil || n <= 1 {
			panic("not the id of one process: " + pid)
		}
		return syscall.Kill(n, syscall.SIGWINCH)
	},
	"dial":       func(address string) error { return dial("unix", address) },
	"connect":    func(address string) error { return dial("tcp", address) },
	"own-socket": func(address string) error { return talkToSelf("unix", os.ExpandEnv(address)) },
	"own-port":   func(string) error { return talkToSelf("tcp", "127.0.0.1:0") },
	"keyring": func(string) error {
		_, err := unix.KeyctlGetKeyringID(unix.KEY_SPEC_THREAD_KEYRING, true)
		return err
	},
	"untag":       func(string) error { return unix.Setrlimit(unix.RLIMIT_LOCKS, &unix.Rlimit{}) },
	"other-limit": func(string) error { return unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}) },
	"privilege": func(string) error {
		var held [2]unix.CapUserData
		if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &held[0]); err != nil {
			panic(err)
		}
		if os.Geteuid() != 0 && held[0].Permitted|held[1].Permitted == 0 {
			return errors.New("it is not root, and has no capability")
		}
		return nil
	},
}

func dial(network, address string) error {
	conn, err := new(net.Dialer).DialContext(context.Background(), network, address)
	if err != nil {
		return err
	}
	return conn.Close()
}

func talkToSelf(network, address string) error {
	listener, err := new(net.ListenConfig).Listen(context.Background(), network, address)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	near, err := new(net.Dialer).DialContext(context.Background(), network, listener.Addr().String())
	if err != nil {
		return err
	}
	defer near.Close()
	far, err := listener.Accept()
	if err != nil {
		return err
	}
	defer far.Close()
	if _, err := near.Write([]byte{1}); err != nil {
		return err
	}
	_, err = io.ReadFull(far, make([]byte, 1))
	return err
}
