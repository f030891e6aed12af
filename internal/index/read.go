package index

import (
	"errors"
	"io"
	"os"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// place is a chunk of a file, by their positions.
type place struct{ file, chunk int32 }

func (l *Listing) places() map[content.Hash]place {
	places := make(map[content.Hash]place, len(l.files))
	for i, f := range l.files {
		for j, chunk := range f.entry.GetChunks() {
			places[content.HashOf(chunk.GetHash())] = place{int32(i), int32(j)}
		}
	}
	return places
}

// Chunks lists all that the layer is made of, its manifest's own chunks included. It must come before Read.
func (l *Listing) Chunks() ([]*pb.Chunk, error) {
	if err := l.load(); err != nil {
		return nil, err
	}
	return append(content.Chunks(l.stored.manifest), l.encoded.Chunks...), nil
}

// Read returns a chunk, or nil if the layer has none such or its file no longer does.
// A file with an unchanged stamp is not hashed again, since whoever gets a chunk does that.
func (l *Listing) Read(hash content.Hash) []byte {
	at, ok := l.locate()[hash]
	if !ok {
		return l.encoded.Read(hash)
	}
	f := l.files[at.file]
	chunk := f.entry.GetChunks()[at.chunk]
	data := make([]byte, chunk.GetSize())
	err := f.with(func(r io.ReaderAt) error {
		_, err := r.ReadAt(data, chunk.GetOffset())
		return err
	})
	if err == nil && l.stored.stamps[at.file] == f.stamp || content.Sum(data) == hash {
		return data
	}
	changed, ok := errors.AsType[*ChangedError](err)
	if !ok {
		changed = &ChangedError{f.path}
	}
	l.changed.Store(changed)
	return nil
}

// Changed names a file that Read found to have changed, if there was one.
func (l *Listing) Changed() error {
	if changed := l.changed.Load(); changed != nil {
		return changed
	}
	return nil
}

// Forget has the next scan read every file. It is for content that has changed without its stamp.
func (l *Listing) Forget() {
	_ = os.Remove(l.file) // Another process may have done so.
}
