//go:build linux

// Package slurm runs Slurm's commands, and stock clients of them, as a confined user.
package slurm

import (
	"flag"
	"os"
	"testing"

	"github.com/sublet/sublet/e2e/harness"
)

func TestMain(m *testing.M) {
	if flag.Parse(); *record {
		os.Exit(m.Run())
	}
	harness.Main(m)
}
