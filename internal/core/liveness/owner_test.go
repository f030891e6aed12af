package liveness

import (
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestOwnerPolicy(t *testing.T) {
	samples := map[rune]*pb.Sample{
		'H': {CpuOwner: 0.75}, 'P': {CpuOwner: 0.3, OwnerPressure: new(0.3)},
		'w': {CpuOwner: 0.65}, 'p': {OwnerPressure: new(0.2)}, // Neither hot nor cool.
		'.': {CpuOwner: 0.55}, 'g': {CpuGuests: 1, CpuPressure: new(1.0), OwnerPressure: new(0.0)},
	}
	for seconds, want := range map[string]string{
		"HHHHHHH":               "______B",
		"PHPHPHP":               "______B",
		"HHHHHHwHHHHHHH":        "_____________B",
		"gggggggggg":            "__________",
		"HHHHHHHwwwwwwwppppppp": "______BBBBBBBBBBBBBBB",
		"HHHHHHH...w.......":    "______BBBBBBBBBBB_",
	} {
		var watch ownerWatch
		busy, got := false, ""
		for i, kind := range seconds {
			busy = watch.observe(busy, samples[kind], fleet.DefaultSettings(), time.Duration(i)*time.Second)
			got += map[bool]string{false: "_", true: "B"}[busy]
		}
		if got != want {
			t.Errorf("%s gave\n%s, want\n%s", seconds, got, want)
		}
	}
}
