//go:build linux

package criu

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

const (
	// headBytes holds a library's build id. CRIU checks that again, and the size, as it restores.
	headBytes = 16 << 10
	maxMapped = 4096
)

// fingerprint returns "" for anything but a plain file that can be read.
// It opens nothing else, since opening a device may have effects.
func fingerprint(path string, resolve uint64) string {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: resolve})
	if err != nil {
		return ""
	}
	defer func() { _ = unix.Close(fd) }()
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Size == 0 {
		return ""
	}
	f, err := os.Open(fmt.Sprint("/proc/self/fd/", fd))
	if err != nil {
		return ""
	}
	defer f.Close()
	head, err := io.ReadAll(io.LimitReader(f, headBytes))
	if err != nil {
		return ""
	}
	return content.Sum(fmt.Append(head, stat.Size)).String()[:16]
}

// mappedFiles lists the code that processes have from the member. Their directories and layers are alike everywhere.
func mappedFiles(pids []int, view *pb.View) (files []*pb.MappedFile) {
	own := []string{cmp.Or(view.GetWorkdir(), sandbox.Root), sandbox.Root, "/tmp", "/dev"}
	for _, layer := range view.GetLayers() {
		own = append(own, layer.GetPath())
	}
	seen := map[string]bool{}
	for _, pid := range pids {
		for _, m := range mappings(pid) {
			path := m.Pathname
			if !m.Perms.Execute || !strings.HasPrefix(path, "/") || strings.HasSuffix(path, deleted) ||
				within(path, own...) || seen[path] {
				continue
			}
			if seen[path] = true; len(files) < maxMapped {
				files = append(files, &pb.MappedFile{
					Path:        []byte(path),
					Fingerprint: fingerprint(fmt.Sprintf("/proc/%d/map_files/%x-%x", pid, m.StartAddr, m.EndAddr), 0),
				})
			}
		}
	}
	return files
}

// Misfit names a file that a dump has mapped and this machine does not have alike, or returns "". It reads after the
// member's name. Only the paths that shows passes are looked at, or a dump could ask after any file of the owner's.
func Misfit(dump *pb.Image, shows func(path string) bool) string {
	for _, file := range dump.GetMapped()[:min(len(dump.GetMapped()), maxMapped)] {
		path, here := string(file.GetPath()), ""
		if shows(path) {
			here = fingerprint(path, unix.RESOLVE_NO_SYMLINKS)
		}
		switch {
		case here == file.GetFingerprint():
		case here == "":
			return fmt.Sprintf("lacks %.200s, which the process has loaded", path)
		default:
			return fmt.Sprintf("has another %.200s than the process has loaded", path)
		}
	}
	return ""
}
