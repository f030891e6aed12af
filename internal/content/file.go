package content

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

type extent struct{ from, to int64 }

// dataExtents lists the parts of a file from some offset on that are not holes.
func dataExtents(f *os.File, start, size int64) ([]extent, error) {
	var extents []extent
	for at := start; at < size; {
		from, err := f.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, syscall.EINVAL) {
			return []extent{{start, size}}, nil // The file system cannot tell.
		}
		if err == nil {
			at, err = f.Seek(from, unix.SEEK_HOLE)
		}
		if errors.Is(err, syscall.ENXIO) || err == nil && from >= size {
			break
		}
		if err != nil {
			return nil, err
		}
		extents = append(extents, extent{from, min(at, size)})
	}
	return extents, nil
}

// chunkFile cuts a file into chunks, from start on. hints are its earlier chunks: finding boundaries cannot be done
// in parallel but checking old chunks can, so only the stretches where they no longer hold are cut anew.
func chunkFile(
	ctx context.Context, f *os.File, start, size int64, hints []*pb.Chunk, progress *atomic.Uint64,
) ([]*pb.Chunk, error) {
	extents, err := dataExtents(f, start, size)
	if err != nil {
		return nil, err
	}
	var chunks []*pb.Chunk
	cut := func(from, to int64) error {
		if from >= to {
			return nil
		}
		return Split(io.NewSectionReader(f, from, to-from), from, to-from, func(chunk *pb.Chunk, _ []byte) error {
			chunks = append(chunks, chunk)
			progress.Add(uint64(chunk.GetSize()))
			return ctx.Err()
		})
	}
	hints = stillHeld(ctx, f, hints, progress)
	for _, data := range extents {
		at := data.from
		for ; len(hints) > 0 && end(hints[0]) <= data.to; hints = hints[1:] {
			if hints[0].GetOffset() < at {
				continue
			}
			if err := cut(at, hints[0].GetOffset()); err != nil {
				return nil, err
			}
			chunks, at = append(chunks, hints[0]), end(hints[0])
		}
		if err := cut(at, data.to); err != nil {
			return nil, err
		}
	}
	return chunks, ctx.Err()
}

// stillHeld returns the chunks that a file still has at their offsets.
func stillHeld(ctx context.Context, f *os.File, chunks []*pb.Chunk, progress *atomic.Uint64) []*pb.Chunk {
	held := make([]bool, len(chunks))
	var group sync.WaitGroup
	// Each worker takes one stretch, which keeps the kernel reading ahead.
	for part, parts := 0, min(workers, len(chunks)); part < parts; part++ {
		group.Go(func() {
			buf := getBuffer()
			defer buffers.Put(buf)
			for i := part * len(chunks) / parts; i < (part+1)*len(chunks)/parts && ctx.Err() == nil; i++ {
				held[i] = holds(f, chunks[i], buf[:])
				progress.Add(uint64(chunks[i].GetSize()))
			}
		})
	}
	group.Wait()
	var kept []*pb.Chunk
	for i, chunk := range chunks {
		if held[i] {
			kept = append(kept, chunk)
		}
	}
	return kept
}
