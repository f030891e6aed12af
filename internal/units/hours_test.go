package units

import (
	"strings"
	"testing"
	"time"
)

func TestHours(t *testing.T) {
	hours, err := ParseHours("19:00-8:00, 12:00-13:00")
	if err != nil || hours.String() != "19:00-08:00,12:00-13:00" {
		t.Fatal(hours, err)
	}
	for at, want := range map[string]bool{"18:59": false, "19:00": true, "00:00": true, "07:59": true, "08:00": false, "12:30": true, "13:00": false} {
		if clock, _ := time.Parse("15:04", at); hours.Include(clock) != want {
			t.Errorf("at %s: want %v", at, want)
		}
	}
	if day, err := ParseHours("00:00-24:00"); err != nil || !day.Include(time.Date(2030, 1, 1, 23, 59, 59, 0, time.UTC)) {
		t.Error(day, err)
	}
	for _, bad := range []string{"19:00", "7pm-8am", "25:00-08:00", "24:00-08:00", "08:60-09:00", "08:00-08:00", "19:00-08:00,", strings.Repeat("01:00-02:00,", 12) + "03:00-04:00"} {
		if _, err := ParseHours(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}
