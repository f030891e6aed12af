package forecast

import (
	"reflect"
	"slices"
	"testing"
	"time"
)

func TestDecide(t *testing.T) {
	now := at("12:00:00")
	old, older := Runner{"old", Idle, at("11:55:00")}, Runner{"older", Idle, at("11:00:00")}
	young, younger := Runner{"young", Idle, at("11:55:00.001")}, Runner{"younger", Idle, at("11:59:00")}
	busy, starting, waiting := Runner{Name: "busy", State: Busy}, Runner{Name: "starting", State: Starting},
		Runner{Name: "waiting"}
	for name, c := range map[string]struct {
		demand Demand
		want   Decision
	}{
		"a runner for each job, and the target besides": {Demand{Queued: 2, Target: 3, Max: 9},
			Decision{Start: 5, StartWanted: 2}},
		"all but busy runners count towards jobs": {
			Demand{Queued: 4, Max: 9, Runners: []Runner{busy, waiting, starting, old}},
			Decision{Start: 1, StartWanted: 1, Wanted: []string{"old", "starting", "waiting"}},
		},
		"max counts busy runners, and jobs come first": {Demand{Queued: 2, Target: 3, Max: 4, Runners: []Runner{busy}},
			Decision{Start: 3, StartWanted: 2}},
		"a held pool starts none and keeps its own": {Demand{Queued: 3, Max: 9, Held: true, Runners: []Runner{old}},
			Decision{Wanted: []string{"old"}}},
		"a spare runner stops at exactly 300 s": {
			Demand{Max: 9, Runners: []Runner{old, young, younger}},
			Decision{Stop: []string{"old"}, Next: now.Add(time.Millisecond)},
		},
		"the longest idle is the spare one": {Demand{Target: 1, Max: 9, Runners: []Runner{old, older}},
			Decision{Stop: []string{"older"}}},
		"a queued job keeps an idle runner": {Demand{Queued: 1, Target: 1, Max: 9, Runners: []Runner{old, older}},
			Decision{Wanted: []string{"old"}}},
		"a ready runner outranks a starting one": {Demand{Target: 1, Max: 9, Runners: []Runner{starting, older}}, Decision{}},
		"a spare one without room goes at once": {Demand{Max: 9, Runners: []Runner{starting, waiting}},
			Decision{Stop: []string{"waiting"}}},
		"a lowered max never stops a busy one": {Demand{Queued: 1, Target: 2, Runners: []Runner{busy, old}},
			Decision{Stop: []string{"old"}}},
	} {
		for range 2 {
			before := slices.Clone(c.demand.Runners)
			if got := Decide(c.demand, now); !reflect.DeepEqual(got, c.want) || !slices.Equal(before, c.demand.Runners) {
				t.Errorf("%s: got %+v from %v, want %+v from %v", name, got, c.demand.Runners, c.want, before)
			}
			slices.Reverse(c.demand.Runners)
		}
	}
}
