package sim

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// maxUnixSeconds is in the year 2096, which is low enough to catch milliseconds.
const maxUnixSeconds = 4e9

var (
	// A short number with a fraction is more likely a spreadsheet's count of days than a time in January 1970.
	unixSeconds = regexp.MustCompile(`^(\d+(\.0+)?|\d{7,}\.\d+)$`)
	// 1.75701E+09 has lost its last digits, which would merge runs and times.
	rounded = regexp.MustCompile(`^[\d.,]+[eE]\+?\d+$`)
)

// id returns a cell that must be a whole number with all its digits.
func (t *table) id(column int) int64 {
	digits, fraction, _ := strings.Cut(t.text(column), ".")
	n, err := strconv.ParseInt(digits, 10, 64)
	// A column with gaps comes out of a data frame as 12.0, but 12.000 may be twelve thousand.
	if err != nil || n < 0 || fraction != "" && fraction != "0" && fraction != "00" {
		t.unlike(column, "a whole number; write it in digits alone")
	}
	return n
}

// time returns a cell in Unix seconds or RFC 3339, where a space may stand for the T and no zone means UTC.
func (t *table) time(column int) time.Time {
	text := t.text(column)
	if n, err := strconv.ParseFloat(text, 64); err == nil && unixSeconds.MatchString(text) {
		if n > maxUnixSeconds {
			t.fail(column, "%.40q in Unix seconds is after 2096; if it is in milliseconds, divide it by 1000", text)
			return time.Time{}
		}
		return time.UnixMilli(int64(math.Round(n * 1000))).UTC()
	}
	for _, zone := range []string{"", "Z"} {
		if at, err := time.Parse(time.RFC3339, strings.Replace(text, " ", "T", 1)+zone); err == nil && at.Unix() >= 0 {
			return at.UTC()
		}
	}
	t.unlike(column, "a time; write Unix seconds in digits alone, or as in 2025-09-04T17:25:47Z")
	return time.Time{}
}

func (t *table) unlike(column int, wanted string) {
	if text := t.text(column); rounded.MatchString(text) {
		t.fail(column, "%.40q may have been rounded by a spreadsheet; export the column again with all its digits", text)
	} else {
		t.fail(column, "%.40q is not %s", text, wanted)
	}
}
