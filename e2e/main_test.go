//go:build linux

// Package e2e tests the real binary, as real processes on a real bus.
//
// Tests that read real load do not call t.Parallel, and so have the machine to themselves.
package e2e

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// calmFleet is `sublet up` for a test that runs beside others.
func calmFleet(t *testing.T, members int) *harness.Fleet {
	t.Parallel()
	f := harness.New(t)
	f.Up(members, harness.Calm...)
	return f
}

func need(t *testing.T, program, how string) string {
	path, err := exec.LookPath(program)
	if err != nil {
		t.Skipf("%s is not installed; %s", program, how)
	}
	return path
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}
