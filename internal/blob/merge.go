package blob

import (
	"bytes"
	"maps"
	"path"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Overlay returns a working directory with a new shipment laid over it. Only what differs between
// the two shipments is touched, so the guest's own files stay, and so do its changes to files that
// were shipped unchanged. A file that is no longer shipped goes, unless the guest has changed it.
// Either shipment may be nil.
func Overlay(working, before, after *pb.Manifest) *pb.Manifest {
	have, old, next := list(working), list(before), list(after)
	result := maps.Clone(have)
	for name := range next {
		if e := next.content(name); !sameContent(e, old.content(name)) && name != rootPath {
			result[name] = renamed(e, name)
			// The guest may have removed a directory that the new file belongs in.
			for dir := path.Dir(name); result[dir].GetKind() != pb.EntryKind_ENTRY_KIND_DIRECTORY; dir = path.Dir(dir) {
				result[dir] = next[dir]
			}
		}
	}
	children := map[string]int{}
	for name := range result {
		children[path.Dir(name)]++
	}
	// Children sort after their parents, so going backwards empties a directory before judging it.
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(old))) {
		if next[name] == nil && children[name] == 0 && have[name] != nil && sameContent(have.content(name), old.content(name)) {
			delete(result, name)
			children[path.Dir(name)]--
		}
	}
	// A further name for a file that was replaced or removed keeps what it held.
	for name, e := range result {
		if e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK && result.content(name) != have.content(name) {
			result[name] = renamed(have.content(name), name)
		}
	}
	return result.manifest()
}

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
