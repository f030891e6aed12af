//go:build linux

package supervisor

import (
	"context"
	"slices"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/cgroup"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// groups are a run's cgroups of version 2. Both are empty where the supervisor has no scopes, and saving is until the
// run first needs it.
type groups struct {
	idle, saving cgroup.Group
	// inSaving says which of the two its processes were last put in.
	inSaving bool
}

func (g groups) current() cgroup.Group {
	if g.inSaving {
		return g.saving
	}
	return g.idle
}

// thaw ends a freeze of its cgroup, and has the run put where it now belongs.
func (r *run) thaw() {
	if r.groups.idle != "" {
		r.groups.current().Thaw()
		r.unheld = true
	}
}

func (s *supervisor) openScopes() {
	var err error
	if s.scopes, err = cgroup.Open(context.Background(), SaveWithin); err != nil {
		s.isolation = &pb.Isolation{Lack: err.Error()}
		return
	}
	s.isolation = &pb.Isolation{Scopes: true, LimitsDisks: s.scopes.LimitsDisks()}
}

// newGroup makes the cgroup of a run that is about to be forked, where there are scopes.
func (s *supervisor) newGroup(record *pb.Run) (cgroup.Group, error) {
	if s.scopes == nil {
		return "", nil
	}
	group := s.scopes.Idle(record.GetTag())
	record.Cgroup = string(group)
	return group, group.Make()
}

// withGrouped adds to a run's tagged processes those in its cgroups that have shed the tag.
func (g groups) withGrouped(tagged []int) []int {
	if g.idle == "" {
		return tagged
	}
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(tagged, g.idle.Processes(), g.saving.Processes()))))
}

// holdBack gives a run's processes their priority, cores and cgroup. It reports false to be called again soon.
func (s *supervisor) holdBack(r *run, pids []int, now time.Duration) bool {
	cores, spared := r.GetLaunch().GetCpus(), s.spared
	// Taking a guest off its cards is work for its own threads, and the owner is waiting for it.
	leavingCards := r.GetParkedAt() != 0 && !r.GetParking().GetStill() && now-time.Duration(r.GetParkedAt()) < SaveWithin
	urgent := r.saving(now) || leavingCards
	if urgent || len(cores) == 0 {
		spared = 0
	} else {
		spared = min(spared, len(cores)-1)
	}
	if cores = cores[spared:]; spared < r.spared {
		proc.Pin(pids, cores)
	}
	r.spared = spared
	if err := s.regroup(r, pids, urgent); err != nil {
		s.log.Error("cannot put a guest in its cgroup", "error", err)
	}
	return proc.Priority(r.saving(now)).Set(pids, cores)
}

func (s *supervisor) regroup(r *run, pids []int, urgent bool) error {
	// A process that left a frozen cgroup would run again.
	if r.groups.idle == "" || len(pids) == 0 || r.frozen {
		return nil
	}
	if r.groups.inSaving = urgent && s.scopes != nil; !r.groups.inSaving {
		return r.groups.idle.Gather(pids)
	}
	if r.groups.saving == "" {
		r.groups.saving = s.scopes.Saving(r.GetTag())
		if err := r.groups.saving.Make(); err != nil {
			return err
		}
		r.renewLimit()
	}
	return r.groups.saving.Gather(pids)
}

// spareFor covers a few late samples. Were there no end to it, an agent that died would leave its guests starved.
const spareFor = 10 * time.Second

// spare keeps guests off the first of the lent cores, and all but stops them if that leaves none.
func (s *supervisor) spare(req *pb.Spare) error {
	if s.spareUntil = 0; req.GetAll() || req.GetCores() > 0 {
		s.spareUntil = proc.Now() + spareFor
	}
	if s.spared != int(req.GetCores()) {
		s.spared, s.heldBackAt = int(req.GetCores()), 0
	}
	if s.scopes == nil {
		return nil
	}
	return s.scopes.Starve(req.GetAll())
}

// Spare keeps guests off some cores until it is called again, or for ten seconds.
func (c *Client) Spare(spare *pb.Spare) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Spare{Spare: spare}})
}

// Isolation is that of the supervisor that was last reached. It is nil for one from an earlier release.
func (c *Client) Isolation() *pb.Isolation {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.isolation
}
