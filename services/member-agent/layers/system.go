//go:build linux

package layers

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Libc is the version of the member's GNU C library, such as "2.36", or "" if it has another.
func Libc(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	said, _ := exec.CommandContext(ctx, "getconf", "GNU_LIBC_VERSION").Output() // Others do not know that name.
	version, _ := strings.CutPrefix(strings.TrimSpace(string(said)), "glibc ")
	return version
}

// LibraryPath returns the directories of those of a layer's libraries that the member lacks.
func LibraryPath(libraries []string) (dirs []string) {
	system, _ := filepath.Glob("/usr/lib/*-linux-gnu") // The pattern is sound.
	system = append(system, "/lib64", "/usr/lib64", "/usr/lib")
	for _, library := range libraries {
		if !slices.ContainsFunc(system, func(dir string) bool {
			_, err := os.Stat(filepath.Join(dir, filepath.Base(library)))
			return err == nil
		}) {
			dirs = append(dirs, filepath.Dir(library))
		}
	}
	return dirs
}
