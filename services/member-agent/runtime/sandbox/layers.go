//go:build linux

package sandbox

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// disarmSetuid is for the thread that forks the owner's work under an account. A setuid program would take the
// libraries and settings that the work has put among the system's for the machine's, and so make it root.
func disarmSetuid(l *pb.Launch) error {
	coversSystem := func(layer *pb.ShownLayer) bool { return Workdir(layer.GetPath()) == WorkPath }
	if l.GetUid() == 0 || !slices.ContainsFunc(l.GetView().GetLayers(), coversSystem) {
		return nil
	}
	return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
}

func layerPath(number int) string { return filepath.Join(Root, "layers", strconv.Itoa(number)) }

// addLayers shows each layer beneath Root, from where it is bound at its own path once that can be made.
func (v *view) addLayers(l *pb.Launch) error {
	for i, layer := range l.GetView().GetLayers() {
		at := layerPath(i)
		if layer.GetPath() == "/" {
			at = ImageRoot
		}
		source := filepath.Join(staged(l, i), layer.GetFile())
		// Its user wrote the manifest, and a link would be followed here, among the member's own files.
		if info, err := os.Lstat(source); err == nil && layer.GetFile() != "" && !info.Mode().IsRegular() {
			return fmt.Errorf("%s: %q in its data is no regular file; submit it again", layer.GetPath(), layer.GetFile())
		}
		if err := v.mustBind(mount{at: at}, source); err != nil {
			return fmt.Errorf("%s: %w", layer.GetPath(), err)
		}
	}
	return nil
}

// placed is something to be bound at a path of the user's choosing.
type placed struct {
	mountPoint
	source string
}

// layersToPlace returns the layers that the working directory may cover, and those inside it. Each comes after any
// that it lies in.
func layersToPlace(l *pb.Launch) (outside, inside []placed) {
	workdir := cmp.Or(l.GetView().GetWorkdir(), WorkPath)
	own := []string{workdir, "/tmp"}
	for _, layer := range l.GetView().GetLayers() {
		if layer.GetWritten() != "" {
			own = append(own, layer.GetPath())
		}
	}
	var all []placed
	for i, layer := range l.GetView().GetLayers() {
		p := placed{mountPoint{path: layer.GetPath(), file: layer.GetFile() != "", workdir: workdir}, layerPath(i)}
		// An empty environment or file that stayed behind on the member would be taken for a real one.
		p.fleeting = (p.file || l.GetSandbox() == nil) &&
			!slices.ContainsFunc(own, func(top string) bool { return top != p.path && home.Within(top, p.path) })
		if p.path != "/" {
			all = append(all, p)
		}
	}
	slices.SortStableFunc(all, func(a, b placed) int { return cmp.Compare(len(a.path), len(b.path)) })
	for _, p := range all {
		if home.Within(workdir, p.path) {
			inside = append(inside, p)
		} else {
			outside = append(outside, p)
		}
	}
	return outside, inside
}

func place(l *pb.Launch, all []placed) error {
	for _, p := range all {
		if err := p.make(l); err != nil {
			return fmt.Errorf("making %s: %w", p.path, err)
		}
		if err := bindAt(p.path, p.source); err != nil {
			return fmt.Errorf("mounting %s: %w", p.path, err)
		}
	}
	return nil
}

// placeAll ends the building of a view with the working directory and the layers, at their submitter's paths.
func placeAll(l *pb.Launch) error {
	if hasImage(l) {
		return buildImage(l)
	}
	return placeOwn(l)
}

func placeOwn(l *pb.Launch) error {
	outside, inside := layersToPlace(l)
	if err := place(l, outside); err != nil {
		return err
	}
	if err := placeWorkdir(l); err != nil {
		return err
	}
	return place(l, inside)
}
