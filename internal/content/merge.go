package content

import (
	"bytes"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func sameContent(a, b *pb.Entry) bool {
	return a.GetKind() == b.GetKind() && a.GetMode() == b.GetMode() && a.GetSize() == b.GetSize() &&
		bytes.Equal(a.GetTarget(), b.GetTarget()) && sameChunks(a.GetChunks(), b.GetChunks())
}

func sameChunks(a, b []*pb.Chunk) bool {
	return slices.EqualFunc(a, b, func(x, y *pb.Chunk) bool {
		return x.GetOffset() == y.GetOffset() && x.GetSize() == y.GetSize() && bytes.Equal(x.GetHash(), y.GetHash())
	})
}

// KeepPrevious returns current with the named files as they are in previous, or left out where it lacks them.
func KeepPrevious(current, previous *pb.Manifest, names []string) *pb.Manifest {
	result, old := list(current), list(previous)
	for _, name := range names {
		if e := old.content(name); e.GetKind() == pb.EntryKind_ENTRY_KIND_FILE {
			result[name] = renamed(e, name)
		} else {
			delete(result, name)
		}
	}
	return result.manifest()
}
