//go:build linux

package enforce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// lockWithin covers a long kernel, which a lock waits for, and the driver's loading.
	lockWithin = 5 * time.Second
	// A copy is given about five times what it has been measured to take.
	copyWithin, copyPerGiB = 10 * time.Second, 2 * time.Second
)

// park takes a run off its cards and then holds it still.
// The order matters: the driver's calls hang on a stopped process.
func (e *Enforcer) park(ctx context.Context, run *pb.Run, why string) error {
	return e.takeAside(ctx, run, why, func(err error) error {
		return cmp.Or(ctx.Err(), e.Supervisor.Stop(reconcile.KeyOf(run),
			fmt.Sprintf("was stopped, as %s and it could not be parked: %v", why, err)))
	})
}

func (e *Enforcer) takeAside(ctx context.Context, run *pb.Run, why string, refused func(error) error) error {
	parking := proto.CloneOf(cmp.Or(run.GetParking(), &pb.Parking{}))
	e.mu.Lock()
	fresh, sizes := e.unparked(run), map[string]uint64{}
	for _, c := range e.cards() {
		if size := max(c.bytes(only(run)), parking.GetGpuBytes()[c.UUID]); size > 0 {
			sizes[c.UUID] = size
		}
	}
	e.mu.Unlock()
	if parking.Why = why; len(fresh) > 0 || len(parking.GetGpuProcesses()) > 0 && !parking.GetStill() {
		err := e.driver.CanPark()
		for _, pid := range fresh {
			err = cmp.Or(err, e.driver.Obstacle(int(pid)))
		}
		if err == nil {
			parking.Still, parking.GpuProcesses, parking.GpuBytes = false, append(parking.GpuProcesses, fresh...), sizes
			if err := e.Supervisor.Park(reconcile.KeyOf(run), parking); err != nil {
				return err
			}
			err = e.takeOff(ctx, run, parking)
		}
		if err != nil {
			return refused(err)
		}
	}
	parking.Still = true
	return e.Supervisor.Park(reconcile.KeyOf(run), parking)
}

// takeOff locks first, which gives the owner the card's time at once. Its memory follows.
func (e *Enforcer) takeOff(ctx context.Context, run *pb.Run, parking *pb.Parking) error {
	if err := step(ctx, e.driver, lockWithin, run, parking, gpu.Running, e.driver.Lock); err != nil {
		return err
	}
	spare, err := spareMemory()
	if err != nil {
		return err
	}
	e.mu.Lock()
	var size uint64
	for _, c := range e.cards() {
		size += c.bytes(only(run))
	}
	e.promised += size
	short := e.promised > uint64(max(spare, 0))
	e.mu.Unlock()
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.promised -= size
	}()
	if short {
		return fmt.Errorf("the host has no room for its %s of GPU memory", units.Size(size))
	}
	if err := step(ctx, e.driver, copyTime(parking), run, parking, gpu.Locked, e.driver.Checkpoint); err != nil {
		return err
	}
	// It only brings forward the news that they are empty.
	_ = e.read(ctx, e.cardsOf(run.GetLaunch().GetAllowance().GetGpus())...)
	return nil
}

func copyTime(parking *pb.Parking) time.Duration {
	most := copyWithin
	for _, size := range parking.GetGpuBytes() {
		most += time.Duration(size/units.GiB) * copyPerGiB
	}
	return most
}

// step makes a call for each process that is in the state from.
// They go side by side, since one may be waiting for another.
func step(
	ctx context.Context, driver gpu.Driver, within time.Duration, run *pb.Run, parking *pb.Parking, from gpu.State,
	call func(context.Context, int) error,
) error {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	var calls errgroup.Group
	for _, id := range parking.GetGpuProcesses() {
		calls.Go(func() error {
			pid := int(id)
			ours := func() bool { return proc.TagOf(pid) == proc.Tag(run.GetTag()) && proc.Living(pid) }
			if !ours() {
				return nil
			}
			state, err := driver.State(ctx, pid)
			if err == nil && state == from {
				err = call(ctx, pid)
			}
			if !ours() {
				return nil
			}
			return err
		})
	}
	return calls.Wait()
}

// fits reports whether a run's GPU memory could go back on its cards.
// Beside the owner, their reserve must be left over, and so must room for the runs that are ahead of it.
func (e *Enforcer) fits(run *pb.Run, besideOwner bool, ahead ...*pb.Run) bool {
	for _, c := range e.cards() {
		size := c.awaited(run)
		if size == 0 {
			continue
		}
		if besideOwner {
			size += e.Standing().GPUReserveBytes
		}
		for _, other := range ahead {
			size += c.awaited(other)
		}
		if size > less(c.MemoryBytes, c.reading.UsedBytes) {
			return false
		}
	}
	return true
}

// awaited is how much of a run's memory is to come back to a card.
func (c *card) awaited(run *pb.Run) uint64 {
	return less(run.GetParking().GetGpuBytes()[c.UUID], c.bytes(only(run)))
}

// unpark undoes a parking, however far it had got.
func (e *Enforcer) unpark(ctx context.Context, run *pb.Run, besideOwner bool) error {
	if parking := proto.CloneOf(run.GetParking()); len(parking.GetGpuProcesses()) > 0 && len(e.cards()) > 0 {
		e.restoring.Lock()
		defer e.restoring.Unlock()
		// A restore that finds no room cannot be tried again, so the last look comes just before it.
		if err := e.read(ctx, e.cardsOf(run.GetLaunch().GetAllowance().GetGpus())...); err != nil {
			return err
		}
		e.mu.Lock()
		ready := e.fits(run, besideOwner) && (run.GetStopAt() != 0 || e.claimOn(run) == "")
		e.mu.Unlock()
		if !ready {
			return nil
		}
		parking.Still = false
		if err := e.Supervisor.Park(reconcile.KeyOf(run), parking); err != nil {
			return err
		}
		var swaps []gpu.Swap
		for card, before := range parking.GetGpusBefore() {
			swaps = append(swaps, gpu.Swap{Before: before, After: card})
		}
		err := step(ctx, e.driver, copyTime(parking), run, parking, gpu.Parked,
			func(ctx context.Context, pid int) error { return e.driver.Restore(ctx, pid, swaps...) })
		if err == nil {
			err = step(ctx, e.driver, lockWithin, run, parking, gpu.Locked, e.driver.Unlock)
		}
		if err != nil && ctx.Err() == nil {
			return errors.Join(err, e.Supervisor.Stop(reconcile.KeyOf(run),
				fmt.Sprintf("was stopped, as it could not be put back on its GPU: %v", err)))
		}
		if err != nil {
			return err
		}
		_ = e.read(ctx, e.cardsOf(run.GetLaunch().GetAllowance().GetGpus())...) // The next restore reads them too.
	}
	return e.Supervisor.Park(reconcile.KeyOf(run), nil)
}
