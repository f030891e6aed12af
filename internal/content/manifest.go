package content

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	format = 1
	// MaxEntries bounds the names in one directory tree.
	MaxEntries = 4_000_000
	// MaxManifestBytes bounds an encoded manifest.
	MaxManifestBytes = 512 << 20
	rootPath         = "."
)

// Encoded is a manifest in the form in which it travels and is stored: as chunks, like any file.
type Encoded struct {
	ID string
	// Chunks ends with the root chunk.
	Chunks []*pb.Chunk
	data   map[Hash][]byte
}

// Read returns one of the manifest's own chunks, or nil. e may be nil.
func (e *Encoded) Read(hash Hash) []byte {
	if e == nil {
		return nil
	}
	return e.data[hash]
}

// Encode cuts a manifest into chunks.
func Encode(m *pb.Manifest) (*Encoded, error) {
	raw, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	if err != nil {
		return nil, err
	}
	if len(raw) > MaxManifestBytes {
		return nil, errors.New("the directory is too large to list")
	}
	e := &Encoded{data: map[Hash][]byte{}}
	err = Split(bytes.NewReader(raw), 0, int64(len(raw)), func(chunk *pb.Chunk, _ []byte) error {
		e.Chunks, e.data[HashOf(chunk.GetHash())] = append(e.Chunks, chunk), raw[chunk.GetOffset():end(chunk)]
		return nil
	})
	if err != nil {
		return nil, err
	}
	root, err := proto.MarshalOptions{Deterministic: true}.Marshal(&pb.ManifestRoot{Chunks: e.Chunks})
	hash := Sum(root)
	e.ID, e.data[hash] = hash.String(), root
	e.Chunks = append(e.Chunks, &pb.Chunk{Hash: hash[:], Size: uint32(len(root))})
	return e, err
}

// Fetch gets a manifest and checks it. It also returns the chunks that it is itself made of.
func Fetch(ctx context.Context, source Source, id string) (*pb.Manifest, []*pb.Chunk, error) {
	hash, err := ParseID(id)
	if err != nil {
		return nil, nil, err
	}
	top, root, m := []*pb.Chunk{{Hash: hash[:]}}, &pb.ManifestRoot{}, &pb.Manifest{}
	if err := fetchInto(ctx, source, top, root); err != nil {
		return nil, nil, fmt.Errorf("manifest %.12s: %w", id, err)
	}
	if err := fetchInto(ctx, source, root.GetChunks(), m); err != nil {
		return nil, nil, fmt.Errorf("manifest %.12s: %w", id, err)
	}
	if err := Check(m); err != nil {
		return nil, nil, fmt.Errorf("manifest %.12s: %w", id, err)
	}
	return m, append(root.GetChunks(), top...), nil
}

func fetchInto(ctx context.Context, source Source, chunks []*pb.Chunk, into proto.Message) error {
	raw, err := fetchAll(ctx, source, chunks)
	if err != nil {
		return err
	}
	return proto.Unmarshal(raw, into)
}

func fetchAll(ctx context.Context, source Source, chunks []*pb.Chunk) (raw []byte, err error) {
	for _, batch := range Batches(chunks) {
		pieces, err := GetVerified(ctx, source, batch)
		if err != nil {
			return nil, err
		}
		for _, piece := range pieces {
			if piece == nil {
				return nil, ErrGone
			}
			if raw = append(raw, piece...); len(raw) > MaxManifestBytes {
				return nil, errors.New("it is too large")
			}
		}
	}
	return raw, nil
}

// Check refuses a manifest that could reach outside its directory, or that no scan could have made.
// Every name's parent must be listed before it as a directory, so no path passes through a link.
func Check(m *pb.Manifest) error {
	entries := m.GetEntries()
	switch {
	case m.GetFormat() != format:
		return fmt.Errorf("it has format %d and this release reads %d; upgrade sublet", m.GetFormat(), format)
	case len(entries) > MaxEntries:
		return fmt.Errorf("it lists more than %d names", MaxEntries)
	case len(entries) == 0 || pathOf(entries[0]) != rootPath || entries[0].GetKind() != pb.EntryKind_ENTRY_KIND_DIRECTORY:
		return errors.New("it does not start with its root")
	}
	kinds := map[string]pb.EntryKind{rootPath: pb.EntryKind_ENTRY_KIND_DIRECTORY}
	for _, e := range entries[1:] {
		name := pathOf(e)
		_, seen := kinds[name]
		plain := name == path.Clean(name) && path.Base(name) != ".." && !strings.ContainsRune(name, 0)
		if seen || !plain || kinds[path.Dir(name)] != pb.EntryKind_ENTRY_KIND_DIRECTORY {
			return fmt.Errorf("%q is not a name inside the directory", name)
		}
		if !consistent(e, kinds) {
			return fmt.Errorf("its entry for %q is malformed", name)
		}
		kinds[name] = e.GetKind()
	}
	return nil
}

func consistent(e *pb.Entry, kinds map[string]pb.EntryKind) bool {
	switch e.GetKind() {
	case pb.EntryKind_ENTRY_KIND_FILE:
		var at int64
		for _, c := range e.GetChunks() {
			if c.GetOffset() < at || c.GetSize() == 0 || c.GetSize() > MaxChunk ||
				len(c.GetHash()) != len(Hash{}) || end(c) < 0 {
				return false
			}
			at = end(c)
		}
		return at <= e.GetSize()
	case pb.EntryKind_ENTRY_KIND_HARD_LINK:
		return kinds[string(e.GetTarget())] == pb.EntryKind_ENTRY_KIND_FILE && len(e.GetChunks()) == 0
	case pb.EntryKind_ENTRY_KIND_DIRECTORY, pb.EntryKind_ENTRY_KIND_SYMLINK, pb.EntryKind_ENTRY_KIND_FIFO:
		return len(e.GetChunks()) == 0
	case pb.EntryKind_ENTRY_KIND_UNSPECIFIED:
	}
	return false
}

func pathOf(e *pb.Entry) string { return string(e.GetPath()) }

// Chunks lists a manifest's distinct chunks.
func Chunks(m *pb.Manifest) []*pb.Chunk {
	var chunks []*pb.Chunk
	seen := map[Hash]bool{}
	for _, e := range m.GetEntries() {
		for _, chunk := range e.GetChunks() {
			if hash := HashOf(chunk.GetHash()); !seen[hash] {
				seen[hash], chunks = true, append(chunks, chunk)
			}
		}
	}
	return chunks
}

// Bytes is the size of a manifest's data, without its holes.
func Bytes(m *pb.Manifest) uint64 {
	var total uint64
	for _, e := range m.GetEntries() {
		total += Size(e.GetChunks())
	}
	return total
}

// Digest covers everything in a manifest but its times.
func Digest(m *pb.Manifest) (string, error) {
	timeless := proto.CloneOf(m)
	for _, e := range timeless.GetEntries() {
		e.ModifiedNs = 0
	}
	raw, err := proto.MarshalOptions{Deterministic: true}.Marshal(timeless)
	return Sum(raw).String(), err
}

// listing is a manifest by path.
type listing map[string]*pb.Entry

func list(m *pb.Manifest) listing {
	l := make(listing, len(m.GetEntries()))
	for _, e := range m.GetEntries() {
		l[pathOf(e)] = e
	}
	return l
}

// content returns the entry that holds a name's content: itself, or for a hard link, its file.
func (l listing) content(name string) *pb.Entry {
	if e := l[name]; e.GetKind() != pb.EntryKind_ENTRY_KIND_HARD_LINK {
		return e
	}
	return l[string(l[name].GetTarget())]
}

func renamed(e *pb.Entry, name string) *pb.Entry {
	e = proto.CloneOf(e)
	e.Path = []byte(name)
	return e
}

// manifest puts a listing in order. It drops whatever has lost its parent, or a hard link its file.
func (l listing) manifest() *pb.Manifest {
	m, kept := &pb.Manifest{Format: format, Entries: []*pb.Entry{l[rootPath]}}, listing{rootPath: l[rootPath]}
	// A parent is a prefix of its children, so it sorts first; hard links come after every file.
	names := slices.Sorted(maps.Keys(l))
	for _, links := range []bool{false, true} {
		for _, name := range names {
			e := l[name]
			if name == rootPath || links != (e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK) ||
				kept[path.Dir(name)].GetKind() != pb.EntryKind_ENTRY_KIND_DIRECTORY ||
				links && kept[string(e.GetTarget())].GetKind() != pb.EntryKind_ENTRY_KIND_FILE {
				continue
			}
			m.Entries, kept[name] = append(m.Entries, e), e
		}
	}
	return m
}

// WriteManifest keeps a manifest in a file, durably.
func WriteManifest(file string, m *pb.Manifest) error {
	raw, err := proto.Marshal(m)
	if err != nil {
		return err
	}
	return home.WriteFile(file, raw)
}

// ReadManifest reads what WriteManifest wrote.
func ReadManifest(file string) (*pb.Manifest, error) {
	m := &pb.Manifest{}
	raw, err := os.ReadFile(file)
	return m, errors.Join(err, proto.Unmarshal(raw, m))
}
