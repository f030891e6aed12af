//go:build linux

package enforce

import (
	"fmt"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
)

func TestWhoPaysForAShortageOfDisk(t *testing.T) {
	used := func(kind Kind, user string, mib uint64, directories ...string) Charge {
		return Charge{Kind: kind, User: user, Bytes: mib * units.MiB, Directories: directories}
	}
	unused := func(kind Kind, user string, mib uint64) Charge {
		return Charge{Kind: kind, User: user, Bytes: mib * units.MiB, Delete: func() bool { return true }}
	}
	booked := used(Directory, "bob", 70, "b")
	booked.Booked = booked.Bytes
	bobs, anns := used(Directory, "bob", 30, "b"), used(Directory, "ann", 20, "a")
	stoppedFor := func(ago time.Duration) map[string]time.Duration { return map[string]time.Duration{"old": ago} }
	for name, c := range map[string]struct {
		charges []Charge
		stopped map[string]time.Duration
		floor   bool
		want    string
	}{
		"a cache before work": {
			charges: []Charge{bobs, anns, unused(Cache, "", 60), unused(Cache, "", 5)}, want: "delete [60] stop [] hold []"},
		"the user, not the largest directory": {
			charges: []Charge{bobs, anns, used(Home, "ann", 60, "a")}, want: "delete [] stop [60] hold [ann]"},
		"the idle HOME of the user at fault alone": {
			charges: []Charge{unused(Home, "bob", 30), used(Directory, "ann", 60, "a"), unused(Home, "ann", 20)},
			want:    "delete [20] stop [] hold []"},
		"what is booked is not held against anyone": {
			charges: []Charge{booked, used(Directory, "ann", 40, "a")}, want: "delete [] stop [40] hold [ann]"},
		"nothing more while a guest is leaving": {
			charges: []Charge{bobs, anns, used(Directory, "ann", 90, "old")}, stopped: stoppedFor(time.Second),
			want: "delete [] stop [] hold [ann]"},
		"only its own user for one that cannot leave": {
			charges: []Charge{bobs, anns, used(Directory, "ann", 90, "old")}, stopped: stoppedFor(time.Hour),
			want: "delete [] stop [20] hold [ann]"},
		"nobody within an equal share": {
			charges: []Charge{bobs, used(Directory, "ann", 200, "paused")}, want: "delete [] stop [] hold [ann]"},
		"an orphan past the cap": {
			charges: []Charge{bobs, unused(Orphan, "ann", 90)}, want: "delete [90] stop [] hold []"},
		"no orphan for the floor": {
			charges: []Charge{bobs, unused(Orphan, "ann", 90)}, floor: true, want: "delete [] stop [] hold [ann]"},
	} {
		s := shortage{
			need: int64(sum(c.charges)) - 100*units.MiB, pastCap: !c.floor, running: fleet.Set{}, stopped: c.stopped,
		}
		s.running.Add("a")
		s.running.Add("b")
		sizes := func(charges []Charge) (mib []uint64) {
			for _, c := range charges {
				mib = append(mib, c.Bytes/units.MiB)
			}
			return mib
		}
		r := s.plan(c.charges)
		if got := fmt.Sprintf("delete %v stop %v hold %v",
			sizes(r.delete), sizes(r.stop), r.atFault.Sorted()); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
