//go:build linux

// Package chaos runs a fleet of real processes through seeded faults, and checks that nothing is lost or leaks.
//
// Three servers and four members each have a network namespace and a small disk. They are killed, frozen, unplugged,
// partitioned and filled up while guests are moved about. Its power cuts keep unsynced writes.
//
// It first moves into namespaces of its own, so it reaches no network, sees no process that it did not start,
// and leaves nothing behind.
package chaos

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/sublet/sublet/e2e/harness"
)

var (
	seed     = flag.Uint64("seed", 1, "chooses the faults")
	duration = flag.Duration("duration", 30*time.Second, "how long faults go on")
)

const enclosed = "SUBLET_CHAOS_ENCLOSED"

func TestMain(m *testing.M) {
	if os.Getenv(enclosed) != "" {
		harness.Main(m)
	}
	args := []string{"--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"}
	if os.Geteuid() != 0 {
		args = append(args, "--user", "--map-root-user")
	}
	// The shell stays as the first process, to reap keepers whose agents were killed.
	args = append(args, "sh", "-c", `"$@"; exit $?`, "sh")
	cmd := exec.CommandContext(context.Background(), "unshare", append(args, os.Args...)...)
	cmd.Env = append(os.Environ(), enclosed+"=1", "SUDO_USER=", "PATH="+os.Getenv("PATH")+":/usr/sbin")
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = os.Stdout, os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Run(); err != nil {
		if !errors.As(err, new(*exec.ExitError)) {
			fmt.Fprintln(os.Stderr, "a chaos run needs unshare, nsenter and ip:", err)
		}
		os.Exit(1)
	}
}
