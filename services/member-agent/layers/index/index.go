//go:build linux

// Package index keeps a layer's manifest as tables in files, which the agent and the file system of a layer that is
// still arriving both map. A layer of a million files so costs neither of them any heap.
//
// The tables are made anew from the manifest by each agent that uses them, so they have no format to keep.
package index

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"sort"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/content"
)

// Node is a name in a layer. The first is its top, and a directory comes before what is in it.
type Node struct {
	// Size is a file's, or the length of a link's target.
	Size, ModifiedNs int64
	// textAt is where its name begins. A link's target follows that.
	textAt             uint64
	Parent             uint32
	FirstChunk, Chunks uint32
	// Mode is as stat gives it.
	Mode uint32
	// Original is the file that a hard link is another name of. It is zero for all else.
	Original   uint32
	nameLength uint32
}

// Is reports whether a node has a type such as unix.S_IFDIR.
func (n *Node) Is(kind uint32) bool { return n.Mode&unix.S_IFMT == kind }

// Chunk is a part of a file. Those of one file follow each other.
type Chunk struct {
	Hash       content.Hash
	Offset     int64
	Size, Node uint32
}

// Index is an open layer. Nothing that it has returned may be used once it is closed.
type Index struct {
	Nodes  []Node
	Chunks []Chunk
	text   []byte
	// byName lists the nodes but the top by parent and name, and byHash the chunks by hash.
	byName, byHash []uint32
	// present has a byte for each chunk, which is set once that is in its file. Every process sees the same.
	present  []byte
	mappings [][]byte
}

const (
	nodesFile, chunksFile, textFile = "nodes", "chunks", "text"
	byNameFile, byHashFile          = "by-name", "by-hash"
	presentFile                     = "present"
)

// Files is where the layer in dir has its plain files.
func Files(dir string) string { return filepath.Join(dir, "files") }

// Open maps what Build has made in dir.
func Open(dir string) (*Index, error) {
	x, at := &Index{}, func(name string) string { return filepath.Join(dir, name) }
	err := errors.Join(mapTable(x, at(nodesFile), &x.Nodes), mapTable(x, at(chunksFile), &x.Chunks),
		mapTable(x, at(textFile), &x.text), mapTable(x, at(presentFile), &x.present),
		mapTable(x, at(byNameFile), &x.byName), mapTable(x, at(byHashFile), &x.byHash))
	if err != nil {
		x.Close()
		return nil, err
	}
	return x, nil
}

// mapTable maps only for reading, since a write to a mapping on a full disk would end the process.
func mapTable[T any](x *Index, path string, table *[]T) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil || info.Size() == 0 {
		return err
	}
	data, err := unix.Mmap(int(f.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	x.mappings = append(x.mappings, data)
	*table = unsafe.Slice((*T)(unsafe.Pointer(&data[0])), len(data)/int(unsafe.Sizeof(*new(T))))
	return nil
}

// Close unmaps the tables.
func (x *Index) Close() {
	for _, data := range x.mappings {
		_ = unix.Munmap(data) // It fails only for what is not mapped.
	}
	*x = Index{}
}

// Name is a node's name in its directory.
func (x *Index) Name(node uint32) []byte {
	n := &x.Nodes[node]
	return x.text[n.textAt:][:n.nameLength]
}

// Target is where a link leads.
func (x *Index) Target(node uint32) []byte {
	n := &x.Nodes[node]
	return x.text[n.textAt+uint64(n.nameLength):][:n.Size]
}

// Path is a node's path inside the layer.
func (x *Index) Path(node uint32) string {
	if parent := x.Nodes[node].Parent; parent != 0 {
		return x.Path(parent) + "/" + string(x.Name(node))
	}
	return string(x.Name(node))
}

func (x *Index) compare(node, parent uint32, name []byte) int {
	return cmp.Or(cmp.Compare(x.Nodes[node].Parent, parent), bytes.Compare(x.Name(node), name))
}

func (x *Index) position(parent uint32, name []byte) int {
	return sort.Search(len(x.byName), func(i int) bool { return x.compare(x.byName[i], parent, name) >= 0 })
}

// Children lists a directory.
func (x *Index) Children(dir uint32) []uint32 {
	return x.byName[x.position(dir, nil):x.position(dir+1, nil)]
}

// Child looks a name up in a directory.
func (x *Index) Child(dir uint32, name []byte) (node uint32, found bool) {
	if i := x.position(dir, name); i < len(x.byName) && x.compare(x.byName[i], dir, name) == 0 {
		return x.byName[i], true
	}
	return 0, false
}

// Find looks a path up, and follows no link.
func (x *Index) Find(path string) (node uint32, found bool) {
	for name := range bytes.SplitSeq([]byte(path), []byte("/")) {
		if node, found = x.Child(node, name); !found {
			break
		}
	}
	return node, found
}

// ChunksOf lists a file's chunks.
func (x *Index) ChunksOf(node uint32) []Chunk {
	return x.Chunks[x.Nodes[node].FirstChunk:][:x.Nodes[node].Chunks]
}

// Covering returns the range of chunks that hold some of a stretch of a file.
func (x *Index) Covering(node uint32, from, to int64) (first, end uint32) {
	chunks, base := x.ChunksOf(node), x.Nodes[node].FirstChunk
	i := sort.Search(len(chunks), func(i int) bool { return chunks[i].Offset+int64(chunks[i].Size) > from })
	j := sort.Search(len(chunks), func(j int) bool { return chunks[j].Offset >= to })
	return base + uint32(i), base + uint32(j)
}

// WithHash lists the chunks that have a hash, in order.
func (x *Index) WithHash(hash content.Hash) []uint32 {
	order := func(i int) int { return bytes.Compare(x.Chunks[x.byHash[i]].Hash[:], hash[:]) }
	first := sort.Search(len(x.byHash), func(i int) bool { return order(i) >= 0 })
	return x.byHash[first:sort.Search(len(x.byHash), func(i int) bool { return order(i) > 0 })]
}

// Has reports whether all of a range of chunks are in their files.
func (x *Index) Has(first, end uint32) bool { return bytes.IndexByte(x.present[first:end], 0) < 0 }

// Marks is how the one process that fills a layer says which chunks it has.
type Marks struct{ *os.File }

// OpenMarks opens those of the layer in dir.
func OpenMarks(dir string) (Marks, error) {
	f, err := os.OpenFile(filepath.Join(dir, presentFile), os.O_WRONLY|os.O_CREATE, 0o600)
	return Marks{f}, err
}

// Set marks a range of chunks.
func (m Marks) Set(first, end uint32, present bool) error {
	marks := make([]byte, end-first)
	if present {
		marks = bytes.Repeat([]byte{1}, len(marks))
	}
	_, err := m.WriteAt(marks, int64(first))
	return err
}

// OpenFile opens a path beneath a layer's files, and follows no link.
func OpenFile(files *os.File, path string, flags int) (fd int, err error) {
	how := &unix.OpenHow{
		Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	}
	if flags&unix.O_CREAT != 0 {
		how.Mode = 0o600
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		fd, err = unix.Openat2(int(files.Fd()), path, how)
	}
	return fd, err
}
