//go:build linux

package enforce

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/lending"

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
)

// card's fields are under the enforcer's lock.
type card struct {
	gpu.Card
	lent    bool
	wake    wake.Signal
	reading gpu.Reading
	shares  gpu.Shares
	seen    map[int]sighting
	readAt  time.Duration
	// ownerAt is zero until the owner has been seen on it, and wasIdle is what an earlier agent knew.
	ownerAt time.Time
	ownerOn bool
	wasIdle []*pb.GpuProcess
	// expected counts the owner's processes that are about to use it. arrivedAt is when the last of them opened it.
	expected  int
	arrivedAt time.Duration
	// told is the block that was last passed on.
	told string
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
		reading, errRead := e.driver.Read(ctx, c.UUID)
		if err = errors.Join(err, errRead); errRead != nil {
			continue
		}
		e.mu.Lock()
		strangers := c.strangers(reading)
		e.mu.Unlock()
		// Looking at a process's libraries waits for whatever it is mapping, so it is not done under the lock.
		drawing := slices.DeleteFunc(strangers, func(pid int) bool { return !e.driver.Draws(pid) })
		e.mu.Lock()
		if c.absorb(proc.Now(), reading, drawing, cmp.Or(e.Standing().GPUIdle, lending.DefaultGPUIdle)) {
			e.arrivals.wake.Raise()
		}
		e.mu.Unlock()
	}
	return err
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
	case c.ownerOn || c.expected > 0:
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
	case c.reading.Withdrawn != "":
		return "is withdrawn: " + c.reading.Withdrawn
	case c.silent():
		return "does not answer"
	case e.Standing().GPUReserveBytes >= c.MemoryBytes:
		return "is all kept in reserve by its owner"
	case claim != "":
		return claim
	case !c.ownerAt.IsZero() && time.Since(c.ownerAt) < e.rest:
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

// keepRecord saves once more when ctx has ended.
func (e *Enforcer) keepRecord(ctx context.Context) {
	for again := true; again; {
		again = bus.Pause(ctx, readSeldom)
		e.mu.Lock()
		record := e.record.compose(e.cards())
		e.mu.Unlock()
		e.record.save(record)
	}
}
