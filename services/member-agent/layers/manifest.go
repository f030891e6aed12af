//go:build linux

package layers

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers/index"
)

const (
	rootFile, manifestFile = "root", "manifest"
	maxManifestBytes       = 1 << 30
)

// storedManifest is a layer's manifest as it travels, in two files: its root chunk, and the chunks that this lists.
// Unlike content.Fetch, it never has all of it in memory.
type storedManifest struct {
	dir    string
	id     content.Hash
	root   []byte
	chunks map[content.Hash]*pb.Chunk
	bytes  int64
}

// fetcher passes on each chunk of a batch, verified.
type fetcher func(ctx context.Context, batch []*pb.Chunk, take func(*pb.Chunk, []byte) error) error

// complete checks what is stored, and fetches the rest. Before it writes anything, it has reserve agree to the room for
// the manifest and its index. fetch may be nil.
func (m *storedManifest) complete(ctx context.Context, id string, fetch fetcher, reserve func(uint64) error) error {
	var err error
	if m.id, err = content.ParseID(id); err != nil {
		return err
	}
	if fetch == nil {
		fetch = func(context.Context, []*pb.Chunk, func(*pb.Chunk, []byte) error) error { return content.ErrGone }
	}
	m.root, _ = os.ReadFile(filepath.Join(m.dir, rootFile)) // Then it is fetched.
	hadRoot := content.Sum(m.root) == m.id
	if !hadRoot {
		err := fetch(ctx, []*pb.Chunk{{Hash: m.id[:]}}, func(_ *pb.Chunk, data []byte) error {
			m.root = data
			return nil
		})
		if err != nil {
			return err
		}
	}
	root := &pb.ManifestRoot{}
	if err := proto.Unmarshal(m.root, root); err != nil {
		return fmt.Errorf("%w: %w", index.ErrMalformed, err)
	}
	f, err := os.OpenFile(filepath.Join(m.dir, manifestFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	var missing []*pb.Chunk
	m.chunks = map[content.Hash]*pb.Chunk{}
	for _, chunk := range root.GetChunks() {
		chunk.Offset, m.bytes = m.bytes, m.bytes+int64(chunk.GetSize())
		if chunk.GetSize() == 0 || chunk.GetSize() > content.MaxChunk || m.bytes > maxManifestBytes {
			return fmt.Errorf("%w: it is too large", index.ErrMalformed)
		}
		if m.chunks[content.HashOf(chunk.GetHash())] = chunk; readAt(f, chunk) == nil {
			missing = append(missing, chunk)
		}
	}
	if len(missing) > 0 || !index.Built(m.dir) {
		if err := reserve(uint64(len(m.root)) + content.Size(missing) + index.MostBytes(uint64(m.bytes))); err != nil {
			return err
		}
	}
	if !hadRoot {
		if err := os.WriteFile(filepath.Join(m.dir, rootFile), m.root, 0o600); err != nil {
			return err
		}
	}
	return content.Pipeline(ctx, missing, func(batch []*pb.Chunk) func(context.Context) error {
		return func(ctx context.Context) error {
			return fetch(ctx, batch, func(chunk *pb.Chunk, data []byte) error {
				_, err := f.WriteAt(data, chunk.GetOffset())
				return err
			})
		}
	})
}

func readAt(f *os.File, chunk *pb.Chunk) []byte {
	data := make([]byte, chunk.GetSize())
	if n, _ := f.ReadAt(data, chunk.GetOffset()); n != len(data) || content.Sum(data) != content.HashOf(chunk.GetHash()) {
		return nil
	}
	return data
}

func (m *storedManifest) index() error {
	f, err := os.Open(filepath.Join(m.dir, manifestFile))
	if err != nil {
		return err
	}
	return errors.Join(index.Build(m.dir, io.LimitReader(f, m.bytes)), f.Close())
}

// read returns one of the manifest's own chunks, or nil.
func (m *storedManifest) read(hash content.Hash) []byte {
	if hash == m.id {
		return m.root
	}
	if m.chunks[hash] == nil {
		return nil
	}
	f, err := os.Open(filepath.Join(m.dir, manifestFile))
	if err != nil {
		return nil
	}
	defer f.Close()
	return readAt(f, m.chunks[hash])
}
