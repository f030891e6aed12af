//go:build linux

package harness

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
)

// NeedCRIU skips a test on a machine whose members could not move processes.
func NeedCRIU(t testing.TB) {
	said, _ := exec.CommandContext(t.Context(), "criu", "--version").Output()
	if os.Geteuid() != 0 || !regexp.MustCompile(`Version: ([4-9]|\d\d)`).Match(said) {
		t.Skip("this needs root, and CRIU 4 on the PATH; .ci/get-criu puts one in .tools")
	}
}

// WithoutCRIU has the agents that are started from now on find only a CRIU that does not work.
func (f *Fleet) WithoutCRIU() {
	broken := f.Write("without-criu/criu", "#!/bin/sh\nexit 1\n")
	f.Env = append(f.Env, "PATH="+filepath.Dir(broken)+":"+os.Getenv("PATH"))
}
