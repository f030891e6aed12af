package fleet

import (
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestALayerAmongTheSystemsFilesRulesOutADump(t *testing.T) {
	for path, live := range map[string]bool{"/nix/store/x": false, "/usr/lib/x": false, "/nixon": true, "/opt/x": true} {
		layer := &pb.Layer{Kind: EnvironmentLayer, Path: path}
		spec := &pb.Spec{Migrate: pb.Migrate_MIGRATE_STATE, ModeUnnamed: true, Layers: []*pb.Layer{layer}}
		if can := MobilityOf(spec); can.Live != live || (can.SystemLayer == nil) != live || !can.Carries {
			t.Errorf("with %s: %+v", path, can)
		}
		spec.Layers = append(spec.Layers, &pb.Layer{Kind: ImageLayer, Path: "/"})
		if can := MobilityOf(spec); !can.Live {
			t.Errorf("with %s in an image: %+v", path, can)
		}
	}
}
