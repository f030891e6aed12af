package units

import (
	"strings"
	"testing"
	"time"
	_ "time/tzdata"
)

func TestHours(t *testing.T) {
	hours, err := ParseHours("19:00-8:00, 12pm - 1:00 PM")
	if err != nil || hours.String() != "19:00-08:00,12:00-13:00" {
		t.Fatal(hours, err)
	}
	for at, want := range map[string]bool{
		"18:59": false, "19:00": true, "00:00": true, "07:59": true, "08:00": false, "12:30": true, "13:00": false,
	} {
		if clock, _ := time.Parse("15:04", at); hours.Include(clock) != want {
			t.Errorf("at %s: want %v", at, want)
		}
	}
	if day, err := ParseHours("00:00-24:00"); err != nil || !day.Include(time.Date(2030, 1, 1, 23, 59, 59, 0, time.UTC)) {
		t.Error(day, err)
	}
	for _, bad := range []string{"19:00", "7-8am", "13pm-8am", "25:00-08:00", "24:00-08:00", "08:60-09:00", "08:00-08:00",
		"19:00-08:00,", strings.Repeat("01:00-02:00,", 12) + "03:00-04:00"} {
		if _, err := ParseHours(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestHoursComeOnceWhenTheClockGoesBack(t *testing.T) {
	for zone, date := range map[string]string{"America/New_York": "2030-11-02", "Australia/Lord_Howe": "2030-04-06"} {
		in, err := time.LoadLocation(zone)
		if err != nil {
			t.Fatal(err)
		}
		noon, _ := time.ParseInLocation(time.DateTime, date+" 12:00:00", in)
		for _, text := range []string{"01:35-01:45", "19:00-01:45", "01:45-08:00", "19:00-02:00", "02:00-03:00"} {
			hours, _ := ParseHours(text)
			changes := 0
			for at := noon; at.Before(noon.Add(day)); at = at.Add(time.Minute) {
				if hours.Include(at) != hours.Include(at.Add(time.Minute)) {
					changes++
				}
			}
			if changes != 2 {
				t.Errorf("in %s, %s begins or ends %d times in one night", zone, text, changes)
			}
		}
	}
}
