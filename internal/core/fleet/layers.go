package fleet

import (
	"fmt"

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
