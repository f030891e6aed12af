//go:build linux

package sandbox

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxLinks is the kernel's own limit for one path.
const maxLinks = 40

// safeShares leaves out each share whose path leads through a writable one.
// A guest could put a link there, and so choose what the next guest is shown.
func safeShares(shares []*pb.Share) []*pb.Share {
	var writable []string
	for _, share := range shares {
		if share.GetWritable() {
			writable = append(writable, home.Resolve(share.GetPath()))
		}
	}
	return slices.DeleteFunc(slices.Clone(shares),
		func(share *pb.Share) bool { return leadsThrough(share.GetPath(), writable) })
}

// leadsThrough reports whether following a path looks a name up in or beneath one of these directories.
func leadsThrough(path string, dirs []string) bool {
	at, names := "/", strings.Split(path, "/")
	for links := 0; len(names) > 0; {
		name := names[0]
		if names = names[1:]; name == "" {
			continue
		}
		if links > maxLinks || slices.ContainsFunc(dirs, func(dir string) bool { return home.Within(dir, at) }) {
			return true
		}
		target, err := os.Readlink(filepath.Join(at, name))
		if err != nil {
			at = filepath.Join(at, name)
			continue
		}
		if links, names = links+1, append(strings.Split(target, "/"), names...); filepath.IsAbs(target) {
			at = "/"
		}
	}
	return false
}
