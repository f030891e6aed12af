package content

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"path"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func directory(name string, modifiedNs int64) *pb.Entry {
	return &pb.Entry{Path: []byte(name), Kind: pb.EntryKind_ENTRY_KIND_DIRECTORY, Mode: 0o755, ModifiedNs: modifiedNs}
}

// Changes returns the names that keep passes and that are new or different since base, with the directories that they
// are in. It returns nil if there are none. Hard links become files, and FIFOs are left out. base may be nil.
func Changes(base, now *pb.Manifest, keep func(name string) bool) *pb.Manifest {
	old, have, changed := list(base), list(now), listing{}
	for name := range have {
		e := have.content(name)
		same := sameContent(e, old.content(name)) ||
			e.GetKind() == pb.EntryKind_ENTRY_KIND_DIRECTORY && old[name].GetKind() == e.GetKind()
		if same || name == rootPath || e.GetKind() == pb.EntryKind_ENTRY_KIND_FIFO || !keep(name) {
			continue
		}
		changed[name] = renamed(e, name)
		for dir := path.Dir(name); changed[dir] == nil; dir = path.Dir(dir) {
			changed[dir] = have[dir]
		}
	}
	if len(changed) == 0 {
		return nil
	}
	return changed.manifest()
}

// Graft returns base with other directories laid over it, each at the path that is its key.
// base may be nil, and so may they.
func Graft(base *pb.Manifest, others map[string]*pb.Manifest, modifiedNs int64) *pb.Manifest {
	before := list(base)
	result := maps.Clone(before)
	for at, other := range others {
		for dir := at; result[dir].GetKind() != pb.EntryKind_ENTRY_KIND_DIRECTORY; dir = path.Dir(dir) {
			result[dir] = directory(dir, modifiedNs)
		}
		entries := list(other)
		for name := range entries {
			if name != rootPath {
				result[path.Join(at, name)] = renamed(entries.content(name), path.Join(at, name))
			}
		}
	}
	if result[rootPath] == nil {
		result[rootPath] = directory(rootPath, modifiedNs)
	}
	// A further name for a file that was replaced keeps what it held.
	for name, e := range result {
		if e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK && result.content(name) != before.content(name) {
			result[name] = renamed(before.content(name), name)
		}
	}
	return result.manifest()
}

const onlyFile = "content"

// Wrap makes bytes a manifest of one file, so that they can be stored like any directory.
func Wrap(data []byte) (*pb.Manifest, Reader, error) { return WrapAs(onlyFile, data) }

// WrapAs is Wrap with a name for the file.
func WrapAs(name string, data []byte) (*pb.Manifest, Reader, error) {
	e, chunks := &pb.Entry{Path: []byte(name), Kind: pb.EntryKind_ENTRY_KIND_FILE, Mode: 0o644, Size: int64(len(data))},
		map[Hash][]byte{}
	err := Split(bytes.NewReader(data), 0, int64(len(data)), func(chunk *pb.Chunk, _ []byte) error {
		e.Chunks, chunks[HashOf(chunk.GetHash())] = append(e.Chunks, chunk), data[chunk.GetOffset():end(chunk)]
		return nil
	})
	return listing{rootPath: directory(rootPath, 0), name: e}.manifest(),
		func(hash Hash) []byte { return chunks[hash] }, err
}

// Unwrap fetches the bytes that Wrap made a manifest of.
func Unwrap(ctx context.Context, source Source, id string) ([]byte, error) {
	m, _, err := Fetch(ctx, source, id)
	if err != nil {
		return nil, err
	}
	if list(m)[onlyFile] == nil {
		return nil, errors.New("it is not a stored list")
	}
	return fetchAll(ctx, source, list(m)[onlyFile].GetChunks())
}

// Names lists a manifest's names, without its top. m may be nil.
func Names(m *pb.Manifest) (names []string) {
	for _, e := range m.GetEntries() {
		if name := pathOf(e); name != rootPath {
			names = append(names, name)
		}
	}
	return names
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

// Over returns base with changes laid over it. Either may be nil.
func Over(base, changes *pb.Manifest, modifiedNs int64) *pb.Manifest {
	return Graft(base, map[string]*pb.Manifest{rootPath: changes}, modifiedNs)
}
