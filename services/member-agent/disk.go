//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/sample"
)

const (
	// The disk is measured this often, or as seldom as keeps the walk under a hundredth of a core.
	// When it may have run short, the walk may take a tenth.
	measureEvery             = 5 * time.Second
	measureDuty, hurriedDuty = 100, 10
	// alwaysRoom lets small directories be made on a disk that is at its floor, as long as the disk itself takes them.
	alwaysRoom = 1 << 20
)

var errNoRoom = errors.New("the disk is short")

// disk is what the last walk through the member's files has found.
type disk struct {
	// shared is what lies in no guest's directory. Of that, caches can go at once, and idle HOMEs perhaps.
	shared, caches, idleHomes atomic.Uint64
	// inUse is set if there has been any work since the last walk.
	inUse atomic.Bool
	// reserving is held from a look at the room until it has been taken.
	reserving sync.Mutex

	walking      sync.Mutex
	endedAt      time.Time
	took         time.Duration
	floor, spare int64
	limit        uint64
}

func (a *agent) filledBytes() uint64 {
	total := a.disk.shared.Load()
	for _, w := range a.allWorkers() {
		total += w.diskBytes.Load() + w.besideBytes.Load() + w.reservedBytes.Load()
	}
	return total
}

// diskRoom counts caches as free if withCaches is set.
func (a *agent) diskRoom(withCaches bool) (uint64, error) {
	spare, err := a.warden.SpareDisk()
	if withCaches {
		spare += int64(a.disk.caches.Load())
	}
	return uint64(max(spare, 0)), err
}

// room says why some bytes may not be written, having deleted caches if that helps.
func (w *worker) room(bytes uint64) error {
	if bytes <= alwaysRoom {
		return nil
	}
	a, d := w.agent, &w.agent.disk
	room, err := a.diskRoom(false)
	if bytes > room && bytes <= room+d.caches.Load()+d.idleHomes.Load() {
		d.walking.Lock()
		if bytes <= room+d.caches.Load() || time.Since(d.endedAt) > hurriedDuty*d.took {
			a.measureDisk(context.Background(), bytes)
		}
		d.walking.Unlock()
		room, err = a.diskRoom(false)
	}
	if err == nil && bytes > room {
		return fmt.Errorf("%w: it needs %s more, and has %s of what its owner lends",
			errNoRoom, units.Size(bytes), units.Size(room))
	}
	return err
}

func (a *agent) belowFloor() bool {
	floor, err := sample.SpareDisk(a.Dir)
	return err == nil && floor < 0
}

// reserve is room for a copy that takes a while, so that several cannot count on the same bytes.
func (w *worker) reserve(bytes uint64) error {
	if bytes <= alwaysRoom {
		return nil
	}
	w.agent.disk.reserving.Lock()
	defer w.agent.disk.reserving.Unlock()
	err := w.room(bytes)
	if err == nil {
		w.reservedBytes.Store(bytes)
	}
	return err
}

// keepMeasuring hurries when the disk has lost more than the room that there was, or the owner has changed the cap.
func (a *agent) keepMeasuring(ctx context.Context) {
	for d := &a.disk; bus.Pause(ctx, lookEvery); {
		// Until the leader has been heard, directories have no workers, and all would pass for unused.
		if a.appliedMark() == nil {
			continue
		}
		d.walking.Lock()
		floor, _ := sample.SpareDisk(a.Dir) // The sampler says what is wrong.
		pause := max(measureEvery, measureDuty*d.took)
		switch {
		case d.floor-floor > max(d.spare, alwaysRoom) || d.limit != a.desk.Standing().DiskBytes:
			pause = hurriedDuty * d.took
		case d.spare < 0:
			pause = measureDuty * d.took
		case !d.inUse.Load():
			pause = time.Hour
		}
		if time.Since(d.endedAt) > pause {
			a.measureDisk(ctx, 0)
		}
		d.walking.Unlock()
	}
}

// measureDisk must be called with the walking lock held.
func (a *agent) measureDisk(ctx context.Context, wanted uint64) {
	d := &a.disk
	d.inUse.Store(false)
	workers := a.allWorkers()
	if len(workers) > 0 {
		d.inUse.Store(true)
	}
	floor, err := sample.SpareDisk(a.Dir)
	if err != nil {
		return
	}
	setups, began := a.keptSetups(ctx), time.Now()
	count := counter{ctx, map[content.FileID]bool{}}
	outside := a.outsideBytes(count)
	directories := chargeDirectories(count, workers, outside)
	shared := slices.Concat(chargeSetups(count, setups), a.chargeHomes(count, workers))
	records := count.walk(a.Dir, a.directories(), a.setups(), a.homes(), supervisor.RunDir(a.keeper.Dir, ""))
	for _, bytes := range outside {
		records += bytes
	}
	shared = append(shared, enforce.Charge{Kind: enforce.Records, Bytes: records})
	if d.took = time.Since(began); ctx.Err() != nil {
		return
	}
	var total, caches, idleHomes uint64
	for _, c := range shared {
		if total += c.Bytes; c.Kind == enforce.Cache {
			caches += c.Bytes
		} else if c.Delete != nil {
			idleHomes += c.Bytes
		}
	}
	d.shared.Store(total)
	d.caches.Store(caches)
	d.idleHomes.Store(idleHomes)
	if a.warden.RelieveDisk(slices.Concat(directories, shared), floor, wanted) {
		a.measureDisk(ctx, 0)
		return
	}
	d.spare, _ = a.warden.SpareDisk() // It has just been read.
	d.endedAt, d.floor, d.limit = time.Now(), floor, a.desk.Standing().DiskBytes
}

// counter counts each file once, however many names it has.
type counter struct {
	ctx    context.Context //nolint:containedctx // It lasts for one walk.
	linked map[content.FileID]bool
}

func (c counter) first(id content.FileID) bool {
	seen := c.linked[id]
	c.linked[id] = true
	return !seen
}

// walk leaves out what it cannot read.
func (c counter) walk(dir string, except ...string) (total uint64) {
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return c.ctx.Err()
		}
		if entry.IsDir() && slices.Contains(except, path) {
			return fs.SkipDir
		}
		if info, err := entry.Info(); err == nil {
			if stat, _ := info.Sys().(*syscall.Stat_t); info.IsDir() || stat.Nlink == 1 || c.first(content.IDOf(info)) {
				total += uint64(content.DiskBytes(info))
			}
		}
		return c.ctx.Err()
	})
	return total
}

// outsideBytes says what each directory's runs hold elsewhere: output that waits to be sent, and deleted files.
func (a *agent) outsideBytes(count counter) map[string]uint64 {
	bytes := map[string]uint64{}
	info, err := os.Stat(a.Dir)
	if err != nil {
		return bytes
	}
	device := content.IDOf(info).Device
	add := func(directory string, f proc.Deleted) {
		if count.first(content.FileID{Device: device, Inode: f.Inode}) {
			bytes[directory] += f.Bytes
		}
	}
	runs, _ := a.keeper.Runs(func(run *pb.Run) bool { return living(run) || printed(run) })
	if len(runs) == 0 {
		return bytes
	}
	found, _ := a.finder.Find() // Then only files that have a name count.
	for _, run := range runs {
		directory := run.GetLaunch().GetDirectory()
		bytes[directory] += count.walk(supervisor.RunDir(a.keeper.Dir, keyOf(run)))
		for _, pid := range found[proc.Tag(run.GetTag())] {
			for _, f := range proc.DeletedFiles(pid, device) {
				add(directory, f)
			}
		}
	}
	for _, f := range proc.DeletedFiles(os.Getpid(), device) {
		if rest, ours := strings.CutPrefix(f.Name, a.directories()+"/"); ours {
			directory, _, _ := strings.Cut(rest, "/")
			add(directory, f)
		}
	}
	return bytes
}

// user is who a directory counts against. Where an old record does not say, its keyspace is likely to be theirs.
func (w *worker) user() string {
	s := w.currentState()
	user := cmp.Or(s.user, s.record.GetUser())
	for _, run := range w.runs() {
		user = cmp.Or(user, run.GetLaunch().GetAllowance().GetUser())
	}
	return cmp.Or(user, leadingName(w.name))
}

// leadingName is the name with which that of a directory or a HOME begins.
func leadingName(file string) string {
	if i := strings.IndexFunc(file, func(r rune) bool { return fleet.CheckName("a"+string(r)) != nil }); i >= 0 {
		return file[:i]
	}
	return file
}

// chargeDirectories takes out of outside what it has charged.
func chargeDirectories(count counter, workers []*worker, outside map[string]uint64) (charges []enforce.Charge) {
	for _, w := range workers {
		work, beside := count.walk(w.work), count.walk(w.dir, w.work)+outside[w.name]
		delete(outside, w.name)
		w.diskBytes.Store(work)
		w.besideBytes.Store(beside)
		c, v := enforce.Charge{User: w.user(), Bytes: work + beside, Directories: []string{w.name}}, w.ownView()
		switch needs := v.spec.GetNeeds(); {
		case v.order == nil && v.facts.Released:
			// It is being deleted, or is a spare that will be as soon as it sees the shortage.
			c = enforce.Charge{Kind: enforce.Cache, Bytes: c.Bytes, Delete: func() bool { return false }}
		case v.order == nil && !v.facts.Alive && v.record.GetOrphanedAt() != 0:
			c.Kind, c.Delete = enforce.Orphan, w.releaseOrphan
		case needs.GetRevocable():
			c.Revocable = true
		default:
			c.Booked = needs.GetDiskBytes()
		}
		charges = append(charges, c)
	}
	return charges
}

func (w *worker) releaseOrphan() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.latest == nil {
		w.agent.Log.Warn("deleting a directory before its day is up, as the member is past its cap on disk", "directory", w.work)
		w.released = true
		w.wake.Raise()
	}
	return false // Its worker has yet to.
}

// chargeSetups puts those first that were used longest ago.
func chargeSetups(count counter, setups []keptSetup) (charges []enforce.Charge) {
	for _, setup := range slices.Backward(setups) {
		c := enforce.Charge{Kind: enforce.Setup, Bytes: count.walk(setup.dir)}
		if setup.remove != nil {
			c.Kind, c.Delete = enforce.Cache, setup.remove
		}
		for _, w := range setup.users {
			c.User, c.Directories = w.user(), append(c.Directories, w.name)
		}
		charges = append(charges, c)
	}
	return charges
}

// usingHome lists a user's directories in which something runs, or is about to.
func usingHome(user string, workers []*worker) (names []string) {
	for _, w := range workers {
		if w.user() != user {
			continue
		}
		v := w.ownView()
		waits := v.facts.Started || time.Since(v.attempt.starvedAt) < 2*lookEvery || w.hold(v).Why != ""
		if !v.current || v.facts.Alive || v.Kept != nil || v.order != nil && v.order.GetGoal() != pb.Goal_GOAL_STOP && !waits {
			names = append(names, w.name)
		}
	}
	return names
}

func (a *agent) chargeHomes(count counter, workers []*worker) (charges []enforce.Charge) {
	gates, _ := os.ReadDir(a.homes()) // Then there are none.
	for _, gate := range gates {
		dir, user := filepath.Join(a.homes(), gate.Name()), leadingName(gate.Name())
		c := enforce.Charge{Kind: enforce.Home, User: user, Bytes: count.walk(dir)}
		if c.Bytes >= alwaysRoom {
			if c.Directories = usingHome(user, workers); len(c.Directories) == 0 {
				c.Delete = func() bool { return a.emptyHome(user, dir) }
			}
		}
		charges = append(charges, c)
	}
	return charges
}

// emptyHome moves a HOME aside under the lock that each launch takes, so that no guest sees it half gone.
func (a *agent) emptyHome(user, gate string) bool {
	home, old := filepath.Join(gate, "home"), filepath.Join(gate, "old")
	err := content.RemoveAll(old)
	a.housing.Lock()
	idle := err == nil && len(usingHome(user, a.allWorkers())) == 0
	if idle {
		err = errors.Join(os.Rename(home, old), os.Mkdir(home, 0o700))
	}
	a.housing.Unlock()
	if err = errors.Join(err, content.RemoveAll(old)); err != nil {
		a.Log.Warn("cannot empty a HOME", "directory", home, "error", err)
	} else if idle {
		a.Log.Info("emptied a HOME, as the member is short of the disk that it lends", "user", user)
	}
	return idle && err == nil
}

// dropTmp deletes the temporary files of a guest that has given way, which its next start would not find anyway.
func (w *worker) dropTmp(v view) {
	if v.hold.Evicted && v.current && len(v.Alive) == 0 && v.Kept == nil {
		_ = content.RemoveAll(filepath.Join(w.dir, "tmp."+runName(pb.RunKind_RUN_KIND_GUEST))) // The next look tries again.
	}
}
