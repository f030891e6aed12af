package sim

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
)

// table reads a CSV file with a header, a row at a time. As with bufio.Scanner, the first error
// sticks and ends the reading, so a caller checks err once, after its loop.
type table struct {
	path        string
	reader      *csv.Reader
	header, row []string
	headerLine  int
	err         error
}

// openTable reads the header, whose first separator is that of every row.
func openTable(path string) (*table, error) {
	text, err := readText(path, maxInputBytes)
	if err != nil {
		return nil, err
	}
	r := csv.NewReader(strings.NewReader(text))
	if i := strings.IndexAny(text, ",;\t"); i >= 0 {
		r.Comma = rune(text[i])
	}
	// Trimming would swallow an empty cell between two tabs.
	r.ReuseRecord, r.TrimLeadingSpace, r.FieldsPerRecord = true, r.Comma != '\t', -1
	t := &table{path: path, reader: r}
	if !t.next() {
		return nil, cmp.Or(t.err, fmt.Errorf("%s is empty; it should be CSV, with the columns' names in its first line",
			path))
	}
	t.headerLine, _ = r.FieldPos(0)
	for i := range t.row {
		t.header = append(t.header, t.text(i))
	}
	return t, nil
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
		hint := suggest.Hint(name, "columns", t.header)
		if suggest.Nearest(name, t.header) == "" {
			hint = "the first line must be the header; " + hint
		}
		t.err = fmt.Errorf("%s:%d: there is no column %.40q; %.300s", t.path, t.headerLine, name, hint)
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
		t.fail(column, "%.40q is not a number from 0 to %s; mend or remove the row",
			t.text(column), strconv.FormatFloat(most, 'f', -1, 64))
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
