//go:build linux

// Package network tests fleets of several machines: joining, leaving, TLS and a bus of three servers.
// Each machine is a home of its own, and nothing listens outside loopback or a namespace that a test has made.
package network

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// These lie below the ports that the kernel hands out.
const clientPort, peerPort = ":14222", ":16222"

var hosts atomic.Uint32

// newHost returns a loopback address that no other test uses, so that a server's ports can be known before it starts.
func newHost() string {
	pid := os.Getpid()
	return fmt.Sprintf("127.%d.%d.%d", 1+(pid>>8)%250, pid&0xff, 1+hosts.Add(1)%250)
}

func need(t *testing.T, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not installed; .ci/run names its package", program)
		}
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
