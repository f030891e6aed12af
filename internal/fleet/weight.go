package fleet

import (
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// workWeight stands for the small records of one program or task, so that many small definitions weigh something too.
const workWeight = 2 * units.KiB

// Weight is about how many bytes of the document a keyspace's programs and tasks take, those in history included.
func (d *Document) Weight(keyspace string) int { return d.index.weights[keyspace] }

func (d *Document) weigh(keyspace string, bytes int, linked bool) {
	if !linked {
		bytes = -bytes
	}
	if d.index.weights[keyspace] += bytes; d.index.weights[keyspace] == 0 {
		delete(d.index.weights, keyspace)
	}
}

func (d *Document) recipeChanged(before, after *pb.Recipe) {
	relink(before, after, func(r *pb.Recipe, linked bool) { d.weigh(r.GetKeyspace(), workWeight+proto.Size(r), linked) })
}

func (d *Document) specChanged(before, after *pb.Spec) {
	relink(before, after, func(s *pb.Spec, linked bool) { d.weigh(s.GetKeyspace(), proto.Size(s), linked) })
}
