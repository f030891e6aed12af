// Package trials lays a step's subtasks out as the table that the command and the dashboard both show.
package trials

import (
	"cmp"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Table has a row for each trial: its index, values, state, time, member and metrics.
type Table struct {
	Columns []string
	Rows    [][]Cell
}

// Cell is empty where a trial has nothing to show.
type Cell struct {
	// Text is exact, and Shown is for people.
	Text, Shown string
}

// TimeColumn holds milliseconds.
const TimeColumn = "run_ms"

// maxMetricColumns bounds a table whose trials each write keys of their own.
const maxMetricColumns = 200

// State is the word for a trial's state, as tables give it.
func State(state pb.SubtaskState) string {
	ended := map[pb.SubtaskState]string{fleet.SubSucceed: "ok", fleet.SubFailed: "error", fleet.SubCanceled: "cancelled"}
	return cmp.Or(ended[state], fleet.Word(state))
}

// New lays trials out. A key that another column has already is given the prefix "values." or "metrics.".
func New(trials *client.Trials) *Table {
	own := []string{"index", "state", TimeColumn, "member"}
	t := &Table{Columns: []string{"index"}}
	add := func(prefix, key string) {
		for slices.Contains(own, key) || slices.Contains(t.Columns, key) {
			key = prefix + key
		}
		t.Columns = append(t.Columns, key)
	}
	for _, key := range trials.Keys {
		add("values.", key)
	}
	t.Columns = append(t.Columns, own[1:]...)
	columnOf := map[string]int{}
	for _, trial := range trials.Rows {
		for _, m := range trial.Result.GetMetrics().GetValues() {
			if columnOf[m.GetKey()] == 0 && len(columnOf) < maxMetricColumns {
				columnOf[m.GetKey()] = len(t.Columns)
				add("metrics.", m.GetKey())
			}
		}
	}
	for _, trial := range trials.Rows {
		row := ownCells(trial)
		row = append(row, make([]Cell, len(columnOf))...)
		for _, m := range trial.Result.GetMetrics().GetValues() {
			if column := columnOf[m.GetKey()]; column > 0 {
				row[column] = metricCell(m.GetJson())
			}
		}
		t.Rows = append(t.Rows, row)
	}
	return t
}

func plain(text string) Cell { return Cell{text, text} }

func ownCells(trial client.Trial) []Cell {
	row := []Cell{plain(fmt.Sprint(trial.Index))}
	for _, value := range trial.Values {
		row = append(row, plain(value))
	}
	var ran Cell
	if over := trial.Result.GetConsumed().GetOver(); over != nil {
		ran = Cell{fmt.Sprint(over.AsDuration().Milliseconds()), words.RunTime(over.AsDuration())}
	}
	return append(row, Cell{fleet.Word(trial.State), State(trial.State)}, ran, plain(trial.Member))
}

func metricCell(text string) Cell {
	var quoted string
	if json.Unmarshal([]byte(text), &quoted) == nil {
		return plain(quoted)
	}
	// Python writes seventeen digits, which hide the few that differ.
	if n, ok := number(text); ok && strings.Contains(text, ".") && len(text) > 10 {
		return Cell{text, strconv.FormatFloat(n, 'g', 6, 64)}
	}
	return plain(text)
}

var decimal = regexp.MustCompile(`^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$`)

func number(text string) (float64, bool) {
	n, err := strconv.ParseFloat(text, 64)
	return n, err == nil && decimal.MatchString(text)
}

// Sort orders the rows by a column, or with a - before it from the top down. Numbers come first either way, then text,
// then what is empty.
func (t *Table) Sort(by string) error {
	name, falling := by, false
	if !slices.Contains(t.Columns, by) {
		name, falling = strings.CutPrefix(by, "-")
	}
	column := slices.Index(t.Columns, name)
	if column < 0 && name == "time" {
		column = slices.Index(t.Columns, TimeColumn)
	}
	if column < 0 {
		return fmt.Errorf("there is no column %.80q; %s (metrics come from each trial's metrics.json)",
			name, suggest.Hint(name, "columns", t.Columns))
	}
	type keyed struct {
		row    []Cell
		kind   int
		number float64
	}
	rows := make([]keyed, len(t.Rows))
	for i, row := range t.Rows {
		switch n, ok := number(row[column].Text); {
		case ok:
			rows[i] = keyed{row, 0, n}
		case row[column].Text != "":
			rows[i] = keyed{row, 1, 0}
		default:
			rows[i] = keyed{row, 2, 0}
		}
	}
	slices.SortStableFunc(rows, func(a, b keyed) int {
		order := cmp.Or(cmp.Compare(a.number, b.number), cmp.Compare(a.row[column].Text, b.row[column].Text))
		if falling {
			order = -order
		}
		return cmp.Or(cmp.Compare(a.kind, b.kind), order)
	})
	for i, row := range rows {
		t.Rows[i] = row.row
	}
	return nil
}

// WriteCSV puts an apostrophe before text that a spreadsheet would run as a formula.
func (t *Table) WriteCSV(w io.Writer) error {
	records := [][]string{slices.Clone(t.Columns)}
	for _, row := range t.Rows {
		record := make([]string, len(row))
		for i, cell := range row {
			record[i] = cell.Text
		}
		records = append(records, record)
	}
	for _, record := range records {
		for i, text := range record {
			if formula.MatchString(text) && !decimal.MatchString(text) && text != "-Infinity" {
				record[i] = "'" + text
			}
		}
	}
	return csv.NewWriter(w).WriteAll(records)
}

var formula = regexp.MustCompile(`^\s*[-+=@]|^[\t\r]`)
