//go:build linux

package enforce

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// A reading costs a few milliseconds, so only a card that a guest has is read often.
	readOften, readSeldom = 100 * time.Millisecond, time.Second
	readWithin            = time.Second
	silentAfter           = 3 * time.Second
	// rememberFor outlasts the samples that may still name a process.
	rememberFor = 5 * time.Second
	// graphicsShare is more than a desktop takes to draw itself.
	graphicsShare = 0.25
)

// card's fields are under the enforcer's lock.
type card struct {
	gpu.Card
	lent    bool
	wake    wake.Signal
	reading gpu.Reading
	shares  gpu.Shares
	seen    map[int]sighting
	// ownerAt is zero until the owner has been seen on it.
	readAt, ownerAt time.Duration
	ownerOn         bool
	// told is the block that was last passed on.
	told string
}

// sighting keeps whose a process is, since the driver lists one for a moment after it has gone.
type sighting struct {
	tag proc.Tag
	at  time.Duration
	// doubtful means that it could not be found. If it stays listed it is in another PID namespace, and so no guest.
	doubtful bool
}

func (e *Enforcer) watch(ctx context.Context, c *card) {
	for failing := false; ctx.Err() == nil; {
		err := e.read(ctx, c)
		if err != nil && !failing && ctx.Err() == nil {
			e.Log.Warn("cannot read a GPU", "gpu", c.Index, "error", err)
		}
		failing = err != nil
		e.mu.Lock()
		block := e.block(c)
		news := block != c.told
		c.told = block
		e.mu.Unlock()
		if e.wake.Raise(); news {
			e.Changed()
		}
		pause := readSeldom
		if holders, _ := e.Supervisor.Runs(func(run *pb.Run) bool {
			return reconcile.Living(run) && slices.Contains(run.GetLaunch().GetAllowance().GetGpus(), c.UUID)
		}); len(holders) > 0 {
			pause = readOften
		}
		select {
		case <-ctx.Done():
		case <-c.wake:
		case <-time.After(pause):
		}
	}
}

func (e *Enforcer) read(ctx context.Context, cards ...*card) (err error) {
	ctx, cancel := context.WithTimeout(ctx, readWithin)
	defer cancel()
	for _, c := range cards {
		reading, errRead := e.Driver.Read(ctx, c.UUID)
		if err = errors.Join(err, errRead); errRead == nil {
			e.mu.Lock()
			c.absorb(proc.Now(), reading)
			e.mu.Unlock()
		}
	}
	return err
}

func (c *card) absorb(now time.Duration, r gpu.Reading) {
	c.reading, c.readAt, c.ownerOn = r, now, false
	c.shares.Add(now, r)
	for _, p := range r.Processes {
		s, known := c.seen[p.PID]
		if s.at, s.doubtful = now, false; !known {
			s.tag, s.doubtful = proc.TagOf(p.PID), !proc.Living(p.PID)
		}
		c.seen[p.PID] = s
		c.ownerOn = c.ownerOn || !p.Graphics && c.isOwners(p.PID)
	}
	maps.DeleteFunc(c.seen, func(_ int, s sighting) bool { return now-s.at > rememberFor })
	drawing := func(pid int) bool {
		return c.isOwners(pid) && slices.ContainsFunc(r.Processes, func(p gpu.Process) bool { return p.PID == pid })
	}
	if c.ownerOn = c.ownerOn || c.shares.Of(drawing) > graphicsShare; c.ownerOn {
		c.ownerAt = now
	}
}

func (c *card) isOwners(pid int) bool {
	s, known := c.seen[pid]
	return known && s.tag == 0 && !s.doubtful
}

func (c *card) processes(tag proc.Tag) []gpu.Process {
	return slices.DeleteFunc(slices.Clone(c.reading.Processes),
		func(p gpu.Process) bool { return c.seen[p.PID].tag != tag })
}

func (c *card) bytes(whose func(proc.Tag) bool) (total uint64) {
	for _, p := range c.reading.Processes {
		if whose(c.seen[p.PID].tag) {
			total += p.MemoryBytes
		}
	}
	return total
}

// free is the room that a card would have without some processes.
func (c *card) free(without func(proc.Tag) bool) uint64 {
	return less(c.MemoryBytes, less(c.reading.UsedBytes, c.bytes(without)))
}

func (c *card) silent() bool { return proc.Now()-c.readAt > silentAfter }

func (c *card) claim(standing owner.Standing) string {
	switch {
	case slices.Contains(standing.Cards, c.Index):
		return "is reclaimed by its owner"
	case c.ownerOn:
		return "is in use by its owner"
	}
	return ""
}

// block says why nothing may start on a card.
func (e *Enforcer) block(c *card) string {
	switch claim := c.claim(e.Standing()); {
	case !c.lent:
		return "is not lent"
	case c.reading.Fault != "":
		return "is unhealthy: " + c.reading.Fault
	case c.silent():
		return "does not answer"
	case e.Standing().GPUReserveBytes >= c.MemoryBytes:
		return "is all kept in reserve by its owner"
	case claim != "":
		return claim
	case c.ownerAt != 0 && proc.Now()-c.ownerAt < e.rest:
		return "rests after its owner's use"
	}
	return ""
}

func less(a, b uint64) uint64 { return a - min(a, b) }

func only(run *pb.Run) func(proc.Tag) bool {
	return func(tag proc.Tag) bool { return tag == proc.Tag(run.GetTag()) }
}

// GPUUse returns the shares of its cards' time that a run has lately had, summed, and its memory on the fullest.
func (e *Enforcer) GPUUse(run *pb.Run) (shares float64, bytes uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, c := range e.cardsOf(run.GetLaunch().GetAllowance().GetGpus()) {
		shares += c.shares.Of(func(pid int) bool { return only(run)(c.seen[pid].tag) })
		bytes = max(bytes, c.bytes(only(run)))
	}
	return shares, bytes
}
