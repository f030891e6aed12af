package sim

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/runes"
	"golang.org/x/text/transform"

	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
)

// headBytes is how far into a file its header is looked for.
const headBytes = 16 << 10

// table reads a CSV file with a header, a row at a time. As with bufio.Scanner, the first error
// sticks and ends the reading, so a caller checks err once, after its loop.
type table struct {
	io.Closer
	path        string
	reader      *csv.Reader
	header, row []string
	headerLine  int
	err         error
}

// openTable takes the first line for the header, unless a later one is the first to name a landmark column.
func openTable(path string, landmarks ...string) (*table, error) {
	file, err := Open(path)
	if err != nil {
		return nil, err
	}
	text := bufio.NewReaderSize(file, headBytes)
	head, _ := text.Peek(headBytes) // Open's reader repeats its error to the next read.
	if bytes.ContainsRune(head, '\r') && !bytes.ContainsRune(head, '\n') {
		// Excel's "CSV (Macintosh)" ends its lines so.
		text = bufio.NewReaderSize(transform.NewReader(text, runes.Map(returnToNewline)), headBytes)
		head, _ = text.Peek(headBytes)
	}
	above, comma := findHeader(string(head), landmarks)
	_, _ = text.Discard(len(above)) // It is buffered.
	// Empty lines stand in for what is above the header, so that errors give the file's own line numbers.
	blanks := strings.NewReader(strings.Repeat("\n", strings.Count(above, "\n")))
	t := &table{Closer: file, path: path, reader: newCSVReader(io.MultiReader(blanks, text), comma)}
	if !t.next() {
		_ = file.Close() // It was only read.
		if t.err == nil {
			t.err = fmt.Errorf("%s is empty; it should be CSV, with the columns' names in its first line", path)
		}
		return nil, t.err
	}
	t.headerLine, _ = t.reader.FieldPos(0)
	for i := range t.row {
		t.header = append(t.header, t.text(i))
	}
	return t, nil
}

func returnToNewline(r rune) rune {
	if r == '\r' {
		return '\n'
	}
	return r
}

func newCSVReader(text io.Reader, comma rune) *csv.Reader {
	r := csv.NewReader(text)
	// Trimming would swallow an empty cell between two tabs.
	r.Comma, r.ReuseRecord, r.TrimLeadingSpace, r.FieldsPerRecord = comma, true, comma != '\t', -1
	return r
}

// findHeader returns the lines above the header, such as a title, and the separator that splits it into most columns.
func findHeader(head string, landmarks []string) (above string, comma rune) {
	offset := 0
	for line := range strings.Lines(head) {
		cells, separator := splitWidest(line)
		for _, name := range landmarks {
			if slices.ContainsFunc(cells, titled(name)) {
				return head[:offset], separator
			}
		}
		offset += len(line)
	}
	_, comma = splitWidest(head)
	return "", comma
}

// splitWidest splits the first row of text.
func splitWidest(text string) (cells []string, comma rune) {
	comma = ','
	for _, separator := range ",;\t" {
		if row, err := newCSVReader(strings.NewReader(text), separator).Read(); err == nil && len(row) > len(cells) {
			cells, comma = row, separator
		}
	}
	return cells, comma
}

// titled takes "Run ID" for run_id.
func titled(name string) func(string) bool {
	return func(title string) bool { return strings.EqualFold(strings.Join(strings.Fields(title), "_"), name) }
}

// next moves to the next row, and reports whether there is one.
func (t *table) next() bool {
	if t.err != nil {
		return false
	}
	row, err := t.reader.Read()
	// Spreadsheets save an empty row as its separators.
	for err == nil && !slices.ContainsFunc(row, func(cell string) bool { return strings.TrimSpace(cell) != "" }) {
		row, err = t.reader.Read()
	}
	switch syntax, isSyntax := errors.AsType[*csv.ParseError](err); {
	case err == nil && (t.header == nil || len(row) == len(t.header)):
		t.row = row
		return true
	case err == nil:
		line, _ := t.reader.FieldPos(0)
		t.err = fmt.Errorf("%s:%d: this row has %s, and the header %d; mend or remove the row",
			t.path, line, units.Count(len(row), "column"), len(t.header))
	case isSyntax:
		t.err = fmt.Errorf("%s:%d:%d: %w; check that the file is CSV", t.path, syntax.Line, syntax.Column, syntax.Err)
	case !errors.Is(err, io.EOF):
		t.err = unreadable(t.path, err)
	}
	return false
}

// optional returns the index of the column with this name in any case, or -1.
func (t *table) optional(name string) int {
	i := slices.IndexFunc(t.header, titled(name))
	if slices.ContainsFunc(t.header[i+1:], titled(name)) && t.err == nil {
		t.err = fmt.Errorf("%s:%d: there are two columns %.40q; rename or remove one", t.path, t.headerLine, name)
	}
	return i
}

// column is optional for a column that must be there.
func (t *table) column(name string) int {
	i := t.optional(name)
	if i < 0 && t.err == nil {
		t.err = fmt.Errorf("%s:%d: there is no column %.40q; %.300s", t.path, t.headerLine, name, suggest.Hint(name, "columns", t.header))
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
