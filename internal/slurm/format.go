package slurm

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/units"
)

// field is a column of squeue or sinfo.
type field[Row any] struct {
	title string
	value func(Row) string
}

func constant[Row any](text string) func(Row) string { return func(Row) string { return text } }

var specifier = regexp.MustCompile(`%(\.?)(\d{0,3})(.?)`)

// tabulate prints rows by a format such as "%.18i %9P", in which a dot sets a column to the right.
func tabulate[Row any](s *session, format string, fields map[string]field[Row], rows []Row, noHeader bool) error {
	for _, parts := range specifier.FindAllStringSubmatch(format, -1) {
		if _, known := fields[parts[3]]; !known {
			return fmt.Errorf("the format %s is not supported; these letters are: %s", parts[0],
				strings.Join(slices.Sorted(maps.Keys(fields)), " "))
		}
	}
	line := func(text func(field[Row]) string) string {
		return specifier.ReplaceAllStringFunc(format, func(match string) string {
			parts := specifier.FindStringSubmatch(match)
			width, _ := strconv.Atoi(parts[2]) // There may be none.
			return fit(text(fields[parts[3]]), width, parts[1] != "")
		})
	}
	var lines []string
	if !noHeader {
		lines = append(lines, line(func(f field[Row]) string { return f.title }))
	}
	for _, r := range rows {
		lines = append(lines, line(func(f field[Row]) string { return f.value(r) }))
	}
	return s.print(lines...)
}

// fit cuts or pads text to a width, unless that is zero.
func fit(text string, width int, right bool) string {
	switch {
	case width == 0:
		return text
	case right:
		return fmt.Sprintf("%*.*s", width, width, text)
	}
	return fmt.Sprintf("%-*.*s", width, width, text)
}

// longTime writes [D-]HH:MM:SS.
func longTime(d time.Duration) string {
	seconds := int64(d.Seconds())
	text := fmt.Sprintf("%02d:%02d:%02d", seconds/3600%24, seconds/60%60, seconds%60)
	if days := seconds / (24 * 3600); days > 0 {
		return fmt.Sprint(days, "-", text)
	}
	return text
}

// shortTime leaves out hours that are zero, and a leading zero.
func shortTime(d time.Duration) string {
	return strings.TrimPrefix(strings.TrimPrefix(longTime(d), "00:"), "0")
}

func limitText(limit time.Duration, write func(time.Duration) string) string {
	if limit == 0 {
		return "UNLIMITED"
	}
	return write(limit)
}

const dateLayout = "2006-01-02T15:04:05"

func date(at *timestamppb.Timestamp, unknown string) string {
	if at == nil {
		return unknown
	}
	return at.AsTime().Local().Format(dateLayout)
}

// memory uses the largest unit that leaves a whole number.
func memory(bytes uint64) string {
	n, unit := bytes/units.MiB, 0
	for ; n >= 1024 && n%1024 == 0 && unit < 2; n /= 1024 {
		unit++
	}
	if n == 0 {
		return "0"
	}
	return fmt.Sprint(n, "MGT"[unit:unit+1])
}
