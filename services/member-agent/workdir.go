//go:build linux

package agent

import (
	"context"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// shipmentWithin keeps a store that is away from holding up a restart.
const shipmentWithin = 2 * time.Second

// fixedPaths reports whether guests here see their directories where they would on any other member.
func (a *agent) fixedPaths() bool { return a.confinement.GetNamespaces() && a.keeper.Mounts() }

// addView says where a launch sees its directories.
func (w *worker) addView(ctx context.Context, l *pb.Launch, v view, t tenant) error {
	if !w.agent.fixedPaths() {
		return nil
	}
	l.View = &pb.View{Workdir: sandbox.Workdir(v.spec.GetWorkdir()), Home: t.home, UserHome: t.userHome}
	// What a setup leaves must be whole wherever it is taken, so it may not build on, say, a local virtual environment.
	if l.GetKind() == pb.RunKind_RUN_KIND_SETUP {
		// It is shown the directories that the work needs, but a file beside its own is left to the command to ask for.
		l.Paths = slices.DeleteFunc(slices.Clone(l.GetPaths()), func(needed string) bool {
			info, err := os.Stat(needed)
			return err == nil && !info.IsDir() && filepath.Dir(needed) == l.GetView().GetWorkdir()
		})
		return nil
	}
	if t.confinement != nil || l.GetView().GetWorkdir() == sandbox.WorkPath {
		return nil
	}
	original, err := os.OpenRoot(l.GetView().GetWorkdir())
	if err != nil {
		return nil // It is on another machine.
	}
	defer original.Close()
	file := filepath.Join(filepath.Dir(l.GetPath()), "covered")
	if kind := l.GetKind(); kind == pb.RunKind_RUN_KIND_EXEC || kind == pb.RunKind_RUN_KIND_CHECK {
		// It joins its guest's overlay.
		l.View.CoveredFile = file
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, shipmentWithin)
	defer cancel()
	shipment, _ := w.shipment(ctx, v.spec) // Then its own files still cover their namesakes.
	c := cover{
		original: original, private: w.agent.Private, shipped: map[string]pb.EntryKind{},
		submittedAt: v.order.GetSubmittedAt(),
	}
	for _, entry := range shipment.GetEntries() {
		c.shipped[string(entry.GetPath())] = entry.GetKind()
	}
	if made, _ := w.prepared(ctx, v.spec); made != nil { // Likewise.
		for _, entry := range made.manifest.GetEntries() {
			if name := string(entry.GetPath()); c.shipped[name] == pb.EntryKind_ENTRY_KIND_UNSPECIFIED {
				// A directory that the setup made is covered whole, as a file is.
				c.shipped[name] = pb.EntryKind_ENTRY_KIND_FILE
			}
		}
	}
	covered, shows := c.walk(".")
	if !shows {
		return nil
	}
	l.View.CoveredFile = file
	return os.WriteFile(file, []byte(strings.Join(covered, "\x00")), 0o600)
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
