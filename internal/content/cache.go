package content

import (
	"context"
	"errors"
	"os"
	"sync"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Cache is all the chunks that one machine has, wherever they lie. Its zero value is ready for use.
//
// It keeps keyspaces apart. Otherwise a manifest could name a chunk by its hash, and so read another user's file.
type Cache struct {
	mu   sync.Mutex
	dirs map[string]cached
}

type cached struct {
	keyspace string
	read     Reader
}

// Add makes a directory's chunks available to a keyspace, in place of what was added under that name before.
func (c *Cache) Add(keyspace, dir string, read Reader) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.dirs == nil {
		c.dirs = map[string]cached{}
	}
	c.dirs[dir] = cached{keyspace, read}
}

// Remove forgets a directory.
func (c *Cache) Remove(dir string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.dirs, dir)
}

// Reader looks for chunks in the directories that a keyspace has now.
func (c *Cache) Reader(keyspace string) Reader {
	c.mu.Lock()
	defer c.mu.Unlock()
	var readers []Reader
	for _, dir := range c.dirs {
		if dir.keyspace == keyspace {
			readers = append(readers, dir.read)
		}
	}
	return FirstOf(readers...)
}

// Scratch holds chunks that have no place in a directory yet, or are about to lose it. Its file has no name, so that
// nothing is left behind. A nil one is empty.
type Scratch struct {
	file *os.File

	mu     sync.Mutex
	size   int64
	chunks map[Hash]*pb.Chunk
}

// NewScratch returns one that takes its room from dir's file system.
func NewScratch(dir string) (*Scratch, error) {
	file, err := os.CreateTemp(dir, "scratch")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Scratch{file: file, chunks: map[Hash]*pb.Chunk{}}, nil
}

// Fill copies those of some chunks that a source has.
func (s *Scratch) Fill(ctx context.Context, source Source, chunks []*pb.Chunk) error {
	return Pipeline(ctx, chunks, func(batch []*pb.Chunk) func(context.Context) error {
		return func(ctx context.Context) error {
			pieces, err := GetVerified(ctx, source, batch)
			for i, data := range pieces {
				if data != nil && err == nil {
					err = s.add(HashOf(batch[i].GetHash()), data)
				}
			}
			return err
		}
	})
}

func (s *Scratch) add(hash Hash, data []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err := s.file.WriteAt(data, s.size); err != nil {
		return err
	}
	s.chunks[hash] = &pb.Chunk{Size: uint32(len(data)), Offset: s.size}
	s.size += int64(len(data))
	return nil
}

func (s *Scratch) find(hash Hash) *pb.Chunk {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.chunks[hash]
}

// Has reports whether it holds a chunk.
func (s *Scratch) Has(hash Hash) bool { return s.find(hash) != nil }

// Read is its Reader.
func (s *Scratch) Read(hash Hash) []byte {
	chunk := s.find(hash)
	if chunk == nil {
		return nil
	}
	data := make([]byte, chunk.GetSize())
	if _, err := s.file.ReadAt(data, chunk.GetOffset()); err != nil {
		return nil
	}
	return data
}

// Close gives its room back.
func (s *Scratch) Close() {
	if s != nil {
		_ = s.file.Close() // It has no name, and is not read again.
	}
}
