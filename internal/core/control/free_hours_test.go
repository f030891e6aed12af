package control

import (
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// skipTo lets a long time go by, in which nothing changes.
func (w *world) skipTo(elapsed time.Duration) {
	w.now = Clock{Elapsed: elapsed, Wall: w.now.Wall.Add(elapsed - w.now.Elapsed)}
	w.pass(2 * time.Second)
}

func TestLongWorkAvoidsTheMemberWhoseOwnerIsDueEvenUnderANewLeader(t *testing.T) {
	const day = 24 * time.Hour
	l := newLab(t, "m1", "m2")
	for date := range 3 {
		l.members["m1"].withheld = "is reclaimed"
		l.skipTo(time.Duration(date)*day + 9*time.Hour)
		l.members["m1"].withheld = ""
		l.skipTo(time.Duration(date)*day + 17*time.Hour)
	}
	l.skipTo(3*day + 6*time.Hour)
	l.takeOver()
	l.pass(2 * time.Second)

	l.submit("name: short, time: 1h")
	l.has(l.why("short"), "placed on m1")
	l.end(exit(0), all)
	l.end(nil, all)
	l.submit("name: long, time: 6h")
	l.has(l.why("long"), "placed on m2: its owner is less likely to want it back within 6h: 0%, against", "% on m1")
	l.end(exit(0), all)
	l.end(nil, all)
	l.start("name: web")
	l.has(l.why("web"), "placed on m2: its owner is less likely to want it back within 8h")

	l.submit("name: pinned, time: 6h, pin: m1")
	l.has(l.why("pinned"), "the chance that the owner of m1 wants it back within 6h is")
	l.end(exit(0), all)
	l.end(nil, all)
	l.do(&pb.SetRequest{Values: map[string]string{"free_hours": "false"}})
	l.submit("name: again, time: 6h")
	l.has(l.why("again"), "placed on m1")
}
