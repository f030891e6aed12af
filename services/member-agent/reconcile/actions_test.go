package reconcile

import (
	"testing"
	"time"
)

func TestSnapshotsKeepToAFiftiethOfTheTime(t *testing.T) {
	const s, m = time.Second, time.Minute
	for _, c := range []struct {
		every, pause time.Duration
		incomplete   bool
		want         time.Duration
	}{
		{10 * m, s, false, 10 * m},
		{10 * m, m, false, 49 * m},
		{10 * m, 0, true, 30 * s},
		{10 * m, 2 * s, true, 98 * s},
		{m, 10 * s, false, m},
		{5 * m, 2 * s, true, 98 * s},
	} {
		if got := nextSnapshot(c.every, c.pause, c.incomplete); got != c.want {
			t.Errorf("%+v: the next is due after %s", c, got)
		}
	}
}
