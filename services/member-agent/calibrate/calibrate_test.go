//go:build linux

package calibrate

import "testing"

func TestCoresGetAFigure(t *testing.T) {
	speed := Cores()
	if t.Logf("%s: %d", Processor(), speed); speed == 0 {
		t.Error("the cores were not measured")
	}
}
