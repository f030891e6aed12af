// Package input carries a user's standard input to a task, through one tunnel after another.
//
// A guest gets every byte of a pipe, in order and once, or else the feeder fails. So what has been read is kept, for a
// command that starts again. Nothing is read until the guest itself reads: the input may be the rest of the list of a
// `while read` loop.
package input

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/tunnel"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	chunkBytes = 32 << 10
	// maxKeptBytes bounds the temporary file that holds what has come through a pipe.
	maxKeptBytes = 4 << 30
	interruptKey = 3
)

// ErrInterrupted means that Ctrl-C was pressed on a terminal while its task was not running.
var ErrInterrupted = errors.New("interrupted")

// Source is where input comes from.
type Source struct {
	Reader io.Reader
	// Peek waits for the first bytes or the end, and leaves them for Reader. Without it, Reader is read at once.
	Peek func([]byte) (int, error)
	// Again reads what Reader has given, from offset 0. Without it, that is kept in a temporary file.
	Again io.ReaderAt
	// Size is set for a terminal, whose keys are never sent again. Resized says that it has changed.
	Size    func() *pb.WindowSize
	Resized <-chan *pb.WindowSize
	// Sent is called after each piece of input, if set.
	Sent func()
}

// Feeder is for one goroutine.
type Feeder struct {
	Source
	id   string
	done chan struct{}
	// peeked and chunks are nil until they are first needed. Each has a goroutine, since a read cannot be cancelled.
	peeked, chunks chan chunk
	head           *chunk
	// size is how much has been read, and ended says that it is all.
	size  uint64
	ended bool
	kept  *os.File
	// unkept says why not all of that can be read again.
	unkept error
}

type chunk struct {
	data []byte
	err  error
}

// NewFeeder reads nothing yet.
func NewFeeder(source Source) *Feeder {
	return &Feeder{Source: source, id: rand.Text(), done: make(chan struct{})}
}

// Close drops what was kept. A read may still be under way.
func (f *Feeder) Close() {
	close(f.done)
	_ = f.kept.Close() // There may be none.
}

// Request is what a tunnel is to be opened with.
func (f *Feeder) Request() *pb.InputRequest {
	req := &pb.InputRequest{Source: f.id}
	if f.Size != nil {
		req.Window = f.Size()
	}
	return req
}

// Pause waits between tunnels. Keys that are pressed meanwhile were meant for a command that is gone, and are dropped.
func (f *Feeder) Pause(ctx context.Context, d time.Duration) error {
	var keys chan chunk
	if f.Size != nil && !f.ended {
		keys = f.chunks
	}
	select {
	case c := <-keys:
		if f.ended = c.err != nil; slices.Contains(c.data, interruptKey) {
			return ErrInterrupted
		}
	case <-time.After(d):
	case <-ctx.Done():
	}
	return nil
}

// Serve feeds a guest until its tunnel ends. It returns an error only if no later tunnel could do better.
func (f *Feeder) Serve(conn *tunnel.Conn) error {
	defer conn.Close(nil)
	state := &pb.InputState{}
	if _, data, err := conn.Receive(); err != nil || bus.Decode(data, state) != nil {
		return nil // The next tunnel starts afresh.
	}
	at := state.GetGiven()
	if f.Size != nil {
		at = f.size
	}
	if f.chunks == nil && f.Peek != nil && state.GetRead() == 0 && !state.GetEnded() {
		var err error
		if at, err = f.offer(conn, at); err != nil {
			return err
		}
	}
	if conn.Context().Err() == nil && !state.GetEnded() {
		if err := f.send(conn, at); err != nil {
			return err
		}
	}
	<-conn.Context().Done()
	return nil
}

// offer sends the first bytes without taking them, and returns once the guest has read some, with how many it has.
func (f *Feeder) offer(conn *tunnel.Conn, at uint64) (uint64, error) {
	if f.peeked == nil {
		f.peeked = make(chan chunk, 1)
		go func() {
			data := make([]byte, chunkBytes)
			n, err := f.Peek(data)
			f.peeked <- chunk{data[:max(n, 0)], err}
		}()
	}
	if f.head == nil {
		select {
		case head := <-f.peeked:
			f.head = &head
		case <-conn.Context().Done():
			return at, nil
		}
	}
	head := f.head.data
	if err := f.head.err; err != nil && !errors.Is(err, io.EOF) {
		return at, fmt.Errorf("cannot read the input: %w", err)
	}
	if len(head) > 0 {
		// Whoever called finds a tunnel that has ended.
		_ = conn.Send(tunnel.Data, head[min(at, uint64(len(head))):])
		_, _, _ = conn.Receive()
	}
	return uint64(len(head)), nil
}

// send gives the guest everything from an offset on, and then the end.
func (f *Feeder) send(conn *tunnel.Conn, at uint64) error {
	if f.chunks == nil {
		f.chunks = make(chan chunk)
		go f.read()
	}
	if at < f.size {
		if f.unkept != nil {
			return fmt.Errorf("it needs its input again, which could not be kept: %w; ship that as a file", f.unkept)
		}
		rest := &io.LimitedReader{R: io.NewSectionReader(f.Again, int64(at), math.MaxInt64-int64(at)), N: int64(f.size - at)}
		if err := conn.SendAll(tunnel.Data, rest); err != nil || rest.N > 0 && conn.Context().Err() == nil {
			return fmt.Errorf("it needs its input again, which cannot be read: %w", cmp.Or(err, io.ErrUnexpectedEOF))
		}
	}
	for !f.ended {
		select {
		case c := <-f.chunks:
			if f.ended = c.err != nil; f.ended && !errors.Is(c.err, io.EOF) {
				return fmt.Errorf("cannot read the input: %w", c.err)
			}
			// The guest already has what it was offered.
			fresh := c.data[min(max(at, f.size)-f.size, uint64(len(c.data))):]
			if f.keep(c.data); len(fresh) > 0 && conn.Send(tunnel.Data, fresh) == nil && f.Sent != nil {
				f.Sent()
			}
		case size := <-f.Resized:
			if note, err := bus.Encode(size); err == nil {
				conn.Note(note)
			}
		case <-conn.Context().Done():
			return nil
		}
	}
	if at > f.size {
		return errors.New("another program has read from the same input")
	}
	_ = conn.Send(tunnel.End, nil) // The next tunnel sends it again.
	return nil
}

func (f *Feeder) read() {
	for buffer, err := make([]byte, chunkBytes), error(nil); err == nil; {
		var n int
		n, err = f.Reader.Read(buffer)
		select {
		case f.chunks <- chunk{slices.Clone(buffer[:n]), err}:
		case <-f.done:
			return
		}
	}
}

// keep counts what has been read. A failure to keep it matters only if it is needed again.
func (f *Feeder) keep(data []byte) {
	if f.size += uint64(len(data)); f.Size != nil || f.unkept != nil || len(data) == 0 {
		return
	}
	if f.Again == nil {
		if f.kept, f.unkept = os.CreateTemp("", "sublet-input"); f.unkept != nil {
			return
		}
		f.Again, f.unkept = f.kept, os.Remove(f.kept.Name())
	}
	switch {
	case f.kept == nil || f.unkept != nil:
	case f.size > maxKeptBytes:
		f.unkept = errors.New("it is over " + units.Size(maxKeptBytes))
	default:
		_, f.unkept = f.kept.Write(data)
	}
	if f.unkept != nil {
		_ = f.kept.Close() // That frees its disk.
	}
}
