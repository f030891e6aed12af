//go:build linux

// Package harness runs the real sublet binary as real processes, for the end-to-end tests and the benchmarks.
package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
	"testing"
)

// Bin is the directory that Main has built sublet and the test guest into.
var Bin string

// Sublet is the path of the binary under test.
func Sublet() string { return filepath.Join(Bin, "sublet") }

// Guest is the path of the test guest.
func Guest() string { return filepath.Join(Bin, "guest") }

// Main builds the binaries and runs a package's tests. With SUBLET_TEST_RACE set, sublet has the race detector.
func Main(m *testing.M) {
	// Under nohup, every process that a test starts would ignore being hung up on.
	if signal.Ignored(syscall.SIGHUP) {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
	// The environment of whoever runs the tests would come along with all their work.
	_, _ = os.Unsetenv("CONDA_PREFIX"), os.Unsetenv("VIRTUAL_ENV") // It cannot fail on Linux.
	code, err := run(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

func run(m *testing.M) (code int, err error) {
	if Bin, err = os.MkdirTemp("", "sublet-bin-"); err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(Bin)) }()
	// Some tests run as another user.
	if err := os.Chmod(Bin, 0o755); err != nil {
		return 0, err
	}
	const module = "github.com/sublet/sublet"
	// Every package of tests links it anew, which takes half as long without debugging information.
	sublet := []string{"build", "-ldflags=-w", "-o", Sublet()}
	if os.Getenv("SUBLET_TEST_RACE") != "" {
		sublet = append(sublet, "-race")
	}
	for _, args := range [][]string{
		append(sublet, module+"/cmd/sublet"), {"build", "-o", Guest(), module + "/e2e/guest"},
	} {
		if output, err := exec.CommandContext(context.Background(), "go", args...).CombinedOutput(); err != nil {
			return 0, fmt.Errorf("go %v: %w\n%s", args, err, output)
		}
	}
	return m.Run(), nil
}
