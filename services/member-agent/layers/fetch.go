//go:build linux

package layers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/layers/index"
)

// Small is so little that a guest had better wait for it, and then read plain files for all its life.
const Small = 16 << 20

const (
	// A guest runs at idle priority, and fetching the rest would take the cores and the link from it just as it loads
	// its libraries. So for a while the rest waits until the guest has not asked lately.
	quietFor, askedLately = 10 * time.Second, time.Second
	// readAround is how much is fetched on either side of what a guest waits for, within the same directory.
	readAround = 256 << 10
	// window bounds the chunks that are listed in memory.
	window                   = 16 << 10
	blockBytes, askRoomEvery = 4096, 32 << 20
)

// arrival is what a round knows.
type arrival struct {
	*layer
	round         *round
	c             *contents
	stopListening func()
	// sound says that the marks have been checked, and hasRoom that the missing chunks have been admitted.
	sound, hasRoom bool
	quietUntil     time.Time

	spending sync.Mutex
	allowed  uint64

	flights sync.Mutex
	// inFlight has a channel for each chunk that is being fetched, which is closed when that ends.
	inFlight map[uint32]chan struct{}
}

// fetch passes on each chunk of a batch that the member or a holder has, and then fails if that was not all.
func (l *layer) fetch(ctx context.Context, batch []*pb.Chunk, take func(*pb.Chunk, []byte) error) error {
	var lacking []*pb.Chunk
	local := l.cache.Chunks.Reader(l.key.Keyspace)
	for _, chunk := range batch {
		// The size of a manifest's root is not known beforehand.
		data, size := local(content.HashOf(chunk.GetHash())), int(chunk.GetSize())
		if data == nil || size != 0 && size != len(data) {
			lacking = append(lacking, chunk)
		} else if err := take(chunk, data); err != nil {
			return err
		}
	}
	if len(lacking) == 0 {
		return nil
	}
	pieces, err := content.GetVerified(ctx, l.want().Source(ctx), lacking)
	for i, data := range pieces {
		if l.progress.Add(1); data == nil {
			err = errNobodyHasIt
		} else if err := take(lacking[i], data); err != nil {
			return err
		}
	}
	return err
}

var errNobodyHasIt = fmt.Errorf("neither the store nor a member has all of it (%w); submit the work again",
	content.ErrGone)

// missingIn lists the chunks of a range that are not here. Each has its number in place of an offset.
func (c *contents) missingIn(first, end uint32) (chunks []*pb.Chunk) {
	for number := first; number < end; number++ {
		if chunk := c.Chunks[number]; !c.Has(number, number+1) {
			chunks = append(chunks, &pb.Chunk{Hash: chunk.Hash[:], Size: chunk.Size, Offset: int64(number)})
		}
	}
	return chunks
}

// fetchRest gets whatever is missing, in order.
func (a *arrival) fetchRest(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	all := uint32(len(a.c.Chunks))
	from := uint32(a.want().From * float64(all))
	for done := uint32(0); done < all; {
		first := (from + done) % all
		count := min(window, all-first, all-done)
		chunks := a.c.missingIn(first, first+count)
		done += count
		err := content.Pipeline(ctx, chunks, func(batch []*pb.Chunk) func(context.Context) error {
			if !a.awaitTurn(ctx) {
				cancel(errUnheld)
			}
			return func(ctx context.Context) error { return a.get(ctx, batch) }
		})
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
	return nil
}

// awaitTurn lets guests go first. It returns false if nothing has held the layer for too long.
func (a *arrival) awaitTurn(ctx context.Context) (wanted bool) {
	for {
		var busy bool
		a.change(func() {
			wanted = len(a.holds) > 0 || time.Since(a.usedAt) < lingerFor
			busy = a.waiting > 0 || len(a.holds) > 0 && time.Now().Before(a.quietUntil) && a.asking()
		})
		if !wanted || !busy || !bus.Pause(ctx, 5*time.Millisecond) {
			return wanted
		}
	}
}

// asking must be called with the cache's lock held.
func (l *layer) asking() bool { return l.waiting > 0 || time.Since(l.askedAt) < askedLately }

// demand fetches what a guest is waiting for, and beside that what it is likely to want next.
func (a *arrival) demand(ctx context.Context, first, end uint32, answer func()) {
	c := a.contents.Load()
	if first >= end || end > uint32(len(c.Chunks)) {
		return
	}
	a.change(func() {
		if !a.asking() || a.starvedAt.IsZero() {
			a.starvedAt = time.Now()
		}
		a.waiting++
		a.askedAt = time.Now()
	})
	var around sync.WaitGroup
	defer around.Wait()
	if from, to := c.around(first, end); !c.Has(from, first) || !c.Has(end, to) {
		// A failure shows when a guest wants them, or the rest is fetched.
		around.Go(func() { _ = a.getAll(ctx, append(c.missingIn(end, to), c.missingIn(from, first)...)) })
	}
	err := a.getAll(ctx, c.missingIn(first, end))
	a.change(func() {
		a.waiting--
		if a.askedAt = time.Now(); err == nil {
			a.starvedAt = a.askedAt
		} else {
			a.trouble = err
		}
	})
	if err != nil {
		bus.Pause(ctx, tryAgainAfter)
	}
	answer()
}

// around widens a range of chunks. Programs load a directory's small files together, in any order, and read a large
// file forwards or at random.
func (c *contents) around(first, end uint32) (from, to uint32) {
	file := c.Chunks[first].Node
	beside := func(chunk index.Chunk) bool {
		return c.Nodes[chunk.Node].Parent == c.Nodes[file].Parent && c.Nodes[chunk.Node].Size <= readAround
	}
	from, to = first, end
	if c.Nodes[file].Size > readAround {
		if forwards := first > 0 && c.Chunks[first-1].Node == file && c.Has(first-1, first); forwards {
			_, to = c.Covering(file, 0, c.Chunks[end-1].Offset+4*readAround)
		}
		return from, to
	}
	for left := readAround; left > 0 && to < uint32(len(c.Chunks)) && beside(c.Chunks[to]); to++ {
		left -= int(c.blocks(c.Chunks[to]))
	}
	for left := readAround; left > 0 && from > 0 && beside(c.Chunks[from-1]); from-- {
		left -= int(c.blocks(c.Chunks[from-1]))
	}
	return from, to
}

func (a *arrival) getAll(ctx context.Context, chunks []*pb.Chunk) error {
	for _, batch := range content.Batches(chunks) {
		if err := a.get(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

// get returns once a batch from missingIn is here. It leaves to others the chunks that they are fetching.
func (a *arrival) get(ctx context.Context, batch []*pb.Chunk) error {
	for c := a.contents.Load(); len(batch) > 0; {
		var own, others []*pb.Chunk
		var theirs chan struct{}
		landed := make(chan struct{})
		a.flights.Lock()
		for _, chunk := range batch {
			if number := uint32(chunk.GetOffset()); a.inFlight[number] != nil {
				others, theirs = append(others, chunk), a.inFlight[number]
			} else if !c.Has(number, number+1) {
				own, a.inFlight[number] = append(own, chunk), landed
			}
		}
		a.flights.Unlock()
		err := a.store(ctx, c, own)
		a.flights.Lock()
		for _, chunk := range own {
			delete(a.inFlight, uint32(chunk.GetOffset()))
		}
		a.flights.Unlock()
		if close(landed); err != nil || theirs == nil {
			return err
		}
		select {
		case <-theirs:
			batch = others
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (a *arrival) store(ctx context.Context, c *contents, batch []*pb.Chunk) error {
	if len(batch) == 0 {
		return nil
	}
	if err := a.spend(content.Size(batch) + uint64(len(batch))*blockBytes); err != nil {
		return err
	}
	var bytes, blocks uint64
	err := a.fetch(ctx, batch, func(chunk *pb.Chunk, data []byte) error {
		number := uint32(chunk.GetOffset())
		bytes, blocks = bytes+uint64(len(data)), blocks+c.blocks(c.Chunks[number])
		return c.write(number, data)
	})
	a.progress.Add(uint64(len(batch)))
	a.change(func() {
		a.bytes, a.promised, a.missing = a.bytes+blocks, a.promised-min(a.promised, blocks), a.missing-min(a.missing, bytes)
		if err == nil && a.admitted {
			a.trouble = nil
		}
	})
	return err
}

// spend asks now and then whether the room is still there, since the owner may have used it meanwhile.
func (a *arrival) spend(bytes uint64) error {
	a.spending.Lock()
	defer a.spending.Unlock()
	if a.allowed < bytes {
		var left uint64
		a.change(func() { left = a.promised })
		if err := a.cache.Room(min(left, askRoomEvery)); err != nil {
			return err
		}
		a.allowed = askRoomEvery
	}
	a.allowed -= bytes
	return nil
}

// blocks is what a chunk adds to the disk.
func (c *contents) blocks(chunk index.Chunk) uint64 {
	if chunk.Offset == 0 || c.Nodes[chunk.Node].Size > int64(c.Nodes[chunk.Node].Chunks)*content.MaxChunk {
		return (uint64(chunk.Size) + blockBytes - 1) &^ (blockBytes - 1)
	}
	return uint64(chunk.Size)
}

// write makes the chunk's file and its directories if need be, so that a guest need not wait for all names to be made.
func (c *contents) write(number uint32, data []byte) error {
	chunk := c.Chunks[number]
	name := c.Path(chunk.Node)
	fd, err := index.OpenFile(c.files, name, unix.O_WRONLY|unix.O_CREAT)
	if errors.Is(err, unix.ENOENT) {
		if err = c.makeDirectory(c.Nodes[chunk.Node].Parent); err == nil {
			fd, err = index.OpenFile(c.files, name, unix.O_WRONLY|unix.O_CREAT)
		}
	}
	if err != nil {
		return fmt.Errorf("making %s: %w", name, err)
	}
	f := os.NewFile(uintptr(fd), path.Base(name))
	if _, err = f.WriteAt(data, chunk.Offset); len(data) >= readAround/2 {
		// Dirty pages that pile up would stall every other fsync on the disk at the end.
		_ = unix.SyncFileRange(fd, chunk.Offset, int64(len(data)), unix.SYNC_FILE_RANGE_WRITE)
	}
	if err = errors.Join(err, f.Close()); err != nil {
		return err
	}
	return c.marks.Set(number, number+1, true)
}
