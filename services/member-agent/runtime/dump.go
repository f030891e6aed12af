//go:build linux

package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/rewind"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

const (
	settleEvery = 2 * time.Millisecond
	// stillWithin allows for a process that is waiting for a slow disk.
	stillWithin = 30 * time.Second
	firstNudge  = 200 * time.Millisecond
	// mostInGap takes half a second at 1 Gb/s.
	mostInGap = 64 << 20
)

// Park returns once every thread of a live process has stopped.
func (g *Guest) Park(ctx context.Context, run *pb.Run) error {
	key := reconcile.KeyOf(run)
	if err := g.Enforcer.Still(ctx, key); err != nil {
		return fmt.Errorf("it could not be held still: %w", err)
	}
	for began, nudgeAfter := time.Now(), firstNudge; time.Since(began) < stillWithin; bus.Pause(ctx, settleEvery) {
		pids, err := g.Processes(run)
		frozen := !slices.ContainsFunc(pids, func(pid int) bool { return !proc.Frozen(pid) })
		// CRIU drops whichever signal comes first in place of a waiting SIGSTOP, and then fails. Continuing the process
		// takes that SIGSTOP away.
		if err != nil || frozen && !slices.ContainsFunc(pids, proc.StoppedTwice) {
			return err
		}
		// One that has called vfork cannot stop until its child has got on a little.
		if frozen || time.Since(began) > nudgeAfter {
			nudgeAfter *= 2
			still := g.reconciler.View().LastGuest.GetParking()
			moving := proto.CloneOf(cmp.Or(still, &pb.Parking{}))
			moving.Still = false
			err := g.Supervisor.Park(key, moving)
			time.Sleep(settleEvery)
			if err := errors.Join(err, g.Supervisor.Park(key, still)); err != nil {
				return err
			}
		}
	}
	return errors.New("it would not stand still")
}

// Hold leaves it to the enforcer to wake a process that is let go, like any that is parked.
func (g *Guest) Hold(hold *pb.HoldRun) error {
	defer g.Enforcer.Review()
	return g.Supervisor.Hold(hold)
}

// Dump lets a move's target follow the last dump, whose time is part of the gap.
func (g *Guest) Dump(ctx context.Context, v reconcile.View) error {
	pids, err := g.Processes(v.LastGuest)
	if err != nil {
		return err
	}
	if err := g.obstacle(ctx, v, pids); err != nil {
		return err
	}
	var follow func(<-chan struct{})
	if v.Order.GetGoal() == pb.Goal_GOAL_STOP && v.Order.GetReader() != "" {
		follow = func(written <-chan struct{}) { g.Dir.PublishDump(ctx, written) }
	}
	if err := g.Dir.Dump.Dump(v.LastGuest, pids, follow); err != nil {
		return err
	}
	rewind.AddMarks(g.Dir)
	return nil
}

// PreDump declines a guest that has much on a card, in shared memory, in temporary files or in HOME. Only a dump reads
// those, and standing still for one costs less than sending them in the gap.
func (g *Guest) PreDump(ctx context.Context, v reconcile.View) error {
	run := v.LastGuest
	pids, err := g.Processes(run)
	if err != nil {
		return err
	}
	if len(run.GetLaunch().GetAllowance().GetGpus()) > 0 || beyondPreDump(run, pids) > mostInGap {
		return errors.New("too much of it is not in its own memory")
	}
	size := proc.Memory(pids, 0)
	if err := g.Dir.Member.Disk.Room(2 * size); err != nil {
		return err
	}
	return g.Dir.Dump.PreDump(ctx, run, pids, size)
}

// beyondPreDump stops counting once it is past mostInGap.
func beyondPreDump(run *pb.Run, pids []int) uint64 {
	total, _ := proc.SharedFiles(pids)
	total += homeBytes(run)
	for _, pid := range pids {
		if process, err := procfs.NewProc(pid); err == nil {
			status, _ := process.NewStatus() // It has ended.
			total += status.RssShmem
		}
	}
	_ = filepath.WalkDir(run.GetLaunch().GetPortable().GetTmp(), func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil //nolint:nilerr // It has been removed.
		}
		if info, err := entry.Info(); err == nil {
			total += max(uint64(info.Size()), uint64(os.Getpagesize()))
		}
		if total > mostInGap {
			return fs.SkipAll
		}
		return nil
	})
	return total
}

// Misfit looks for the libraries that a process has loaded, where its guest would.
func (g *Guest) Misfit(v reconcile.View, dump *pb.Image) (*pb.Misfit, error) {
	u, err := g.Users.of(v.Spec)
	if err != nil {
		return nil, err
	}
	shows := func(path string) bool {
		return u.confinement == nil || sandbox.Shows(u.confinement, g.Users.Private, path)
	}
	why := criu.Misfit(dump, shows)
	if before := len(dump.GetGpus()) + len(dump.GetOtherGpus()); len(dump.GetGpuProcesses()) > 0 &&
		before > len(g.Enforcer.OtherCards(nil)) {
		why = fmt.Sprintf("has fewer cards than the %d that the process has seen", before)
	}
	if why != "" {
		return &pb.Misfit{Why: reconcile.Brief(why), Stamp: g.CRIU.Facts().GetStamp()}, nil
	}
	return nil, nil
}

// addPortable makes a launch that of a live process. It refuses work that this member could not restore, whatever the
// leader says.
func (g *Guest) addPortable(l *pb.Launch, v reconcile.View, u user, tmp string) error {
	can := g.CRIU.Facts()
	if !can.GetOwners() || u.confinement != nil && !can.GetOthers() {
		return errors.New("could not start: this member cannot move processes, as " + can.GetLack())
	}
	if err := checkDumpable(v.Spec); err != nil {
		return fmt.Errorf("could not start: %w", err)
	}
	platform := proto.CloneOf(can.GetPlatform())
	if platform.GpuModel = g.Enforcer.Model(v.Order.GetGpus()); len(v.Order.GetGpus()) == 0 {
		platform.GpuDriver = ""
	}
	l.Portable = &pb.Portable{
		Work: l.GetPath(), Home: u.home, Tmp: tmp, Criu: g.CRIU.CRIU, Privilege: u.privilege(),
		Digest: reconcile.Digest(v.Spec), Platform: platform,
	}
	if len(v.Order.GetGpus()) > 0 {
		l.Portable.OtherGpus = g.Enforcer.OtherCards(v.Order.GetGpus())
	}
	return nil
}

// addDump turns a launch into a restore.
func (g *Guest) addDump(ctx context.Context, l *pb.Launch, v reconcile.View, dump *pb.Image) (err error) {
	// Its mode may have been changed while it rested.
	if l.GetPortable() == nil {
		u, err := g.userFor(ctx, v, l)
		if err = cmp.Or(err, g.addPortable(l, v, u, l.GetSandbox().GetTmp())); err != nil {
			return reconcile.Unrestorable{Err: err}
		}
	}
	if slices.Equal(l.GetPorts(), dump.GetPorts()) {
		l.Portable.ImageDir, err = g.Dir.Dump.Adapt(l)
	} else {
		err = fmt.Errorf("it knows its ports as %v, which are not all free here", dump.GetPorts())
	}
	if err != nil {
		return reconcile.Unrestorable{Err: fmt.Errorf("its process could not be restored: %w", err)}
	}
	// Its libraries have been looked for, and the list is long. The restore reads the rest from the dump itself.
	dump.Mapped, dump.Connections, dump.Databases = nil, nil, nil
	l.Portable.Image, l.Portable.Platform = dump, dump.GetPlatform()
	return g.Dir.Dump.Outdate()
}
