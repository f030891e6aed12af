//go:build linux

package workdir

import (
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"

	"context"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

// Cover returns the names to hide in the real directory that a job was shipped from, and whether anything there is
// left to show. It is for a guest that sees its own directory laid over that one. The private directories are hidden.
func (m *Member) Cover(ctx context.Context, j Job, original *os.Root, private []string) (covered []string, shows bool) {
	ctx, cancel := context.WithTimeout(ctx, shipmentWithin)
	defer cancel()
	c := cover{original, private, map[string]pb.EntryKind{}, j.Order.GetSubmittedAt()}
	// If either cannot be had, its own files still cover their namesakes.
	if made, _ := m.Setup(ctx, j); made != nil {
		for _, name := range content.Names(made.Manifest) {
			// A directory that the setup made is covered whole, as a file is.
			c.shipped[name] = pb.EntryKind_ENTRY_KIND_FILE
		}
	}
	shipment, _ := m.shipment(ctx, j)
	for _, entry := range shipment.GetEntries() {
		c.shipped[string(entry.GetPath())] = entry.GetKind()
	}
	return c.walk(".")
}

// cover sorts the names in the directory that work was shipped from into those that it may see there, and the rest.
type cover struct {
	original    *os.Root
	private     []string
	shipped     map[string]pb.EntryKind
	submittedAt int64
}

// walk returns the topmost names to cover beneath a shipped directory, and whether anything there is left to show.
func (c cover) walk(dir string) (covered []string, shows bool) {
	entries, _ := fs.ReadDir(c.original.FS(), dir) // What cannot be listed is covered whole.
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		kind, shipped := c.shipped[name]
		switch {
		case kind == pb.EntryKind_ENTRY_KIND_DIRECTORY && entry.IsDir():
			if beneath, some := c.walk(name); some {
				covered, shows = append(covered, beneath...), true
				continue
			}
		case !shipped && !c.hides(filepath.Join(c.original.Name(), name)):
			shows = true
			continue
		}
		covered = append(covered, name)
	}
	return covered, shows
}

// hides is true of the fleet's own home, and of what was made after a task was submitted. That may be the results of
// another task, such as a checkpoint that this one would take for its own.
func (c cover) hides(path string) bool {
	if slices.ContainsFunc(c.private, func(dir string) bool { return home.Resolve(dir) == path }) {
		return true
	}
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &stat)
	born := time.Unix(stat.Btime.Sec, int64(stat.Btime.Nsec)).UnixNano()
	return err == nil && c.submittedAt != 0 && born > c.submittedAt
}
