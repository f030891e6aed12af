//go:build linux

package supervisor

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Original returns the directory of a supervisor that runs on this machine and of which dir is a copy, or "". The two
// have one tag, so a supervisor in dir would take the other's guests for its predecessor's, and stop them.
func Original(dir string) string {
	own, err := os.Stat(dir)
	tag := Tag(dir)
	if err != nil || tag == 0 {
		return ""
	}
	found, _ := new(proc.Finder).Find() // Then no guest can be found either.
	original := ""
	for _, pid := range found[tag] {
		open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid)) // The pattern is sound.
		for _, fd := range open {
			lock, _ := os.Readlink(fd) // It has been closed.
			theirs, err := os.Stat(filepath.Dir(lock))
			switch {
			case err != nil || filepath.Base(lock) != LockName+".lock":
			case os.SameFile(own, theirs):
				return ""
			case Tag(filepath.Dir(lock)) == tag:
				original = filepath.Dir(lock)
			}
		}
	}
	return original
}
