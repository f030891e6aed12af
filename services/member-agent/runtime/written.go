//go:build linux

package runtime

import (
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers/index"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// writtenToLayer names something that a guest has made, changed or removed in its environment or image, as pip would.
// Python makes its caches again.
func writtenToLayer(run *pb.Run) (path string) {
	upAt := run.GetStartedUnix() + run.GetUpAt() - run.GetStartedAt()
	for _, layer := range run.GetLaunch().GetView().GetLayers() {
		if layer.GetWritten() == "" || path != "" {
			continue
		}
		upper := os.DirFS(sandbox.Written(layer.GetWritten()))
		_ = fs.WalkDir(upper, ".", func(name string, entry fs.DirEntry, err error) error { // It is given no error.
			if err == nil && entry.IsDir() && entry.Name() == "__pycache__" {
				return fs.SkipDir
			}
			// What cannot be read may be the guest's.
			if err != nil || isGuests(layer, name, entry, upAt) {
				path = filepath.Join(layer.GetPath(), name)
				return fs.SkipAll
			}
			return nil
		})
	}
	return path
}

// isGuests judges a name in an overlay's upper directory. A command may write before it is known to be up, so the time
// decides only for what the sandbox makes too: mount points, and an image's settings and links.
func isGuests(layer *pb.ShownLayer, name string, entry fs.DirEntry, upAt int64) bool {
	info, err := entry.Info()
	if err != nil {
		return true
	}
	late, image := content.ChangedAt(info) > upAt, layer.GetPath() == "/"
	switch info.Mode().Type() {
	case fs.ModeDir:
		return late && !onlyCopiedUp(layer, name)
	case fs.ModeSymlink:
		return late || !image
	case 0:
		return late || info.Size() > 0 && (!image || filepath.Dir(name) != "etc")
	}
	// A removed name is marked by a device.
	return true
}

// onlyCopiedUp reports whether a directory is no change in itself: it has not been put in place of one of the layer's,
// and either is the layer's or is judged by what it holds. An arriving layer has not made all its directories yet.
func onlyCopiedUp(layer *pb.ShownLayer, name string) bool {
	upper := filepath.Join(sandbox.Written(layer.GetWritten()), name)
	if _, err := unix.Lgetxattr(upper, "user.overlay.opaque", nil); err == nil {
		return false
	}
	if entries, _ := os.ReadDir(upper); len(entries) > 0 { // The walk reports a failure.
		return true
	}
	_, err := os.Lstat(filepath.Join(index.Files(layer.GetDir()), name))
	if err != nil && layer.GetSetupWrote() != "" {
		_, err = os.Lstat(filepath.Join(sandbox.Written(layer.GetSetupWrote()), name))
	}
	return err == nil
}
