//go:build linux

package agent

import (
	"errors"
	"os"
	"sync"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// aside holds chunks in a file that has no name, so that nothing is left behind. A nil one is empty.
type aside struct {
	file *os.File

	mu     sync.Mutex
	size   int64
	chunks map[content.Hash]*pb.Chunk
}

func newAside(dir string) (*aside, error) {
	file, err := os.CreateTemp(dir, "aside")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &aside{file: file, chunks: map[content.Hash]*pb.Chunk{}}, nil
}

func (a *aside) add(hash content.Hash, data []byte) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if _, err := a.file.WriteAt(data, a.size); err != nil {
		return err
	}
	a.chunks[hash] = &pb.Chunk{Size: uint32(len(data)), Offset: a.size}
	a.size += int64(len(data))
	return nil
}

func (a *aside) find(hash content.Hash) *pb.Chunk {
	if a == nil {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.chunks[hash]
}

func (a *aside) read(hash content.Hash) []byte {
	chunk := a.find(hash)
	if chunk == nil {
		return nil
	}
	data := make([]byte, chunk.GetSize())
	if _, err := a.file.ReadAt(data, chunk.GetOffset()); err != nil {
		return nil
	}
	return data
}
