//go:build linux

package harness

import (
	"os"
	"os/exec"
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
