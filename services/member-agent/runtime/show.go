//go:build linux

package runtime

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

func imageOf(spec *pb.Spec) *pb.Layer {
	if i := slices.IndexFunc(spec.GetLayers(), func(l *pb.Layer) bool { return l.GetKind() == fleet.ImageLayer }); i >= 0 {
		return spec.GetLayers()[i]
	}
	return nil
}

// checkLayers refuses what this member cannot show safely, whatever the leader says.
func (m *Machine) checkLayers(spec *pb.Spec) error {
	if why := m.CannotShowLayers(); why != "" {
		return errors.New("this member cannot show an environment, data or an image, as " + why)
	}
	for _, layer := range spec.GetLayers() {
		if err := definition.CheckLayer(layer); err != nil {
			return fmt.Errorf("its %s: %w", nameOf(layer), err)
		}
	}
	if fleet.MobilityOf(spec).Insists {
		return checkDumpable(spec)
	}
	return nil
}

// checkDumpable refuses layers from which a dump could load its programs.
func checkDumpable(spec *pb.Spec) error {
	if layer := fleet.SystemLayer(spec); layer != nil {
		return fmt.Errorf("its %s lies among the system's files, which work with migrate: process may not replace; "+
			"put it elsewhere, or use migrate: state", nameOf(layer))
	}
	return nil
}

// writtenDir is where a kind of run keeps what it writes to its layers, beside the directory that it works in.
func writtenDir(beside string, kind pb.RunKind) string {
	return filepath.Join(beside, "written."+fleet.Word(kind))
}

// addLayers completes a launch's view. What a guest writes to a layer lasts for that run, and what its setup has
// written for as long as that setup's HOME.
func (g *Guest) addLayers(ctx context.Context, l *pb.Launch, v reconcile.View, u user, launched bool) (err error) {
	if len(v.Spec.GetLayers()) == 0 {
		return nil
	}
	if kind := l.GetKind(); kind == pb.RunKind_RUN_KIND_EXEC || kind == pb.RunKind_RUN_KIND_CHECK {
		// It joins its guest's mounts.
		theirs := v.Guest.GetLaunch().GetView()
		l.View.Layers, l.View.Driver, l.View.StartIn = theirs.GetLayers(), theirs.GetDriver(), theirs.GetStartIn()
		return nil
	}
	shown, err := g.AwaitLayers(ctx, v)
	if err != nil {
		return err
	}
	written := writtenDir(filepath.Dir(l.GetPath()), l.GetKind())
	for i, layer := range v.Spec.GetLayers() {
		if layer.GetKind() == fleet.DataLayer {
			continue
		}
		name := content.Sum([]byte(layer.GetPath() + layer.GetManifest())).String()[:16]
		shown[i].Written = filepath.Join(written, name)
		setups := filepath.Join(writtenDir(filepath.Dir(u.home), pb.RunKind_RUN_KIND_SETUP), name)
		if _, err := os.Stat(setups); err == nil && u.userHome != "" && l.GetKind() == pb.RunKind_RUN_KIND_GUEST {
			shown[i].SetupWrote = setups
		}
	}
	l.View.Layers, l.View.StartIn = shown, imageOf(v.Spec).GetStartIn()
	if imageOf(v.Spec) != nil && len(v.Order.GetGpus()) > 0 {
		if l.View.Driver, err = layers.Driver(); err != nil {
			return fmt.Errorf("could not be given the GPU driver in its image, as %w; see `sublet doctor %s`", err, g.Name)
		}
	}
	if launched {
		return nil
	}
	return directoryError(content.RemoveAll(written))
}

// addLayerPaths has a guest find the programs and libraries of its layers.
func addLayerPaths(env map[string]string, spec *pb.Spec, view *pb.View) {
	var programs, libraries []string
	for _, layer := range spec.GetLayers() {
		programs = append(programs, layer.GetSearchPath()...)
		libraries = append(libraries, layers.LibraryPath(layer.GetLibraries())...)
	}
	if len(view.GetDriver()) > 0 {
		libraries = append(libraries, layers.DriverLibraries)
	}
	if len(programs) > 0 {
		env["PATH"] = strings.Join(append(programs, filepath.SplitList(env["PATH"])...), ":")
	}
	if len(libraries) > 0 {
		env["LD_LIBRARY_PATH"] = strings.Join(append(filepath.SplitList(env["LD_LIBRARY_PATH"]), libraries...), ":")
	}
	if view.GetStartIn() != "" {
		env["PWD"] = view.GetStartIn()
	}
}
