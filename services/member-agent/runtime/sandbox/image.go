//go:build linux

package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// A guest with an image gets the same view as any other, and then has its root changed to the image, inside that view.
// A dump and a restore stay outside. They run with capabilities, so they must not load the image's libraries.

// ImageRoot is where that view has the image. Inside the image it leads to the root, so that the paths which /proc
// gives for the guest's files hold on both sides.
const ImageRoot = Root + "/root"

const maxNamesFile = 1 << 20

func hasImage(l *pb.Launch) bool {
	return slices.ContainsFunc(l.GetView().GetLayers(), func(layer *pb.ShownLayer) bool { return layer.GetPath() == "/" })
}

// prepareImage fills the top layer of an image's overlay, which hides any links that the image has in these places.
func prepareImage(upper string) error {
	return cmp.Or(os.Mkdir(upper+"/proc", 0o755), os.Mkdir(upper+"/etc", 0o755), os.MkdirAll(upper+Root, 0o755),
		os.Symlink("../..", upper+ImageRoot))
}

// carried lists what the image is given of the view, besides /proc. Each is where it is there, but for the driver.
func carried(l *pb.Launch) (all []placed) {
	paths := []string{"/dev", "/sys", "/tmp", WorkPath, HomePath, UserHomePath, TmpPath}
	for i := range l.GetView().GetLayers() {
		paths = append(paths, layerPath(i))
	}
	for _, share := range l.GetSandbox().GetConfinement().GetShares() {
		paths = append(paths, share.GetPath())
	}
	if l.GetSandbox() == nil {
		paths = append(paths, l.GetPaths()...)
	}
	for _, path := range paths {
		all = append(all, placed{mountPoint{path: filepath.Clean(path)}, path})
	}
	for _, file := range l.GetView().GetDriver() {
		if file.GetSource() != "" {
			all = append(all, placed{mountPoint{path: file.GetPath()}, file.GetSource()})
		}
	}
	slices.SortStableFunc(all, func(a, b placed) int { return cmp.Compare(len(a.path), len(b.path)) })
	return all
}

// buildImage works from inside the image. Its files are written before it has /proc, through which a link could lead
// out.
func buildImage(l *pb.Launch) error {
	settings := map[string]string{}
	for _, file := range []string{"/etc/resolv.conf", "/etc/hosts"} {
		text, _ := os.ReadFile(file) // The member does without.
		settings[file] = string(text)
	}
	_, err := proc.OnSpareThread(func() (none struct{}, err error) {
		if err := cmp.Or(unix.Unshare(unix.CLONE_FS), changeRoot()); err != nil {
			return none, err
		}
		return none, asGuest(l, func() error { return furnishImage(l, settings) })
	})
	if err == nil {
		err = mountIntoImage(l)
	}
	if err != nil {
		return fmt.Errorf("in its image: %w", err)
	}
	return nil
}

// mountIntoImage mounts all that the guest has.
func mountIntoImage(l *pb.Launch) error {
	_, err := proc.OnSpareThread(func() (none struct{}, err error) {
		var all []placed
		for _, p := range carried(l) {
			source, err := os.OpenFile(p.source, unix.O_PATH, 0)
			if err != nil {
				continue // The guest would not have it without an image either.
			}
			defer source.Close()
			info, err := source.Stat()
			p.source, p.file = byFD(source), err == nil && !info.IsDir()
			all = append(all, p)
		}
		if err := cmp.Or(unix.Unshare(unix.CLONE_FS), bindAt(ImageRoot+"/proc", "/proc"), changeRoot()); err != nil {
			return none, err
		}
		if err := place(l, all); err != nil {
			return none, err
		}
		return none, placeOwn(l)
	})
	return err
}

// furnishImage writes the files that tell of the member and the guest, and the links to the driver's libraries.
func furnishImage(l *pb.Launch, settings map[string]string) error {
	for file, entry := range guestEntries(l) {
		var known []byte
		if info, err := os.Lstat(file); err == nil && info.Mode().IsRegular() && info.Size() <= maxNamesFile {
			known, _ = os.ReadFile(file) // The guest's own entry is what matters.
		}
		settings[file] = entry + string(known)
	}
	for file, text := range settings {
		if err := cmp.Or(os.RemoveAll(file), os.WriteFile(file, []byte(text), 0o644)); err != nil {
			return err
		}
	}
	for _, file := range l.GetView().GetDriver() {
		if file.GetSource() != "" {
			continue
		}
		if err := os.Remove(file.GetPath()); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		err := cmp.Or(os.MkdirAll(filepath.Dir(file.GetPath()), 0o755), os.Symlink(file.GetLinkTo(), file.GetPath()))
		if err != nil {
			return err
		}
	}
	return nil
}

func changeRoot() error { return cmp.Or(unix.Chroot(ImageRoot), unix.Chdir("/")) }

// enterImage changes the root of this process, and the launch's path to match, if the launch has an image.
func enterImage(l *pb.Launch) error {
	if !hasImage(l) {
		return nil
	}
	l.Path = cmp.Or(l.GetView().GetStartIn(), l.GetView().GetWorkdir(), WorkPath)
	return changeRoot()
}
