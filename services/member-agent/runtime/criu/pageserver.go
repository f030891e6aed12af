//go:build linux

package criu

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"

	"github.com/checkpoint-restore/go-criu/v8/rpc"
	"golang.org/x/sys/unix"
)

// Where there is a pre-dump, CRIU streams memory to us as it would to its own page server. Each block is compared as it
// comes, so one that has not changed never reaches the disk, and a move's target can fetch the rest at once.

// The requests that a dump makes of a page server, and the kinds of memory that it names in them.
const (
	openImage, askForParent, addPages = 4, 5, 6
	closeSession, closeSocket         = 0x1023, 0x1024

	ofProcess, sharedMemory = 1, 2
)

// streamBytes is how far CRIU may run ahead, where the kernel allows that much.
const streamBytes = 4 << 20

// request is what CRIU sends before any pages.
type request struct {
	command, flags       uint32
	pages, address, what uint64
}

// pageServer writes one dump's memory into a directory.
type pageServer struct {
	dir    string
	stream io.ReadWriter
	// requestBytes is zero until the first request has shown it.
	requestBytes int
	images       uint32
	current      *changes
}

// streamPages has a dump with these options send its memory through a page server. Once it has ended, wait says what
// went wrong there.
func streamPages(dir string, opts *rpc.CriuOpts) (wait func() error, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	unix.CloseOnExec(pair[0])
	_ = unix.SetsockoptInt(pair[1], unix.SOL_SOCKET, unix.SO_SNDBUF, streamBytes) // Then it is only slower.
	// CRIU inherits this. If we give up, it must live to take its code out of the guest.
	signal.Ignore(unix.SIGPIPE)
	opts.Ps = &rpc.CriuPageServerInfo{Fd: new(int32(pair[1]))}
	ours, served := os.NewFile(uintptr(pair[0]), "pages"), make(chan error, 1)
	go func() {
		defer ours.Close()
		served <- (&pageServer{dir: dir, stream: ours}).serve()
	}()
	return func() error {
		// CRIU has ended, so a stream that stops short is its failure, which it explains itself.
		err := cmp.Or(unix.Shutdown(pair[1], unix.SHUT_WR), unix.Close(pair[1]), <-served)
		if err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil
		}
		return fmt.Errorf("its memory could not be written: %w", err)
	}, nil
}

func (s *pageServer) serve() error {
	for {
		r, err := s.next()
		if err != nil {
			return err
		}
		switch {
		// CRIU is told of no parent, since it could use one only where the kernel tracks changed pages.
		case r.command == askForParent:
			_, err = s.stream.Write(make([]byte, 4))
		case r.command == openImage:
			if err = cmp.Or(s.finishImage(), s.beginImage(r.what)); err == nil {
				_, err = s.stream.Write([]byte{0})
			}
		case r.command == addPages && r.flags&pagePresent != 0 && s.current != nil:
			err = s.current.add(r.address, r.pages*pageBytes, r.flags, s.stream)
		case r.command == closeSession || r.command == closeSocket:
			// Only this answer lets CRIU succeed.
			if err = s.finishImage(); err == nil {
				_, err = s.stream.Write(make([]byte, 4))
			}
			return err
		default:
			err = fmt.Errorf("this CRIU makes a request (%d) that sublet does not know; upgrade sublet", r.command)
		}
		if err != nil {
			return err
		}
	}
}

// next reads a request. CRIU 4.2 has widened the count of pages, which moves what follows. The first request names an
// image and no address, so its third word shows which layout this is.
func (s *pageServer) next() (request, error) {
	const narrow, wide = 24, 32
	var raw [wide]byte
	order, size := binary.NativeEndian, cmp.Or(s.requestBytes, narrow)
	_, err := io.ReadFull(s.stream, raw[:size])
	if err == nil && s.requestBytes == 0 && order.Uint64(raw[16:]) == 0 {
		size = wide
		_, err = io.ReadFull(s.stream, raw[narrow:])
	}
	s.requestBytes = size
	r := request{
		command: order.Uint32(raw[:]) & 0xffff, flags: order.Uint32(raw[:]) >> 16,
		pages: order.Uint64(raw[8:]), address: order.Uint64(raw[size-16:]), what: order.Uint64(raw[size-8:]),
	}
	if size == narrow {
		r.pages = uint64(order.Uint32(raw[4:]))
	}
	return r, err
}

func (s *pageServer) beginImage(what uint64) (err error) {
	name := map[uint64]string{ofProcess: "pagemap-%d.img", sharedMemory: "pagemap-shmem-%d.img"}[what&0xff]
	if name == "" {
		return errors.New("this CRIU sends a kind of memory that sublet does not know; upgrade sublet")
	}
	s.images++
	s.current, err = newChanges(s.dir, fmt.Sprintf(name, what>>8), s.images)
	return err
}

func (s *pageServer) finishImage() error {
	last := s.current
	if s.current = nil; last == nil {
		return nil
	}
	return last.finish()
}
