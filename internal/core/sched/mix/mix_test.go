package mix

import (
	"math"
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// crowded has as many requests for twelve cores alone as for a card with three.
func crowded() *Mix {
	m := New()
	m.Observe(&pb.Needs{CpuMillis: 3000, Gpus: 1}, 100)
	m.Observe(&pb.Needs{CpuMillis: 12_000}, 100)
	return m
}

func TestCPUIsShortOnlyWhereItWouldRunOutFirst(t *testing.T) {
	for cores, want := range map[float64]float64{10: 1, 15: 1, 50.0 / 3: 0.5, 20: 0} {
		if got := crowded().Shortage(WholeCard, cores*1000); math.Abs(got-want) > 1e-9 {
			t.Errorf("with %g cores to a card the shortage is %g, want %g", cores, got, want)
		}
	}
	m := New()
	if m.Observe(&pb.Needs{CpuMillis: 12_000}, 100); m.Shortage(WholeCard, 1000) != 0 {
		t.Error("CPU is short for GPU work, of which there is none")
	}
}

func TestCoresThatOnlyGPUWorkCanUseYieldMost(t *testing.T) {
	y := crowded().Yield()
	none, safe, exposed := y.Of(WholeCard, 2000, 0), y.Of(WholeCard, 11_000, 0), y.Of(WholeCard, 12_000, 0)
	if none != 0 || safe < 950 || exposed != 500 {
		t.Errorf("a card yields %g beside 2 cores, %g beside 11 and %g beside 12", none, safe, exposed)
	}
	if one, four := y.Of(8*WholeCard, 128_000, 0), y.Of(32*WholeCard, 512_000, 0); one == 0 || four != 4*one {
		t.Errorf("the largest member yields %g, and one four times its size %g", one, four)
	}
}
