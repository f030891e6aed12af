package gpu_test

import (
	"math"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/gputest"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

func only(pid int) func(int) bool { return func(other int) bool { return other == pid } }

func TestSharesOfTheRecording(t *testing.T) {
	phases := []struct {
		from, to     float64
		guest, owner [2]float64
	}{
		{3.3, 4.8, [2]float64{0.9, 1}, [2]float64{0, 0}},
		{7.9, 12.8, [2]float64{0.2, 0.7}, [2]float64{0.25, 0.8}},
		{15.8, 25.1, [2]float64{0, 0}, [2]float64{0.9, 1}},
		{31, 32, [2]float64{0.9, 1}, [2]float64{0, 0}},
	}
	var shares gpu.Shares
	for _, frame := range gputest.Recording() {
		var r gpu.Reading
		for _, s := range frame.Samples {
			r.Samples = append(r.Samples, gpu.Use{PID: s.PID, Share: float64(s.Percent) / 100})
		}
		shares.Add(frame.At(), r)
		guest, owner := shares.Of(only(gputest.RecordedGuest)), shares.Of(only(gputest.RecordedOwner))
		for _, p := range phases {
			inside := guest >= p.guest[0] && guest <= p.guest[1] && owner >= p.owner[0] && owner <= p.owner[1] &&
				guest+owner >= 0.9
			if frame.Seconds >= p.from && frame.Seconds <= p.to && !inside {
				t.Errorf("at %v s the guest has %.2f and the owner %.2f", frame.Seconds, guest, owner)
			}
		}
	}
}

func TestSharesDoNotDependOnHowOftenTheCardIsRead(t *testing.T) {
	const period = 200 * time.Millisecond
	for _, millis := range []int{20, 100, 150, 250, 1000, 5000} {
		var shares gpu.Shares
		for every, at := time.Duration(millis)*time.Millisecond, time.Hour; at < time.Hour+20*time.Second; at += every {
			var r gpu.Reading
			if at/period != (at-every)/period {
				r.Samples = []gpu.Use{{PID: 1, Share: 0.6}}
			}
			shares.Add(at, r)
		}
		if share := shares.Of(only(1)); math.Abs(share-0.6) > 0.05 {
			t.Errorf("read every %d ms, the share is %.2f", millis, share)
		}
	}
}

func TestSilenceIsNoShare(t *testing.T) {
	var shares gpu.Shares
	busy := gpu.Reading{Samples: []gpu.Use{{PID: 1, Share: 1}}}
	if share := shares.Of(only(1)); share != 0 {
		t.Errorf("before any reading the share is %.2f", share)
	}
	shares.Add(0, busy)
	shares.Add(time.Minute, gpu.Reading{})
	if share := shares.Of(only(1)); share != 0 {
		t.Errorf("after a silence the share is %.2f", share)
	}
	shares.Add(time.Minute+100*time.Millisecond, busy)
	if share := shares.Of(only(1)); share == 0 || share > 0.11 {
		t.Errorf("one sample after a silence makes a share of %.2f", share)
	}
}
