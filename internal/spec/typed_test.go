package spec

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"
)

func TestMoments(t *testing.T) {
	now := time.Date(2030, 1, 31, 15, 0, 0, 0, time.Local)
	for text, want := range map[string]time.Duration{
		"19:00": 4 * time.Hour, "19:00:30": 4*time.Hour + 30*time.Second, "7 PM": 4 * time.Hour, "noon": 21 * time.Hour,
		"tomorrow": 9 * time.Hour, "now": 0, "now+1hour": time.Hour, "+2:00:00": 2 * time.Hour, "90min": 90 * time.Minute,
		"2030/02/01": 9 * time.Hour, "2030-01-31 16:00": time.Hour,
		"fri 18:00": 27 * time.Hour, "Thursday 4pm": time.Hour, "thu noon": 165 * time.Hour, "sat": 33 * time.Hour,
		"tomorrow 16:00": 25 * time.Hour,
	} {
		if at, err := momentAfter(now, text); err != nil || at.AsTime().Sub(now) != want {
			t.Errorf("%q is %v, %v; want %v from now", text, at.AsTime(), err, want)
		}
	}
	for _, text := range []string{"25:00:00", "12-24", "now+60", "+2:00", "soon", "fri 25:00", "frid 18:00"} {
		if at, err := momentAfter(now, text); err == nil {
			t.Errorf("%q was read as %v", text, at.AsTime())
		}
	}
}

// Memory stands in for time here, since it does not depend on how busy the machine is.
func TestALongListCostsNoMoreThanItsLength(t *testing.T) {
	for _, form := range [][3]string{{"each: [", "v%d, ", "]"}, {"each:\n", "- v%d\n", ""}, {"array: [", "%d0,", "]"}} {
		cost := func(n int) uint64 {
			var text strings.Builder
			for i := range n {
				fmt.Fprintf(&text, form[1], i+1)
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			if _, err := Parse("f", []byte("kind: task\ncommand: [x]\n"+form[0]+text.String()+form[2])); err != nil {
				t.Fatal(err)
			}
			runtime.ReadMemStats(&after)
			return after.TotalAlloc - before.TotalAlloc
		}
		if short, long := cost(2000), cost(8000); long > 6*short {
			t.Errorf("%q: four times the length takes %d times the memory", form, long/short)
		}
	}
}
