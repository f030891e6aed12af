package units

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	day         = 24 * time.Hour
	maxDuration = 10 * 365 * day
)

var (
	durationUnits = map[string]time.Duration{
		"ms": time.Millisecond, "msec": time.Millisecond, "millisecond": time.Millisecond,
		"s": time.Second, "sec": time.Second, "second": time.Second,
		"m": time.Minute, "min": time.Minute, "minute": time.Minute,
		"h": time.Hour, "hr": time.Hour, "hour": time.Hour,
		"d": day, "day": day, "w": 7 * day, "week": 7 * day,
	}
	// Slurm's forms: D-H, D-H:M, D-H:M:S and H:M:S.
	withDays   = regexp.MustCompile(`^(\d+)-(\d\d?)(?::(\d\d?)(?::(\d\d?))?)?$`)
	threeParts = regexp.MustCompile(`^(\d+):(\d+):(\d\d?)$`)
	twoParts   = regexp.MustCompile(`^(\d+):(\d\d?)$`)
)

// ParseDuration reads a duration such as 90s, 2h30m, 30min, 3d, 2:00:00 or 1-12:00:00.
func ParseDuration(text string) (time.Duration, error) {
	rest := strings.TrimSpace(text)
	if rest == "0" {
		return 0, nil
	} else if m := twoParts.FindStringSubmatch(rest); m != nil {
		return 0,
			fmt.Errorf("%q is minutes and seconds to Slurm, and hours and minutes to others; write %sm%ss or %[2]sh%[3]sm",
				text, m[1], m[2])
	} else if m := threeParts.FindStringSubmatch(rest); m != nil {
		rest = m[1] + "h" + m[2] + "m" + m[3] + "s"
	} else if m := withDays.FindStringSubmatch(rest); m != nil {
		rest = m[1] + "d" + m[2] + "h" + cmp.Or(m[3], "0") + "m" + cmp.Or(m[4], "0") + "s"
	}
	var total float64
	for first := true; first || rest != ""; first = false {
		m := quantity.FindStringSubmatch(rest)
		if m == nil || m[2] == "" && len(m[0]) < len(rest) {
			return 0, fmt.Errorf("%.80q is not a duration; write one such as 90s, 2h30m, 3d or 2:00:00", text)
		}
		name := strings.ToLower(m[2])
		unit := cmp.Or(durationUnits[name], durationUnits[strings.TrimSuffix(name, "s")])
		switch {
		case name == "":
			return 0, fmt.Errorf("%.80q needs a unit after %.80s; write %.80[2]ss, %.80[2]sm or %.80[2]sh", text, m[1])
		case unit == 0:
			return 0, fmt.Errorf("%.80q has the unknown unit %.80q; use ms, s, m, h, d or w", text, m[2])
		}
		n, err := strconv.ParseFloat(m[1], 64)
		if total += n * float64(unit); err != nil || total > float64(maxDuration) {
			return 0, fmt.Errorf("%.80q is too long; the most is %s", text, Duration(maxDuration))
		}
		rest = rest[len(m[0]):]
	}
	return time.Duration(math.Round(total)), nil
}

// Duration writes a duration, to the millisecond, in the form that ParseDuration reads.
func Duration(d time.Duration) string {
	d = d.Round(time.Millisecond)
	if d > 0 && d < time.Second {
		return d.String()
	}
	var text string
	for _, unit := range []string{"d", "h", "m"} {
		if size := durationUnits[unit]; d >= size {
			text += strconv.FormatInt(int64(d/size), 10) + unit
			d %= size
		}
	}
	if d > 0 || text == "" {
		text += strconv.FormatFloat(float64(max(d, 0).Milliseconds())/1000, 'f', -1, 64) + "s"
	}
	return text
}

// Seconds writes a duration rounded to whole seconds.
func Seconds(d time.Duration) string { return Duration(d.Round(time.Second)) }
