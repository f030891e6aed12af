//go:build linux

package agent

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// offer leaves the newest assignment to be applied. Applying one waits for the disk, which no beat may do.
func (a *agent) offer(assignment *pb.Assignment) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !reconcile.Older(assignment.GetMark(), a.offered.GetMark()) {
		a.offered = assignment
	}
	a.applyNow.Raise()
}

func (a *agent) keepApplying(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.applyNow:
			a.mu.Lock()
			assignment := a.offered
			a.mu.Unlock()
			a.apply(ctx, assignment)
		}
	}
}

// apply hands an assignment's orders to the workers, unless a newer one has been seen.
func (a *agent) apply(ctx context.Context, assignment *pb.Assignment) {
	mark, applied := assignment.GetMark(), a.appliedMark()
	if mark == nil || reconcile.Older(mark, a.newest) || proto.Equal(mark, applied) || !a.lineage.admits(assignment) {
		return
	}
	// Until the keeper has said what runs, an order could start a second copy. The next beat brings the assignment again.
	runs, current := a.keeper.Runs(living)
	if !current {
		return
	}
	// One leader never sends an older version after a newer, so only a new epoch is worth the wait for the disk.
	if mark.GetIncarnation() != a.newest.GetIncarnation() || mark.GetEpoch() != a.newest.GetEpoch() {
		// A full disk is no reason to ignore an order, least of all one to stop.
		if err := writeRecord(a.memberFile(), &pb.MemberRecord{Format: recordFormat, Newest: mark}); err != nil {
			a.Log.Error("cannot record the newest assignment", "error", err)
		}
	}
	if a.newest = mark; assignment.GetGpuRest() != nil {
		a.warden.SetRest(assignment.GetGpuRest().AsDuration())
	}

	names, orders := fleet.Set{}, map[string]*pb.Order{}
	for _, order := range assignment.GetOrders() {
		names.Add(order.GetDirectory().GetName())
		orders[order.GetDirectory().GetName()] = order
	}
	a.lineage.obey(assignment)
	if applied == nil {
		a.addLeftBehind(names, runs)
	}
	a.mu.Lock()
	var started []*worker
	for name := range names {
		if a.workers[name] == nil && filepath.IsLocal(name) && filepath.Base(name) == name {
			a.workers[name] = newWorker(a, name)
			started = append(started, a.workers[name])
		}
	}
	for name, w := range a.workers {
		w.give(orders[name], slices.Contains(assignment.GetReleased(), name))
	}
	a.applied = mark
	leased := a.lease.Good(proc.Now())
	a.mu.Unlock()
	for _, w := range started {
		a.running.Go(func() { w.run(ctx) })
	}
	// Workers tell the leader of what they do. That the assignment has been applied is urgent only for a lease.
	if leased {
		a.beatSoon()
	} else {
		a.beatNow.Raise()
	}
}

// addLeftBehind adds what an earlier run of the agent left: directories on disk, and guests under the keeper.
func (a *agent) addLeftBehind(names fleet.Set, runs []*pb.Run) {
	entries, err := os.ReadDir(a.directories())
	if err != nil {
		a.Log.Error("cannot list the working directories", "error", err)
	}
	for _, entry := range entries {
		names.Add(entry.Name())
	}
	for _, run := range runs {
		names.Add(run.GetLaunch().GetDirectory())
	}
}

func (a *agent) appliedMark() *pb.Mark {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.applied
}
