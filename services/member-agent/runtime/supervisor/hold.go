//go:build linux

package supervisor

import (
	"cmp"
	"slices"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// Restoring reports whether a run is being restored, or failed to be. Either way nothing of its guest has run.
func Restoring(run *pb.Run) bool {
	return run.GetLaunch().GetPortable().GetImage() != nil && run.GetUpAt() == 0
}

// InCRIU reports whether CRIU may be tracing a run's processes, when any signal would upset it.
func InCRIU(run *pb.Run) bool {
	return Restoring(run) || run.GetHold() != nil && !run.GetHold().GetKept()
}

// Hold sets or lifts a run's hold. It only keeps others from waking the run: it is a parking that makes it stand still.
func (c *Client) Hold(hold *pb.HoldRun) error {
	return c.call(&pb.KeeperRequest{Request: &pb.KeeperRequest_Hold{Hold: hold}})
}

func (s *supervisor) hold(r *run, req *pb.HoldRun) error {
	if r == nil || r.GetEnded() || r.stopping() {
		return ErrNoGuest
	}
	now := int64(proc.Now())
	var moved []*run
	if req.GetHold() != nil {
		req.Hold.Since = cmp.Or(r.GetHold().GetSince(), now)
	} else if req.GetAttempt() != r.GetLaunch().GetAttempt() {
		// The leader has counted the time that it ran under its last attempt.
		counted := cmp.Or(r.GetParkedAt(), now) - r.GetStartedAt()
		r.RanBefore, r.ParkedFor = r.GetRanBefore()+counted-r.GetParkedFor(), counted
		for _, other := range s.runs {
			if !other.GetEnded() && other.GetLaunch().GetDirectory() == r.GetLaunch().GetDirectory() {
				other.Launch.Attempt, moved = req.GetAttempt(), append(moved, other)
			}
		}
	}
	if r.leaseUntil != 0 {
		r.leaseUntil = max(r.leaseUntil, time.Duration(req.GetLeaseUntil()))
	}
	r.Hold, r.unheld = req.GetHold(), true
	r.renewLimit()
	if err := r.publishUnlessKept(); err != nil {
		r.stop("was stopped, as " + err.Error())
	}
	// They are told of together, or the agent would take some for leftovers.
	update := &pb.KeeperUpdate{}
	for _, other := range moved {
		update.Runs = append(update.Runs, other.record())
	}
	s.agent.send(update)
	if err := s.note(r.Run); err != nil {
		s.log.Error("cannot record a hold", "error", err)
	}
	return nil
}

// up takes the news that a portable run has its command.
// A restored one is left stopped, so that it either runs with this on record or has not run at all.
func (s *supervisor) up(r *run, pid int32) {
	restored := Restoring(r.Run)
	if restored && r.stopping() {
		return
	}
	if r.InnerPid, r.UpAt = pid, int64(proc.Now()); restored {
		r.renewLimit()
		pids, err := r.processes()
		r.setParking(offCards(r.GetLaunch(), pids))
		// A session that is new would compete with the owner as an equal.
		proc.Idle.Set(pids, r.GetLaunch().GetCpus())
		if err != nil || r.carryOn() != nil {
			r.stop("was stopped, as its processes could not be listed")
		}
	}
	r.tell()
}

// offCards describes processes whose GPU memory came with their dump as parked,
// so that they are put back like any others.
func offCards(l *pb.Launch, pids []int) *pb.Parking {
	dump, cards := l.GetPortable().GetImage(), l.GetAllowance().GetGpus()
	if len(dump.GetGpuProcesses()) == 0 {
		return nil
	}
	parking := &pb.Parking{GpuBytes: map[string]uint64{}, GpusBefore: map[string]string{}}
	for _, pid := range pids {
		if slices.Contains(dump.GetGpuProcesses(), proc.InnerID(pid)) {
			parking.GpuProcesses = append(parking.GpuProcesses, int32(pid))
		}
	}
	for i, before := range dump.GetGpus()[:min(len(cards), len(dump.GetGpus()))] {
		parking.GpuBytes[cards[i]] = dump.GetGpuBytes()[before]
	}
	for _, swap := range gpu.Swaps(dump.GetGpus(), dump.GetOtherGpus(), cards, l.GetPortable().GetOtherGpus()) {
		parking.GpusBefore[swap.After] = swap.Before
	}
	return parking
}
