package sim

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sublet/sublet/internal/suggest"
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

// table reads a CSV file with a header, a row at a time. As with bufio.Scanner, the first error
// sticks and ends the reading, so a caller checks err once, after its loop.
type table struct {
	io.Closer
	path        string
	reader      *csv.Reader
	header, row []string
	err         error
}

func openTable(path string) (*table, error) {
	file, err := Open(path)
	if err != nil {
		return nil, err
	}
	t := &table{Closer: file, path: path, reader: csv.NewReader(file)}
	t.reader.ReuseRecord, t.reader.TrimLeadingSpace = true, true
	if !t.next() {
		_ = file.Close() // It was only read.
		if t.err == nil {
			t.err = fmt.Errorf("%s is empty; it should be CSV, with the columns' names in its first line", path)
		}
		return nil, t.err
	}
	for i := range t.row {
		t.header = append(t.header, t.text(i))
	}
	return t, nil
}

// next moves to the next row, and reports whether there is one.
func (t *table) next() bool {
	if t.err != nil {
		return false
	}
	row, err := t.reader.Read()
	switch syntax, isSyntax := errors.AsType[*csv.ParseError](err); {
	case err == nil:
		t.row = row
	case errors.Is(err, csv.ErrFieldCount):
		t.err = fmt.Errorf("%s:%d: this row has %s, and the header %d; mend or remove the row",
			t.path, syntax.Line, units.Count(len(row), "column"), len(t.header))
	case isSyntax:
		t.err = fmt.Errorf("%s:%d:%d: %w; check that the file is CSV", t.path, syntax.Line, syntax.Column, syntax.Err)
	case !errors.Is(err, io.EOF):
		t.err = unreadable(t.path, err)
	}
	return err == nil
}

// optional returns the index of the column with this name in any case, or -1.
func (t *table) optional(name string) int {
	return slices.IndexFunc(t.header, func(title string) bool { return strings.EqualFold(title, name) })
}

// column is optional for a column that must be there.
func (t *table) column(name string) int {
	i := t.optional(name)
	if i < 0 && t.err == nil {
		t.err = fmt.Errorf("%s:1: there is no column %q; %.300s", t.path, name, suggest.Hint(name, "columns", t.header))
	}
	return i
}

// text returns a cell of the current row, or "" for a column that is not there.
func (t *table) text(column int) string {
	if column < 0 {
		return ""
	}
	return strings.TrimSpace(t.row[column])
}

// number returns a cell that must lie from 0 to most.
func (t *table) number(column int, most float64) float64 {
	n, err := strconv.ParseFloat(t.text(column), 64)
	if err != nil || math.IsNaN(n) || n < 0 || n > most {
		t.fail(column, "%.40q is not a number from 0 to %s; mend or remove the row", t.text(column), strconv.FormatFloat(most, 'f', -1, 64))
		return 0
	}
	return n
}

// fail blames a cell of the current row.
func (t *table) fail(column int, format string, args ...any) {
	if t.err == nil {
		line, _ := t.reader.FieldPos(column)
		t.err = fmt.Errorf("%s:%d: column %.40q: %s", t.path, line, t.header[column], fmt.Sprintf(format, args...))
	}
}
