package sim

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sublet/sublet/internal/units"
)

// maxInputBytes counts what is unpacked, since a small gzip file can hold more than fits in memory.
const maxInputBytes = 256 << 20

// Open reads a text file as UTF-8. It tells gzip and UTF-16 by the content, and drops a byte-order mark.
// Its own errors name the file; those of the reader leave that to the caller.
func Open(path string) (io.ReadCloser, error) { return open(path, maxInputBytes) }

func open(path string, limit int64) (io.ReadCloser, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, unreadable(path, err)
	}
	text, err := unpack(file)
	if err != nil {
		file.Close()
		return nil, unreadable(path, err)
	}
	return struct {
		io.Reader
		io.Closer
	}{transform.NewReader(&bounded{r: text, limit: limit}, unicode.BOMOverride(transform.Nop)), file}, nil
}

func unpack(file io.Reader) (io.Reader, error) {
	buffered := bufio.NewReader(file)
	magic, err := buffered.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if !bytes.Equal(magic, []byte{0x1f, 0x8b}) {
		return buffered, nil
	}
	unpacked, err := gzip.NewReader(buffered)
	return unpacked, damaged(err)
}

func unreadable(path string, err error) error {
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("cannot read %s: %w; check the path", path, cause.Err)
	}
	return fmt.Errorf("cannot read %s: %w", path, err)
}

// damaged explains any error that is not the file system's, since only gzip gives others.
func damaged(err error) error {
	if _, ok := errors.AsType[*fs.PathError](err); ok || err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return fmt.Errorf("its gzip data is damaged or cut short (%w); fetch the file again", err)
}

// bounded fails where io.LimitReader would end quietly, and so pass off part of a trace as all of it.
type bounded struct {
	r           io.Reader
	read, limit int64
}

func (b *bounded) Read(p []byte) (int, error) {
	n, err := b.r.Read(p)
	if b.read += int64(n); b.read > b.limit {
		return 0, fmt.Errorf("it holds more than %s of text; use a part of it", units.Size(uint64(b.limit)))
	}
	return n, damaged(err)
}
