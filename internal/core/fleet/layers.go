package fleet

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The kinds of layers.
const (
	EnvironmentLayer = pb.LayerKind_LAYER_KIND_ENVIRONMENT
	DataLayer        = pb.LayerKind_LAYER_KIND_DATA
	ImageLayer       = pb.LayerKind_LAYER_KIND_IMAGE
)

// LayerManifests lists those of a spec's layers. The spec may be nil.
func LayerManifests(spec *pb.Spec) (manifests []string) {
	for _, layer := range spec.GetLayers() {
		manifests = append(manifests, layer.GetManifest())
	}
	return manifests
}

// DataSetID is a data set's id in the document.
func DataSetID(set *pb.DataSet) string { return Qualify(set.GetKeyspace(), set.GetName()) }

// DataSetsIn returns a keyspace's data sets, by name.
func (f Finder) DataSetsIn(keyspace string) (sets []*pb.DataSet) {
	for _, set := range f.doc.DataSets.All() {
		if set.GetKeyspace() == keyspace {
			sets = append(sets, set)
		}
	}
	return sets
}

// Submitter is the holder under whose name a layer's user serves it, or "" for a layer in the store.
// It names the layer too, since a user may be attached to several runs at once.
func Submitter(layer *pb.Layer) string {
	if layer.GetServedBy() == "" {
		return ""
	}
	return fmt.Sprintf("%s.%.16s", layer.GetServedBy(), layer.GetManifest())
}

// MaxHeldLayers bounds those that a member tells the leader of.
const MaxHeldLayers = 32

// LayerID is how a member's record names a layer that it holds.
func LayerID(keyspace, manifest string) string { return fmt.Sprintf("%s/%.16s", keyspace, manifest) }

// GuestRoot is where a guest sees what its member provides.
const GuestRoot = "/run/sublet-guest"

// SystemPaths hold a member's own programs, libraries and settings, except in the ProjectPaths beneath them.
var (
	SystemPaths = []string{
		"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/sys", "/proc", "/dev", "/nix",
		"/run/systemd", "/run/resolvconf", GuestRoot,
	}
	ProjectPaths = []string{"/usr/src", "/usr/local/src", "/usr/home"}
)

// SafeFromDumps reports whether work that moves as a process may have a layer other than an image at a clean path. A
// dump runs the member's programs in the guest's view, with capabilities, so the guest may not choose what lies where
// those programs, their libraries and their settings are.
func SafeFromDumps(path string) bool {
	if local, isLocal := strings.CutPrefix(path, "/usr/local/"); isLocal {
		return !strings.HasPrefix(local, "lib")
	}
	in := func(top string) bool { return within(top, path) }
	return slices.ContainsFunc(ProjectPaths, in) || in("/usr/share") ||
		!slices.ContainsFunc(SystemPaths, func(top string) bool { return in(top) || within(path, top) })
}

// within is for clean paths, and allocates nothing, since the scheduler asks often.
func within(top, path string) bool {
	rest, ok := strings.CutPrefix(path, top)
	return ok && (rest == "" || rest[0] == '/' || top == "/")
}

// SystemLayer returns a layer that is not SafeFromDumps, or nil. Beside an image, it would lie in that.
func SystemLayer(spec *pb.Spec) (found *pb.Layer) {
	for _, layer := range spec.GetLayers() {
		if layer.GetKind() == ImageLayer {
			return nil
		}
		if found == nil && !SafeFromDumps(layer.GetPath()) {
			found = layer
		}
	}
	return found
}
