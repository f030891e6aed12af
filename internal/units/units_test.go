package units

import (
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]uint64{
		"512MiB": 512 << 20, "512mib": 512 << 20, "8GB": 8e9, "8gb": 8e9, "8G": 8 << 30, "8g": 8 << 30, "100M": 100 << 20,
		"1.5 GiB": 3 << 29, "2Gi": 2 << 30,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("%s: got %d, %v; want %d", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"512": "no unit", "100m": "ambiguous", "1,5GB": "not a size", "-1GB": "not a size", "": "not a size",
		"3 bananas": "unknown unit", "99999TB": "too large",
	} {
		if _, err := ParseSize(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90s": 90 * time.Second, "2h30m": 150 * time.Minute, "3d": 72 * time.Hour, "1.5S": 1500 * time.Millisecond,
		"100ms": 100 * time.Millisecond, "0": 0, "1h 5m": 65 * time.Minute,
		"30min": 30 * time.Minute, "2 hours": 2 * time.Hour, "1hr30mins": 90 * time.Minute, "10secs": 10 * time.Second,
		"1 week": 7 * day, "2:00:00": 2 * time.Hour, "00:90:05": 5405 * time.Second, "120:00:00": 5 * day,
		"1-12": 36 * time.Hour, "0-1:30": 90 * time.Minute, "2-00:00:01": 2*day + time.Second,
	} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("%s: got %v, %v; want %v", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "not a duration", "-5s": "not a duration", "soon": "not a duration", "1,5h": "not a duration",
		"1:2:3:4": "not a duration", "2030-01-31": "not a duration", "30": "30s, 30m or 30h", "1h30": "unit after 30",
		"2:30": "2m30s or 2h30m", "5 months": `unit "months"`, "99999999d": "too long", "99999-00": "too long",
	} {
		if got, err := ParseDuration(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, %v; want %q", text, got, err, want)
		}
	}
}

func TestWhatIsWrittenReadsBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		d := time.Duration(rapid.Int64Range(0, 1e10).Draw(t, "ms")) * time.Millisecond
		if got, err := ParseDuration(Duration(d)); got != d || err != nil {
			t.Fatalf("%v was written %s and read as %v, %v", d, Duration(d), got, err)
		}
		cpus := slices.Sorted(slices.Values(rapid.SliceOfNDistinct(rapid.IntRange(0, 20), 1, 12, rapid.ID).Draw(t, "cpus")))
		if got, err := ParseCPUs(CPUs(cpus)); !slices.Equal(got, cpus) || err != nil {
			t.Fatalf("%v was written %s and read as %v, %v", cpus, CPUs(cpus), got, err)
		}
	})
}
