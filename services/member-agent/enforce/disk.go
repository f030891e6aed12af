//go:build linux

package enforce

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/sample"
)

const (
	// worthFreeing spares the small things of a user who has large ones.
	worthFreeing = units.MiB
	// leavesWithin is how long a guest that was stopped for disk is expected to take its files elsewhere.
	leavesWithin = time.Minute
)

// Kind is what sort of thing fills the disk.
type Kind int

// The kinds.
const (
	// Directory is a guest's, with its temporary files, dump, copies, output and deleted files.
	Directory Kind = iota
	// Cache is what no work uses and can be made again.
	Cache
	// Setup is a setup's result or a layer that is in use.
	Setup
	Home
	// Orphan is a directory that the leader no longer mentions.
	Orphan
	// Records are the member's own, and output that has outlasted its directory.
	Records
)

// Charge is something on the member's disk, and whose it is.
type Charge struct {
	Kind Kind
	// User is empty for caches and for sublet's own records.
	User string
	// Booked bytes are not held against the user.
	Bytes, Booked uint64
	// Directories are those whose guests have to stop before it can go.
	Directories []string
	Revocable   bool
	// Delete is nil unless it can go now. It reports whether it has.
	Delete func() bool
}

// SpareDisk is what guests may still write, within the owner's floor and cap. It is negative when they are past either.
func (sh *Shortages) SpareDisk() (int64, error) {
	spare, err := sample.SpareDisk(sh.Dir)
	if limit := int64(sh.Standing().DiskBytes); limit > 0 {
		spare = min(spare, limit-int64(sh.Filled()))
	}
	return spare, err
}

// relief is what is to be done about a shortage.
type relief struct {
	delete, stop []Charge
	// atFault are the users who may start nothing meanwhile.
	atFault fleet.Set
	// need is what is still lacking after all that.
	need int64
}

// shortage is a lack of disk, and what may be done about it.
type shortage struct {
	need int64
	// pastCap allows more than the floor does, which may be the owner's own doing: orphans go, and no user is too small.
	pastCap bool
	// running directories can be stopped. stopped has how long ago the others were.
	running fleet.Set
	stopped map[string]time.Duration
}

// plan takes caches first, and then from the user who has most. It turns to another only if that is not enough, and
// never to one who is within an equal share.
func (s shortage) plan(charges []Charge) relief {
	r := relief{need: s.need, atFault: fleet.Set{}}
	byUser, totals, room, users := map[string][]Charge{}, map[string]int64{}, int64(0), int64(0)
	for _, c := range charges {
		if c.Kind == Cache && c.Delete != nil && r.need > 0 {
			r.delete, r.need = append(r.delete, c), r.need-int64(c.Bytes)
		} else if c.User != "" {
			byUser[c.User], totals[c.User] = append(byUser[c.User], c), totals[c.User]+int64(c.Bytes-min(c.Bytes, c.Booked))
		}
	}
	for _, total := range totals {
		if room += total; total >= worthFreeing {
			users++
		}
	}
	share := (room - r.need) / max(users, 1)
	most := func(a, b string) int { return cmp.Or(cmp.Compare(totals[b], totals[a]), cmp.Compare(a, b)) }
	for _, user := range slices.SortedFunc(maps.Keys(totals), most) {
		if r.need > 0 && totals[user] > share && (s.pastCap || sum(byUser[user]) >= worthEvicting) {
			s.takeFrom(byUser[user], &r)
		}
	}
	return r
}

func sum(charges []Charge) (bytes uint64) {
	for _, c := range charges {
		bytes += c.Bytes
	}
	return bytes
}

// takeFrom goes through one user's charges: what is on its way out, an idle HOME, revocable work, and then the largest.
func (s shortage) takeFrom(charges []Charge, r *relief) {
	stopped := func(c Charge, within time.Duration) bool {
		return c.Delete == nil && len(c.Directories) > 0 && !slices.ContainsFunc(c.Directories, func(name string) bool {
			ago, ok := s.stopped[name]
			return !ok || within > 0 && ago > within
		})
	}
	turn := func(c Charge) int {
		return slices.Index([]bool{stopped(c, 0), c.Kind == Home && c.Delete != nil, c.Revocable, true}, true)
	}
	slices.SortStableFunc(charges, func(a, b Charge) int {
		return cmp.Or(cmp.Compare(turn(a), turn(b)), cmp.Compare(b.Bytes, a.Bytes))
	})
	// What has nowhere to go makes no room for this user's other work, but no other user is to pay for it.
	var stuck int64
	for _, c := range charges {
		switch {
		case r.need <= 0 || c.Bytes < worthFreeing:
			continue
		case stopped(c, leavesWithin):
		case stopped(c, 0):
			stuck += int64(c.Bytes)
			r.atFault.Add(c.User)
			continue
		case c.Delete != nil && (c.Kind != Orphan || s.pastCap):
			r.delete, r.need = append(r.delete, c), r.need-int64(c.Bytes)
			continue
		case s.running != nil && c.Kind == Home || slices.ContainsFunc(c.Directories, s.running.Has):
			r.stop = append(r.stop, c)
		default:
			continue
		}
		r.need -= int64(c.Bytes)
		r.atFault.Add(c.User)
	}
	if r.need > 0 && s.running != nil {
		r.atFault.Add(charges[0].User)
	}
	r.need -= stuck
}

// RelieveDisk acts on a fresh count, as an old one could blame the wrong user. floor is what was free above the
// owner's floor when it began. Caches also go if that makes room for the bytes that are wanted.
// It reports whether it has deleted anything.
func (sh *Shortages) RelieveDisk(charges []Charge, floor int64, wanted uint64) (deleted bool) {
	runs, current := sh.Supervisor.Runs(reconcile.Living)
	if !current {
		return false
	}
	spare, s := floor, shortage{running: fleet.Set{}, stopped: map[string]time.Duration{}}
	if limit, filled := sh.Standing().DiskBytes, sum(charges); limit > 0 {
		spare, s.pastCap = min(spare, int64(limit)-int64(filled)), filled > limit
	}
	for _, run := range runs {
		s.running.Add(run.GetLaunch().GetDirectory())
	}
	sh.mu.Lock()
	for name, ev := range sh.evicted {
		s.stopped[name] = proc.Now() - ev.at
	}
	sh.mu.Unlock()
	s.need = -spare
	r := s.plan(charges)
	if more := (shortage{need: int64(wanted) - spare}).plan(charges); spare >= 0 && more.need <= 0 {
		r = more
	}
	for _, c := range r.delete {
		deleted = c.Delete() || deleted
	}
	if sh.holdForDisk(r, s.running, charges, spare) {
		sh.review()
		sh.Changed()
	}
	return deleted
}

// holdForDisk stops guests and lets others start again. It reports whether anything has changed.
func (sh *Shortages) holdForDisk(r relief, running fleet.Set, charges []Charge, spare int64) bool {
	sizes := map[string]uint64{}
	for _, c := range charges {
		if c.Kind == Directory && len(c.Directories) > 0 {
			sizes[c.Directories[0]] = c.Bytes
		}
	}
	sh.mu.Lock()
	defer sh.mu.Unlock()
	before, usersBefore := maps.Clone(sh.evicted), sh.overDisk
	maps.DeleteFunc(sh.evicted, func(name string, ev eviction) bool {
		return ev.disk && spare > max(int64(ev.bytes)-int64(sizes[name]), 0)
	})
	maps.DeleteFunc(sh.stoppedForDisk, func(name string, _ bool) bool { return !sh.Has(name) })
	for _, c := range r.stop {
		for _, name := range c.Directories {
			if _, evicted := sh.evicted[name]; evicted || !running.Has(name) {
				continue
			}
			ev := eviction{why: sh.shortOfDisk(c.User), disk: true, bytes: sizes[name], at: proc.Now()}
			// A HOME may have been filled by earlier work. A guest that fills it again needs room for that too.
			if c.Kind == Home && sh.stoppedForDisk[name] {
				ev.bytes += c.Bytes
			}
			sh.evicted[name], sh.stoppedForDisk[name] = ev, true
		}
	}
	sh.overDisk = r.atFault
	return !maps.Equal(before, sh.evicted) || !maps.Equal(usersBefore, sh.overDisk)
}

func (sh *Shortages) shortOfDisk(user string) string {
	return sh.Member + " is short of the disk that it lends, and " + user + " has too much of it"
}
