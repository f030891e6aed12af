package content

import (
	"context"
	"maps"
	"os"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Files lists a manifest's regular files by name. m may be nil.
func Files(m *pb.Manifest) map[string]*pb.Entry {
	files := list(m)
	maps.DeleteFunc(files, func(_ string, e *pb.Entry) bool { return e.GetKind() != pb.EntryKind_ENTRY_KIND_FILE })
	return files
}

// Extends reports whether the file that an earlier entry names still begins with all that it held then.
func (t *Tree) Extends(ctx context.Context, earlier *pb.Entry) bool {
	root, err := os.OpenRoot(t.dir)
	if err != nil {
		return false
	}
	defer root.Close()
	f, err := OpenToRead(root, pathOf(earlier))
	if err != nil {
		return false
	}
	defer f.Close()
	return len(stillHeld(ctx, f, earlier.GetChunks(), &t.progress)) == len(earlier.GetChunks())
}

// Mirror returns a directory with another's changes laid over it, and the entries that then follow the other.
// A name follows if it is as base has it, or as it was last laid in.
// An entry of laid that has no kind matches anything. base and laid may be nil.
func Mirror(working, base, laid, changes *pb.Manifest) (want, nowLaid *pb.Manifest) {
	have, shipped, before, theirs := list(working), list(base), list(laid), list(changes)
	follows := func(name string) bool {
		return sameContent(have.content(name), shipped.content(name)) || before[name] != nil &&
			(before[name].GetKind() == pb.EntryKind_ENTRY_KIND_UNSPECIFIED || sameContent(have.content(name), before[name]))
	}
	var gone []string
	for name, e := range before {
		if theirs[name] == nil && !isDirectory(e) && follows(name) {
			gone = append(gone, name)
		}
	}
	taken := Changes(nil, changes, follows)
	return Over(KeepPrevious(working, base, gone), taken, 0), taken
}
