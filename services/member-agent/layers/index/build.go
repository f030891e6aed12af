//go:build linux

package index

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ErrMalformed marks a manifest that no scan could have made. Fetching it again would not help.
var ErrMalformed = errors.New("its list of files is malformed")

// The fields of a manifest.
var (
	manifestFields = new(pb.Manifest).ProtoReflect().Descriptor().Fields()
	formatTag      = protowire.EncodeTag(manifestFields.ByName("format").Number(), protowire.VarintType)
	entryTag       = protowire.EncodeTag(manifestFields.ByName("entries").Number(), protowire.BytesType)
)

// maxEntryBytes lists a file of about a terabyte.
const maxEntryBytes = 256 << 20

// table is a file that is being written. It takes its name only when it is complete.
type table struct {
	*bufio.Writer
	file  *os.File
	count uint64
}

func add[T any](t *table, rows ...T) {
	data := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(rows))), len(rows)*int(unsafe.Sizeof(*new(T))))
	_, _ = t.Write(data) // Flush reports it.
	t.count += uint64(len(rows))
}

type builder struct {
	tables map[string]*table
	// probe is a manifest of the entry in hand alone, for content.Check.
	probe *pb.Manifest
	// directories are known by the hash of their path, which bounds the memory however long that is.
	directories map[content.Hash]uint32
	hardLinks   map[uint32]string
}

// MostBytes bounds the tables that Build makes of a manifest of this size.
func MostBytes(manifest uint64) uint64 {
	// An entry takes at least a tag, a length, a name and a kind. Text and chunks grow by less than half in the tables.
	const leastEntry, perEntry = 7, uint64(unsafe.Sizeof(Node{})) + 4
	return min(manifest/leastEntry+1, content.MaxEntries)*perEntry + manifest*3/2
}

// Built reports whether dir has tables already, which a new Build would only replace.
func Built(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, nodesFile))
	return err == nil
}

// Build makes the tables in dir from an encoded manifest, which it reads entry by entry and checks as content.Check
// does. A process that has earlier tables of the same manifest open is not disturbed.
func Build(dir string, manifest io.Reader) (err error) {
	b := &builder{
		tables: map[string]*table{}, probe: content.Empty(0),
		directories: map[content.Hash]uint32{}, hardLinks: map[uint32]string{},
	}
	for _, name := range []string{nodesFile, chunksFile, textFile, byNameFile, byHashFile} {
		f, err := os.Create(filepath.Join(dir, name+".new"))
		if err != nil {
			return err
		}
		defer f.Close()
		b.tables[name] = &table{Writer: bufio.NewWriterSize(f, 64<<10), file: f}
	}
	if err := b.read(bufio.NewReaderSize(manifest, 64<<10)); err != nil {
		return fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	if err := b.sort(); err != nil {
		return err
	}
	marks, err := OpenMarks(dir)
	if err != nil {
		return err
	}
	err = errors.Join(marks.Truncate(int64(b.tables[chunksFile].count)), marks.Close(), b.flush())
	for name, t := range b.tables {
		if err == nil {
			err = os.Rename(t.file.Name(), filepath.Join(dir, name))
		}
	}
	return err
}

func (b *builder) flush() (err error) {
	for _, t := range b.tables {
		err = cmp.Or(err, t.Flush())
	}
	return err
}

func (b *builder) read(r *bufio.Reader) error {
	for b.probe.Format = 0; ; {
		switch tag, err := binary.ReadUvarint(r); {
		case errors.Is(err, io.EOF) && len(b.directories) > 0:
			return nil
		case err == nil && tag == formatTag:
			format, _ := binary.ReadUvarint(r) // The first entry is then refused.
			b.probe.Format = uint32(format)
		case err == nil && tag == entryTag:
			e := &pb.Entry{}
			if err := (protodelim.UnmarshalOptions{MaxSize: maxEntryBytes}).UnmarshalFrom(r, e); err != nil {
				return err
			}
			if err := b.add(e); err != nil {
				return fmt.Errorf("at %.200q: %w", e.GetPath(), err)
			}
		default:
			return errors.New("it is not one that this release reads")
		}
	}
}

var errOutside = errors.New("that is not a name inside the layer")

// check has content.Check judge an entry as if it lay at the top.
func (b *builder) check(e *pb.Entry, first bool) error {
	if first {
		b.probe.Entries = []*pb.Entry{e}
		return content.Check(b.probe)
	}
	name := string(e.GetPath())
	alone := &pb.Entry{Path: []byte(path.Base(name)), Kind: e.GetKind(), Size: e.GetSize(), Chunks: e.GetChunks()}
	switch {
	case name != path.Clean(name):
		return errOutside
	case len(name) >= unix.PathMax || len(alone.GetPath()) > unix.NAME_MAX || len(e.GetTarget()) >= unix.PathMax:
		return errors.New("that is too long for Linux")
	case b.tables[nodesFile].count >= content.MaxEntries:
		return fmt.Errorf("there are more than %d names", content.MaxEntries)
	case e.GetKind() == pb.EntryKind_ENTRY_KIND_HARD_LINK:
		alone.Kind = pb.EntryKind_ENTRY_KIND_SYMLINK
	}
	b.probe.Entries = append(b.probe.Entries[:1], alone)
	return content.Check(b.probe)
}

func (b *builder) add(e *pb.Entry) error {
	nodes, chunks, text := b.tables[nodesFile], b.tables[chunksFile], b.tables[textFile]
	number, name := uint32(nodes.count), string(e.GetPath())
	if err := b.check(e, number == 0); err != nil {
		return err
	}
	parent, known := b.directories[content.Sum([]byte(path.Dir(name)))]
	if !known && number != 0 {
		return errOutside
	}
	n := Node{
		ModifiedNs: e.GetModifiedNs(), textAt: text.count, nameLength: uint32(len(path.Base(name))), Parent: parent,
		FirstChunk: uint32(chunks.count), Chunks: uint32(len(e.GetChunks())),
		// No bit gives a privilege, and the layer's user may read and write all. An agent that is not root needs that.
		Mode: e.GetMode()&0o1777 | 0o600,
	}
	add(text, []byte(path.Base(name))...)
	switch e.GetKind() {
	case pb.EntryKind_ENTRY_KIND_DIRECTORY:
		n.Mode |= unix.S_IFDIR | 0o700
		b.directories[content.Sum(e.GetPath())] = number
	case pb.EntryKind_ENTRY_KIND_SYMLINK:
		n.Mode, n.Size = unix.S_IFLNK|0o777, int64(len(e.GetTarget()))
		add(text, e.GetTarget()...)
	case pb.EntryKind_ENTRY_KIND_FIFO:
		n.Mode |= unix.S_IFIFO
	case pb.EntryKind_ENTRY_KIND_HARD_LINK:
		b.hardLinks[number] = string(e.GetTarget())
	default:
		n.Mode, n.Size = n.Mode|unix.S_IFREG, e.GetSize()
	}
	for _, c := range e.GetChunks() {
		add(chunks, Chunk{content.HashOf(c.GetHash()), c.GetOffset(), c.GetSize(), number})
	}
	add(nodes, n)
	return nil
}

func numbers(first, end int) []uint32 {
	all := make([]uint32, end-first)
	for i := range all {
		all[i] = uint32(first + i)
	}
	return all
}

// sort adds the tables for looking up, and with them does the checks that need all names.
func (b *builder) sort() error {
	x, name := &Index{}, func(table string) string { return b.tables[table].file.Name() }
	defer x.Close()
	err := errors.Join(b.flush(), mapTable(x, name(nodesFile), &x.Nodes), mapTable(x, name(chunksFile), &x.Chunks),
		mapTable(x, name(textFile), &x.text))
	if err != nil {
		return err
	}
	byName := func(i, j uint32) int { return x.compare(i, x.Nodes[j].Parent, x.Name(j)) }
	x.byName, x.byHash = numbers(1, len(x.Nodes)), numbers(0, len(x.Chunks))
	slices.SortFunc(x.byName, byName)
	slices.SortFunc(x.byHash, func(i, j uint32) int {
		return cmp.Or(bytes.Compare(x.Chunks[i].Hash[:], x.Chunks[j].Hash[:]), cmp.Compare(i, j))
	})
	add(b.tables[byNameFile], x.byName...)
	add(b.tables[byHashFile], x.byHash...)
	for i := 1; i < len(x.byName); i++ {
		if byName(x.byName[i-1], x.byName[i]) == 0 {
			return fmt.Errorf("%w: %.200q is in it twice", ErrMalformed, x.Path(x.byName[i]))
		}
	}
	for link, target := range b.hardLinks {
		original, found := x.Find(target)
		if !found || original > link || !x.Nodes[original].Is(unix.S_IFREG) {
			return fmt.Errorf("%w: the hard link %.200q names no file in it", ErrMalformed, x.Path(link))
		}
		at := uintptr(link)*unsafe.Sizeof(Node{}) + unsafe.Offsetof(Node{}.Original)
		if _, err := b.tables[nodesFile].file.WriteAt(binary.NativeEndian.AppendUint32(nil, original),
			int64(at)); err != nil {
			return err
		}
	}
	return nil
}
