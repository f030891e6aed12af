//go:build linux

package supervisor

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A run's output waits on disk until the agent has sent it. It is kept in at most two segments, each named
// by the offset of its first byte, so no outage holds a guest up for long, and a reader can tell what was dropped.
// A segment is a series of frames: a byte for the stream, two for the length, and the data.
const (
	segmentPrefix = "output."
	frameHeader   = 3
	maxFrame      = 32 << 10
	// All runs together keep about twice memberBytes.
	memberBytes            = 128 << 20
	minSegment, maxSegment = 256 << 10, 16 << 20
	// drainWithin covers a pipe that the guest has passed to some other process, which would never close it.
	drainWithin  = 200 * time.Millisecond
	maxPipeBytes = 1 << 20
	stalledAfter = 5 * time.Second
)

func (s *supervisor) segmentBytes() int64 {
	return min(max(memberBytes/max(s.living.Load(), 1), minSegment), maxSegment)
}

// spool's methods allow a nil receiver, for a run whose output is discarded.
type spool struct {
	dir      string
	limit    func() int64
	announce func()
	pipes    []*os.File
	readers  sync.WaitGroup
	// patient holds the guest up rather than drop output, and closing lets its last bytes through in any case.
	patient, closing atomic.Bool
	// stalledAt is one more than the offset at which sending was last found to be stuck.
	stalledAt atomic.Uint64

	mu        sync.Mutex
	file      *os.File
	fileBytes int64
	names     []string
	// segmentAt is where the newest segment starts.
	offset, segmentAt uint64
	unannounced       bool
}

func newSpool(dir string, limit func() int64, announce func()) *spool {
	return &spool{dir: dir, limit: limit, announce: announce}
}

var frames = sync.Pool{New: func() any { return new([frameHeader + maxFrame]byte) }}

// pipe returns the end that the guest writes to.
func (s *spool) pipe(stream pb.LogStream, m *mask) (*os.File, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	s.follow(r, stream, m)
	return w, nil
}

// follow spools what comes from a pipe or a terminal, and closes that in the end.
func (s *spool) follow(r *os.File, stream pb.LogStream, m *mask) {
	s.pipes = append(s.pipes, r)
	s.readers.Go(func() {
		buffer, _ := frames.Get().(*[frameHeader + maxFrame]byte)
		defer frames.Put(buffer)
		frame := buffer[:]
		for overtime := maxPipeBytes; ; {
			n, err := r.Read(frame[frameHeader:])
			// The deadline is for a writer that never closes, not for a reader that was slow.
			if errors.Is(err, os.ErrDeadlineExceeded) && overtime > 0 {
				if n = readNow(r, frame[frameHeader:]); n > 0 {
					overtime, err = overtime-n, nil
				}
			}
			for piece := range slices.Chunk(m.pass(frame[frameHeader:frameHeader+n], err != nil), maxFrame) {
				frame[0] = byte(stream)
				binary.LittleEndian.PutUint16(frame[1:], uint16(len(piece)))
				s.awaitRoom()
				s.write(frame[:frameHeader+copy(frame[frameHeader:], piece)])
			}
			if err != nil {
				return
			}
		}
	})
}

// readNow takes what a pipe holds, whatever its deadline.
func readNow(pipe *os.File, into []byte) (n int) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), into) }) // Then it holds nothing.
	}
	return max(n, 0)
}

// awaitRoom waits until the segment that is to go next has been sent, for as long as the sending gets anywhere.
func (s *spool) awaitRoom() {
	s.mu.Lock()
	full, needed := len(s.names) >= 2 && s.fileBytes >= s.limit(), s.segmentAt
	s.mu.Unlock()
	for sent, since := uint64(0), time.Now(); full && s.patient.Load() && !s.closing.Load(); time.Sleep(eagerTick) {
		switch now := Sent(s.dir); {
		case now >= needed:
			return
		case now > sent:
			sent, since = now, time.Now()
		case time.Since(since) > stalledAfter || now == s.stalledAt.Load()-1:
			s.stalledAt.Store(now + 1)
			return
		}
	}
}

// write drops what the disk will not take. The offset still advances, so the gap shows.
func (s *spool) write(frame []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.file == nil || s.fileBytes >= s.limit() && !s.closing.Load() {
		s.rotate()
	}
	if _, err := s.file.Write(frame); err != nil {
		s.closeFile()
	}
	s.fileBytes += int64(len(frame))
	if s.offset += uint64(len(frame) - frameHeader); !s.unannounced {
		s.unannounced = true
		s.announce()
	}
}

func (s *spool) rotate() {
	s.closeFile()
	if len(s.names) == 2 {
		_ = os.Remove(s.names[0]) // Forgetting the run removes whatever this leaves.
		s.names = s.names[1:]
	}
	name := segmentName(s.dir, s.offset)
	_ = os.MkdirAll(s.dir, 0o700) // The file then fails to open.
	// Writing to a nil file fails like any other write.
	s.file, _ = os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	s.names, s.fileBytes, s.segmentAt = append(s.names, name), 0, s.offset
}

func (s *spool) closeFile() {
	_ = s.file.Close() // Nothing is buffered.
	s.file = nil
}

func (s *spool) size() uint64 {
	if s == nil {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.offset
}

func (s *spool) takeNews() bool {
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	news := s.unannounced
	s.unannounced = false
	return news
}

func (s *spool) close() {
	if s == nil {
		return
	}
	s.closing.Store(true)
	for _, pipe := range s.pipes {
		_ = pipe.SetReadDeadline(time.Now().Add(drainWithin)) // Every pipe takes deadlines.
	}
	s.readers.Wait()
	for _, pipe := range s.pipes {
		_ = pipe.Close() // It was only read.
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeFile()
}

func segmentName(dir string, offset uint64) string {
	return filepath.Join(dir, fmt.Sprint(segmentPrefix, offset))
}

// Piece is a stretch of one stream's output.
type Piece struct {
	Stream pb.LogStream
	Offset uint64
	Data   []byte
}

// Cursor is a reader's place in a run's output.
// Offset is all that need be stored; the rest only saves reading a segment from its start.
type Cursor struct {
	Offset uint64
	// The frame at position in the segment that starts at segment has the offset at.
	segment, at uint64
	position    int64
}

// Read returns the output after the cursor, up to about limit bytes, and moves the cursor past it.
func (c *Cursor) Read(runDir string, limit int) []Piece {
	var pieces []Piece
	starts := segments(runDir)
	for i, start := range starts {
		if limit <= 0 || i+1 < len(starts) && starts[i+1] <= c.Offset {
			continue
		}
		if c.segment != start || c.position == 0 {
			c.segment, c.at, c.position = start, start, 0
		}
		c.readSegment(segmentName(runDir, start), func(p Piece) bool {
			last := len(pieces) - 1
			if last >= 0 && pieces[last].Stream == p.Stream && len(pieces[last].Data) < maxFrame &&
				pieces[last].Offset+uint64(len(pieces[last].Data)) == p.Offset {
				pieces[last].Data = append(pieces[last].Data, p.Data...)
			} else {
				pieces = append(pieces, p)
			}
			limit -= len(p.Data)
			return limit > 0
		})
	}
	return pieces
}

// readSegment stops at a frame that is still being written, or a segment that has just been dropped.
func (c *Cursor) readSegment(name string, yield func(Piece) bool) {
	f, err := os.Open(name)
	if err != nil {
		return
	}
	defer f.Close()
	r := bufio.NewReaderSize(io.NewSectionReader(f, c.position, 2*maxSegment), 2*maxFrame)
	for more := true; more; {
		var header [frameHeader]byte
		_, errHeader := io.ReadFull(r, header[:])
		p := Piece{pb.LogStream(header[0]), c.at, make([]byte, binary.LittleEndian.Uint16(header[1:]))}
		if _, err := io.ReadFull(r, p.Data); errors.Join(errHeader, err) != nil || len(p.Data) == 0 {
			return
		}
		c.position, c.at = c.position+int64(frameHeader+len(p.Data)), c.at+uint64(len(p.Data))
		if c.at > c.Offset {
			c.Offset, more = c.at, yield(p)
		}
	}
}

func segments(runDir string) []uint64 {
	entries, _ := os.ReadDir(runDir) // A run that has been forgotten has no output.
	var starts []uint64
	for _, entry := range entries {
		if start, err := strconv.ParseUint(strings.TrimPrefix(entry.Name(), segmentPrefix), 10, 64); err == nil {
			starts = append(starts, start)
		}
	}
	slices.Sort(starts)
	return starts
}

func spooledBytes(runDir string) uint64 {
	var c Cursor
	for len(c.Read(runDir, maxSegment)) > 0 {
		continue
	}
	return c.Offset
}
