package sim

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sublet/sublet/internal/units"
)

// maxInputBytes counts what is unpacked, since a small gzip file can hold more than fits in memory.
const maxInputBytes = 256 << 20

// readText returns a file's text with plain line ends. It may be gzipped, and have a byte-order mark.
func readText(path string, limit int64) (string, error) {
	file, err := os.Open(path)
	var data []byte
	if err == nil {
		defer file.Close()
		data, err = unpack(bufio.NewReader(file), limit+1)
	}
	switch cause, unreadable := errors.AsType[*fs.PathError](err); {
	case unreadable:
		return "", fmt.Errorf("cannot read %s: %w; check the path", path, cause.Err)
	case err != nil:
		return "", fmt.Errorf("cannot read %s: its gzip data is damaged or cut short (%w); fetch it again", path, err)
	case int64(len(data)) > limit:
		return "", fmt.Errorf("%s holds more than %s of text; use a part of it", path, units.Size(uint64(limit)))
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data)), err
}

func unpack(file *bufio.Reader, limit int64) ([]byte, error) {
	if magic, _ := file.Peek(2); string(magic) != "\x1f\x8b" { // Reading meets the same error.
		return io.ReadAll(io.LimitReader(file, limit))
	}
	unpacked, err := gzip.NewReader(file)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(unpacked, limit))
}
