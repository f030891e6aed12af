//go:build linux

package warden

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

const (
	// lockWithin covers a long kernel, which a lock waits for, and the driver's loading.
	lockWithin = 5 * time.Second
	// A copy is given about five times what it has been measured to take.
	copyWithin, copyPerGiB = 10 * time.Second, 2 * time.Second
)

// park takes a run off its cards and then holds it still. The order matters: the driver's calls hang on a stopped process.
func (w *Warden) park(ctx context.Context, run *pb.Run, why string) error {
	return w.takeAside(ctx, run, why, func(err error) error {
		return cmp.Or(ctx.Err(), w.Keeper.Stop(keyOf(run), fmt.Sprintf("was stopped, as %s and it could not be parked: %v", why, err)))
	})
}

func (w *Warden) takeAside(ctx context.Context, run *pb.Run, why string, refused func(error) error) error {
	parking := proto.CloneOf(cmp.Or(run.GetParking(), &pb.Parking{}))
	w.mu.Lock()
	fresh, sizes := w.unparked(run), map[string]uint64{}
	for _, c := range w.cards {
		if size := max(c.bytes(only(run)), parking.GetGpuBytes()[c.UUID]); size > 0 {
			sizes[c.UUID] = size
		}
	}
	w.mu.Unlock()
	if parking.Why = why; len(fresh) > 0 || len(parking.GetGpuProcesses()) > 0 && !parking.GetStill() {
		err := w.Driver.CanPark()
		if err == nil {
			parking.Still, parking.GpuProcesses, parking.GpuBytes = false, append(parking.GpuProcesses, fresh...), sizes
			if err := w.Keeper.Park(keyOf(run), parking); err != nil {
				return err
			}
			err = w.takeOff(ctx, run, parking)
		}
		if err != nil {
			return refused(err)
		}
	}
	parking.Still = true
	return w.Keeper.Park(keyOf(run), parking)
}

// takeOff locks first, which gives the owner the card's time at once. Its memory follows.
func (w *Warden) takeOff(ctx context.Context, run *pb.Run, parking *pb.Parking) error {
	if err := w.step(ctx, lockWithin, run, parking, gpu.Running, w.Driver.Lock); err != nil {
		return err
	}
	spare, err := spareMemory()
	if err != nil {
		return err
	}
	w.mu.Lock()
	var size uint64
	for _, c := range w.cards {
		size += c.bytes(only(run))
	}
	w.promised += size
	short := w.promised > uint64(max(spare, 0))
	w.mu.Unlock()
	defer func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.promised -= size
	}()
	if short {
		return fmt.Errorf("the host has no room for its %s of GPU memory", units.Size(size))
	}
	if err := w.step(ctx, copyTime(parking), run, parking, gpu.Locked, w.Driver.Checkpoint); err != nil {
		return err
	}
	_ = w.read(ctx, w.cardsOf(run.GetLaunch().GetAllowance().GetGpus())...) // It only brings forward the news that they are empty.
	return nil
}

func copyTime(parking *pb.Parking) time.Duration {
	most := copyWithin
	for _, size := range parking.GetGpuBytes() {
		most += time.Duration(size/units.GiB) * copyPerGiB
	}
	return most
}

// step makes a call for each process that is in the state from. They go side by side, since one may be waiting for another.
func (w *Warden) step(ctx context.Context, within time.Duration, run *pb.Run, parking *pb.Parking, from gpu.State, call func(context.Context, int) error) error {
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
			state, err := w.Driver.State(ctx, pid)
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

// fits reports whether a run's GPU memory could go back on its cards. Beside the owner, their reserve must be left over,
// and so must room for the runs that are ahead of it.
func (w *Warden) fits(run *pb.Run, besideOwner bool, ahead ...*pb.Run) bool {
	for _, c := range w.cards {
		size := c.awaited(run)
		if size == 0 {
			continue
		}
		if besideOwner {
			size += w.Standing().GPUReserveBytes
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
func (w *Warden) unpark(ctx context.Context, run *pb.Run, besideOwner bool) error {
	if parking := proto.CloneOf(run.GetParking()); len(parking.GetGpuProcesses()) > 0 && w.Driver != nil {
		w.restoring.Lock()
		defer w.restoring.Unlock()
		// A restore that finds no room cannot be tried again, so the last look comes just before it.
		if err := w.read(ctx, w.cardsOf(run.GetLaunch().GetAllowance().GetGpus())...); err != nil {
			return err
		}
		w.mu.Lock()
		ready := w.fits(run, besideOwner) && (run.GetStopAt() != 0 || w.claim(run.GetLaunch().GetAllowance()) == "")
		w.mu.Unlock()
		if !ready {
			return nil
		}
		parking.Still = false
		if err := w.Keeper.Park(keyOf(run), parking); err != nil {
			return err
		}
		var swaps []gpu.Swap
		for card, before := range parking.GetGpusBefore() {
			swaps = append(swaps, gpu.Swap{Before: before, After: card})
		}
		err := w.step(ctx, copyTime(parking), run, parking, gpu.Parked, func(ctx context.Context, pid int) error { return w.Driver.Restore(ctx, pid, swaps...) })
		if err == nil {
			err = w.step(ctx, lockWithin, run, parking, gpu.Locked, w.Driver.Unlock)
		}
		if err != nil && ctx.Err() == nil {
			return errors.Join(err, w.Keeper.Stop(keyOf(run), fmt.Sprintf("was stopped, as it could not be put back on its GPU: %v", err)))
		}
		if err != nil {
			return err
		}
		_ = w.read(ctx, w.cardsOf(run.GetLaunch().GetAllowance().GetGpus())...) // The next restore reads them too.
	}
	return w.Keeper.Park(keyOf(run), nil)
}
