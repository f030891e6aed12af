// Package content turns directories into manifests of content-addressed chunks, and manifests back into directories.
//
// A member keeps no second copy of its chunks: a Tree knows where each one lies in its own files.
// Every chunk is hashed again when it is read, so a file that changes underneath yields a missing
// chunk and never a wrong one. Nothing here reads or writes through a link that leaves the directory.
package content

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	chunkers "github.com/PlakarKorp/go-cdc-chunkers"
	_ "github.com/PlakarKorp/go-cdc-chunkers/chunkers/fastcdc" // Registers the algorithm below.
	"github.com/zeebo/blake3"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Changing the algorithm or its sizes breaks nothing, but what is stored would be sent once more.
const (
	algorithm   = "fastcdc-v1.0.0"
	minChunk    = 128 << 10
	normalChunk = 256 << 10
	// MaxChunk is the size of the largest chunk.
	MaxChunk = 512 << 10
)

// A batch is what one message carries, under the bus's payload of 1 MiB.
const (
	MaxBatchBytes  = 960 << 10
	MaxBatchChunks = 1000
)

// ErrGone means that a holder does not have a chunk or manifest that was asked of it.
var ErrGone = errors.New("the holder does not have it")

// Hash names a chunk. A manifest's id is the hash of its root chunk, in hex.
type Hash [32]byte

// Sum hashes a chunk.
func Sum(data []byte) Hash { return blake3.Sum256(data) }

// HashOf reads a hash from a message. One of the wrong length becomes the zero hash, which names nothing.
func HashOf(raw []byte) Hash {
	if len(raw) != len(Hash{}) {
		return Hash{}
	}
	return Hash(raw)
}

// ParseID reads a manifest's id.
func ParseID(id string) (Hash, error) {
	raw, err := hex.DecodeString(id)
	if err != nil || len(raw) != len(Hash{}) {
		return Hash{}, fmt.Errorf("%.80q is not a manifest's id", id)
	}
	return Hash(raw), nil
}

func (h Hash) String() string { return hex.EncodeToString(h[:]) }

// Source supplies chunks.
type Source interface {
	// Get returns the data of one batch of chunks, with nil for each that the source lacks.
	Get(ctx context.Context, hashes []Hash) ([][]byte, error)
}

// Reader looks a chunk up locally. It returns nil for one that it lacks.
type Reader func(Hash) []byte

// Get makes a Reader a Source.
func (read Reader) Get(_ context.Context, hashes []Hash) ([][]byte, error) {
	data := make([][]byte, len(hashes))
	for i, hash := range hashes {
		data[i] = read(hash)
	}
	return data, nil
}

// FirstOf looks a chunk up in each reader in turn.
func FirstOf(readers ...Reader) Reader {
	return func(hash Hash) []byte {
		for _, read := range readers {
			if data := read(hash); data != nil {
				return data
			}
		}
		return nil
	}
}

// GetVerified gets a batch and checks it against its hashes.
func GetVerified(ctx context.Context, source Source, chunks []*pb.Chunk) ([][]byte, error) {
	hashes := make([]Hash, len(chunks))
	for i, chunk := range chunks {
		hashes[i] = HashOf(chunk.GetHash())
	}
	data, err := source.Get(ctx, hashes)
	if err != nil {
		return nil, err
	}
	if len(data) != len(chunks) {
		return nil, fmt.Errorf("asked for %d chunks and got %d", len(chunks), len(data))
	}
	_, hashed := source.(*spread)
	for i, chunk := range chunks {
		size := int(chunk.GetSize())
		if data[i] != nil && (size != 0 && size != len(data[i]) || !hashed && Sum(data[i]) != hashes[i]) {
			return nil, damaged(hashes[i])
		}
	}
	return data, nil
}

// Batches splits chunks into runs that each fit one message.
func Batches(chunks []*pb.Chunk) [][]*pb.Chunk {
	var batches [][]*pb.Chunk
	start, bytes := 0, 0
	for i, chunk := range chunks {
		if bytes += int(chunk.GetSize()); bytes > MaxBatchBytes || i-start == MaxBatchChunks {
			batches = append(batches, chunks[start:i])
			start, bytes = i, int(chunk.GetSize())
		}
	}
	if start < len(chunks) {
		batches = append(batches, chunks[start:])
	}
	return batches
}

type buffer [2 * MaxChunk]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

func getBuffer() *buffer {
	buf, _ := buffers.Get().(*buffer)
	return buf
}

// Split cuts a stream of up to size bytes, which starts at offset, into chunks. The data is valid only during the call.
func Split(r io.Reader, offset, size int64, each func(chunk *pb.Chunk, data []byte) error) error {
	// What is too short to be cut is not worth the chunker's large buffer.
	if size <= minChunk {
		data := make([]byte, size)
		n, err := io.ReadFull(r, data)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		if hash := Sum(data[:n]); n > 0 {
			return each(&pb.Chunk{Hash: hash[:], Size: uint32(n), Offset: offset}, data[:n])
		}
		return nil
	}
	buf := getBuffer()
	defer buffers.Put(buf)
	cutter, err := chunkers.NewChunkerBuffer(algorithm, r,
		&chunkers.ChunkerOpts{MinSize: minChunk, NormalSize: normalChunk, MaxSize: MaxChunk}, buf[:])
	if err != nil {
		return err
	}
	return cutter.Split(func(at, size uint, data []byte) error {
		if size == 0 {
			return nil
		}
		hash := Sum(data)
		return each(&pb.Chunk{Hash: hash[:], Size: uint32(size), Offset: offset + int64(at)}, data)
	})
}

func end(chunk *pb.Chunk) int64 { return chunk.GetOffset() + int64(chunk.GetSize()) }

// Except returns the chunks that has does not know.
func Except(chunks []*pb.Chunk, has func(Hash) bool) []*pb.Chunk {
	return slices.DeleteFunc(slices.Clone(chunks), func(c *pb.Chunk) bool { return has(HashOf(c.GetHash())) })
}

// GetInto asks a source for the hashes at some positions, and puts what it has at the same positions of data.
func GetInto(ctx context.Context, source Source, hashes []Hash, positions []int, data [][]byte) error {
	wanted := make([]Hash, len(positions))
	for i, at := range positions {
		wanted[i] = hashes[at]
	}
	got, err := source.Get(ctx, wanted)
	for i := range min(len(got), len(positions)) {
		data[positions[i]] = got[i]
	}
	return err
}

func damaged(hash Hash) error { return fmt.Errorf("chunk %s arrived damaged", hash) }
