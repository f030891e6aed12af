//go:build linux

package enforce

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// rememberFor outlasts the samples that may still name a process.
	rememberFor = 5 * time.Second
	// graphicsShare is more than a desktop takes to draw itself.
	graphicsShare = 0.25
	// A card is still given whole while idle processes hold no more than a tenth of it.
	idleShare = 10
	// sameStart allows for the kernel's time of boot, from which starts are counted, shifting with the clock.
	sameStart = 5 * time.Second
	// maxBlockers bounds what is listed and recorded of one card.
	maxBlockers = 32
)

// sighting keeps whose a process is, since the driver lists one for a moment after it has gone.
type sighting struct {
	tag proc.Tag
	at  time.Duration
	// doubtful means that it could not be found. If it stays listed it is in another PID namespace, and so no guest.
	doubtful bool

	name    string
	started time.Time
	// draws says that it has the libraries for graphics, and desktop that it is also small enough to count as that.
	draws, desktop bool
	bytes          uint64
	activeAt       time.Time
	// computes is set for a process of the owner's that is no part of a desktop, and is not idle.
	computes bool
	// stirred is set when it begins to compute, until that has been acted on.
	stirred bool
}

// strangers lists the processes of a reading that have not been seen before, and may be small parts of a desktop.
func (c *card) strangers(r gpu.Reading) (pids []int) {
	for _, p := range r.Processes {
		if _, known := c.seen[p.PID]; !known && !p.Graphics && p.MemoryBytes <= gpu.DesktopBytes {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

func (c *card) meet(p gpu.Process, draws bool, wall time.Time) sighting {
	s := sighting{
		tag: proc.TagOf(p.PID), doubtful: !proc.Living(p.PID), draws: draws, bytes: p.MemoryBytes, activeAt: wall,
	}
	s.name, s.started = proc.Named(p.PID)
	for _, idle := range c.wasIdle {
		if int(idle.GetPid()) == p.PID && idle.GetStarted().AsTime().Sub(s.started).Abs() < sameStart {
			s.bytes, s.activeAt = idle.GetMemoryBytes(), idle.GetLastActive().AsTime()
		}
	}
	return s
}

// absorb takes a reading, and which of its strangers draw. It reports whether a process has begun to compute.
func (c *card) absorb(now time.Duration, r gpu.Reading, drawing []int, idleAfter time.Duration) (stirred bool) {
	c.reading, c.readAt, c.ownerOn = r, now, false
	c.shares.Add(now, r)
	wall := time.Now()
	for _, p := range r.Processes {
		s, known := c.seen[p.PID]
		if s.doubtful = false; !known {
			s = c.meet(p, slices.Contains(drawing, p.PID), wall)
		}
		// Where the driver does not say what a process holds or does, it is never taken to be idle.
		unknown := p.MemoryBytes == 0 || r.Unsampled
		if unknown || p.MemoryBytes != s.bytes ||
			slices.ContainsFunc(r.Samples, func(use gpu.Use) bool { return use.PID == p.PID && use.Share > 0 }) {
			s.activeAt = wall
		}
		s.at, s.bytes = now, p.MemoryBytes
		s.desktop = p.Graphics || s.draws && p.MemoryBytes > 0 && p.MemoryBytes <= gpu.DesktopBytes
		computed := s.computes
		if s.computes = s.isOwners() && !s.desktop && wall.Sub(s.activeAt) < idleAfter; s.computes && !computed {
			s.stirred, stirred = true, true
		}
		c.seen[p.PID], c.ownerOn = s, c.ownerOn || s.computes
	}
	maps.DeleteFunc(c.seen, func(_ int, s sighting) bool { return now-s.at > rememberFor })
	if c.ownerOn = c.ownerOn || c.drawsHard(); c.ownerOn {
		c.ownerAt = wall
	}
	return stirred
}

func (s sighting) isOwners() bool { return s.tag == 0 && !s.doubtful }

func (c *card) isOwners(pid int) bool {
	s, known := c.seen[pid]
	return known && s.isOwners()
}

// lists reports whether the last reading has a process.
func (c *card) lists(pid int) bool {
	return slices.ContainsFunc(c.reading.Processes, func(p gpu.Process) bool { return p.PID == pid })
}

// drawsHard reports whether the owner's processes take more of the card's time than a desktop would.
func (c *card) drawsHard() bool {
	return c.shares.Of(func(pid int) bool { return c.isOwners(pid) && c.lists(pid) }) > graphicsShare
}

// blockers describes the owner's processes that keep the card or some of its memory from being lent, largest first.
func (c *card) blockers() (list []*pb.GpuProcess) {
	for _, p := range c.reading.Processes {
		s := c.seen[p.PID]
		if !s.isOwners() || s.desktop && (!c.drawsHard() || c.shares.Of(func(pid int) bool { return pid == p.PID }) == 0) {
			continue
		}
		blocker := &pb.GpuProcess{
			Gpu: uint32(c.Index), Pid: uint32(p.PID), Command: strings.ToValidUTF8(s.name, "?"), MemoryBytes: s.bytes,
			LastActive: timestamppb.New(s.activeAt), Idle: !s.computes && !s.desktop,
		}
		if !s.started.IsZero() {
			blocker.Started = timestamppb.New(s.started)
		}
		list = append(list, blocker)
	}
	slices.SortStableFunc(list, func(a, b *pb.GpuProcess) int {
		return cmp.Compare(b.GetMemoryBytes(), a.GetMemoryBytes())
	})
	return list[:min(len(list), maxBlockers)]
}

// onlyShares reports whether idle processes hold so much that work which asked for a whole card might not fit.
func (c *card) onlyShares() bool {
	var idle uint64
	for _, p := range c.reading.Processes {
		if s := c.seen[p.PID]; s.isOwners() && !s.computes && !s.desktop {
			idle += p.MemoryBytes
		}
	}
	return idle > c.MemoryBytes/idleShare
}
