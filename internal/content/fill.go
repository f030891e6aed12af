package content

import (
	"context"
	"errors"
	"fmt"
	"sync"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// filler gets each missing chunk once, and writes it wherever it belongs.
type filler struct {
	*syncer
	source Source
	places map[Hash][]location
	// disk admits the batches that read or write. More than those may be waiting for the source.
	disk chan struct{}

	mu      sync.Mutex
	missed  map[Hash]bool
	fetched Fetched
}

func (s *syncer) fill(ctx context.Context, source Source) (map[Hash]bool, Fetched, error) {
	f := &filler{syncer: s, source: source, places: map[Hash][]location{}, missed: map[Hash]bool{}}
	f.disk = make(chan struct{}, workers)
	var distinct []*pb.Chunk
	for _, job := range s.patches {
		for _, chunk := range job.missing {
			hash := HashOf(chunk.GetHash())
			if f.places[hash] == nil {
				distinct = append(distinct, chunk)
			}
			f.places[hash] = append(f.places[hash], location{pathOf(job.entry), chunk})
		}
	}
	err := Pipeline(ctx, distinct, func(batch []*pb.Chunk) func(context.Context) error {
		return func(ctx context.Context) error { return f.fillBatch(ctx, batch) }
	})
	return f.missed, f.fetched, err
}

func (f *filler) fillBatch(ctx context.Context, batch []*pb.Chunk) error {
	remote, err := f.fillLocally(ctx, batch)
	if err != nil || len(remote) == 0 {
		return err
	}
	pieces, err := GetVerified(ctx, f.source, remote)
	if err != nil {
		return err
	}
	f.disk <- struct{}{}
	defer func() { <-f.disk }()
	for i, chunk := range remote {
		hash := HashOf(chunk.GetHash())
		if pieces[i] == nil && !f.opts.Rough {
			return fmt.Errorf("a part of %s: %w", f.places[hash][0].path, ErrGone)
		}
		f.count(chunk, pieces[i] != nil)
		if err := f.write(chunk, pieces[i]); err != nil {
			return err
		}
	}
	return nil
}

// fillLocally returns the chunks that this machine lacks.
func (f *filler) fillLocally(ctx context.Context, batch []*pb.Chunk) (remote []*pb.Chunk, err error) {
	f.disk <- struct{}{}
	defer func() { <-f.disk }()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for _, chunk := range batch {
		if data := f.local(HashOf(chunk.GetHash())); data == nil {
			remote = append(remote, chunk)
		} else if err := f.write(chunk, data); err != nil {
			return nil, err
		}
	}
	return remote, nil
}

func (f *filler) count(chunk *pb.Chunk, arrived bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if arrived {
		f.fetched.Bytes += uint64(chunk.GetSize())
	} else {
		f.fetched.MissedBytes += uint64(chunk.GetSize())
		f.missed[HashOf(chunk.GetHash())] = true
	}
}

// local looks in the directory as it was before this sync, then elsewhere on the machine.
func (f *filler) local(hash Hash) []byte {
	if at, ok := f.tree.locate(hash); ok {
		dir := f.tree.dir
		if name, moved := f.moved[at.path]; moved {
			dir, at.path = f.aside, name
		}
		if data := readChunk(dir, at); data != nil {
			return data
		}
	}
	if f.opts.Local != nil {
		return f.opts.Local(hash)
	}
	return nil
}

func (f *filler) write(chunk *pb.Chunk, data []byte) error {
	if data == nil {
		return nil
	}
	for _, at := range f.places[HashOf(chunk.GetHash())] {
		if int(at.chunk.GetSize()) != len(data) {
			return fmt.Errorf("the manifest gives a chunk of %s the wrong size", at.path)
		}
		out, err := f.openToWrite(at.path, 0)
		if err != nil {
			return err
		}
		if _, err = out.WriteAt(data, at.chunk.GetOffset()); len(data) >= minChunk {
			startWriteback(out, at.chunk.GetOffset(), int64(len(data)))
		}
		if err = errors.Join(err, out.Close()); err != nil {
			return err
		}
		f.tree.progress.Add(uint64(len(data)))
	}
	return nil
}
