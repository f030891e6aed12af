package units

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	minutesInDay = 24 * 60
	maxRanges    = 12
)

// Hours are ranges of the day in minutes, each without its end. One that ends before it starts crosses midnight.
type Hours [][2]int

// ParseHours reads ranges such as 19:00-08:00,12:00-13:00. "" gives none.
func ParseHours(text string) (hours Hours, err error) {
	if text == "" {
		return nil, nil
	}
	for part := range strings.SplitSeq(text, ",") {
		first, last, _ := strings.Cut(strings.ReplaceAll(part, "–", "-"), "-")
		from, to := minuteOfDay(first), minuteOfDay(last)
		switch {
		case from < 0 || to < 0 || from == minutesInDay:
			return nil, fmt.Errorf("%.80q is not a range of times of day; "+
				"write one such as 19:00-08:00 or 7pm-8am, with commas between several", part)
		case from == to:
			return nil, fmt.Errorf("%.80q ends as it starts; for the whole day write 00:00-24:00", part)
		case len(hours) == maxRanges:
			return nil, fmt.Errorf("there are more than %d ranges; join some", maxRanges)
		}
		hours = append(hours, [2]int{from, to})
	}
	return hours, nil
}

func minuteOfDay(text string) int {
	if text = strings.TrimSpace(text); text == "24:00" {
		return minutesInDay
	}
	if t, ok := ParseClock(text); ok && t.Second() == 0 {
		return t.Hour()*60 + t.Minute()
	}
	return -1
}

// ParseClock reads a time of day such as 19:00, 19:00:30 or 7pm.
func ParseClock(text string) (clock time.Time, ok bool) {
	for _, layout := range []string{"15:04", time.TimeOnly, "3pm", "3:04pm"} {
		if clock, err := time.Parse(layout, strings.ToLower(strings.ReplaceAll(text, " ", ""))); err == nil {
			return clock, true
		}
	}
	return time.Time{}, false
}

// Include goes by the clock on the wall in t's zone. No ranges include every time.
func (h Hours) Include(t time.Time) bool {
	t = withoutRepeats(t)
	minute := t.Hour()*60 + t.Minute()
	return len(h) == 0 || slices.ContainsFunc(h, func(r [2]int) bool {
		if r[0] < r[1] {
			return r[0] <= minute && minute < r[1]
		}
		return r[0] <= minute || minute < r[1]
	})
}

// withoutRepeats holds the clock still while it repeats an hour at the end of daylight saving,
// so that no range begins or ends twice.
func withoutRepeats(t time.Time) time.Time {
	changed, _ := t.ZoneBounds()
	last := changed.Add(-time.Second)
	_, before := last.Zone()
	_, after := t.Zone()
	if !changed.IsZero() && t.Sub(changed) < time.Duration(before-after)*time.Second {
		return last
	}
	return t
}

func (h Hours) String() string {
	var parts []string
	for _, r := range h {
		parts = append(parts, fmt.Sprintf("%02d:%02d-%02d:%02d", r[0]/60, r[0]%60, r[1]/60, r[1]%60))
	}
	return strings.Join(parts, ",")
}
