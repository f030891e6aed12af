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

// Submitter is the holder under whose name a layer's user serves it, or "" for a layer in the store.
// It names the layer too, since a user may be attached to several runs at once.
func Submitter(layer *pb.Layer) string {
	if layer.GetServedBy() == "" {
		return ""
	}
	return fmt.Sprintf("%s.%.16s", layer.GetServedBy(), layer.GetManifest())
}
