//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
)

// Work with `migrate: process` is never asked to stop. It is frozen and dumped, and its process is then kept for as long as a move
// might be reverted. To the leader that is a guest which has stopped, and thawing or restoring it is the next attempt's start.

// restored stands in for a move's id, for an image that has served its purpose.
const restored = "restored"

func portable(spec *pb.Spec) bool { return spec.GetMigrate() == pb.Migrate_MIGRATE_PROCESS }

func keyOf(run *pb.Run) string { return run.GetLaunch().GetKey() }

// digest covers what a process was started with, and leaves out what may change under one that carries on.
func digest(spec *pb.Spec) string {
	fixed := proto.CloneOf(spec)
	fixed.Id, fixed.Ship, fixed.ShipDigest = "", "", cmp.Or(spec.GetShipDigest(), spec.GetShip())
	fixed.Batch, fixed.Fallback, fixed.SnapshotEvery, fixed.Demoted = nil, pb.Fallback_FALLBACK_UNSPECIFIED, nil, false
	fixed.Needs = &pb.Needs{Ports: spec.GetNeeds().GetPorts(), Gpus: spec.GetNeeds().GetGpus()}
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(fixed) // It came to us encoded.
	return content.Sum(encoded).String()[:24]
}

// demotes reports whether the owner's own work has to be confined here, lest its process get more than it has had on another member.
// That is the leader's word, and never the image's.
func (a *agent) demotes(spec *pb.Spec, order *pb.Order) bool {
	most := order.GetPrivilege()
	return portable(spec) && spec.GetUser() == a.Owner && most != pb.Privilege_PRIVILEGE_UNSPECIFIED && most < a.ownersOwn.privilege()
}

func (a *agent) demote(spec *pb.Spec, order *pb.Order) *pb.Spec {
	if demoted := a.demotes(spec, order); demoted != spec.GetDemoted() {
		spec = proto.CloneOf(spec)
		spec.Demoted = demoted
	}
	return spec
}

// makePortable refuses work that this member could not restore, whatever the leader says.
func (w *worker) makePortable(l *pb.Launch, v view, t tenant, tmp string, fresh bool) error {
	can := w.agent.support.Facts()
	if !can.GetOwners() || t.confinement != nil && !can.GetOthers() {
		return errors.New("could not start: this member cannot move processes, as " + can.GetLack())
	}
	platform := proto.CloneOf(can.GetPlatform())
	if platform.GpuModel = w.agent.warden.Model(v.order.GetGpus()); len(v.order.GetGpus()) == 0 {
		platform.GpuDriver = ""
	}
	l.Portable = &pb.Portable{
		Work: l.GetPath(), Home: t.home, Tmp: tmp, Criu: w.agent.support.CRIU, Privilege: t.privilege(),
		Fallback: v.spec.GetFallback(), Digest: digest(v.spec), Platform: platform,
	}
	if t.confinement == nil && fresh {
		if err := errors.Join(content.RemoveAll(tmp), os.Mkdir(tmp, 0o700), t.takeOver(tmp)); err != nil {
			return err
		}
	}
	return nil
}

// addProcess adds the facts of work that moves as a process.
func (v *view) addProcess() {
	f, order := &v.facts, v.order
	unwanted := order == nil || order.GetDiscard() || order.GetCollect()
	if kept := v.Kept; kept != nil {
		imaged := kept.GetHold().GetTrouble() == ""
		outdated := v.spec != nil && (digest(v.spec) != kept.GetLaunch().GetPortable().GetDigest() ||
			imaged && order.GetGoal() == pb.Goal_GOAL_RUN && !slices.Equal(order.GetGpus(), kept.GetLaunch().GetAllowance().GetGpus()))
		f.Superfluous = unwanted || outdated || imaged && order.GetGoal() == pb.Goal_GOAL_STOP && order.GetMove() == ""
	}
	f.Portable, f.Dumpable = portable(v.spec), !unwanted && v.process() != nil
	if order.GetGoal() == pb.Goal_GOAL_RUN {
		// A move can be reverted before its order to stop has been seen.
		l := v.LastGuest.GetLaunch()
		overtaken := f.Dumpable && !f.Started && v.spec != nil && digest(v.spec) == l.GetPortable().GetDigest() && slices.Equal(order.GetGpus(), l.GetAllowance().GetGpus())
		f.Frozen = overtaken || v.Guest.GetHold() != nil && living(v.Guest) && v.Guest.GetStopAt() == 0
	}
	f.ImageDue = f.Dumpable && v.imagedFor != v.imageWanted()
}

// process returns the guest that is running, if it is portable.
func (v view) process() *pb.Run {
	if run := v.LastGuest; run.GetUpAt() != 0 && living(run) && run.GetStopAt() == 0 && run != v.Kept {
		return run
	}
	return nil
}

// imageWanted names the move whose target is to copy a first image while the guest runs on.
func (v view) imageWanted() string {
	if v.order.GetReader() == "" {
		return ""
	}
	return v.order.GetMove()
}

func (w *worker) processReport(v view) *pb.ProcessReport {
	launched := v.LastGuest.GetLaunch().GetPortable()
	if launched == nil && !portable(v.spec) {
		return nil
	}
	r := &pb.ProcessReport{Imaged: w.files.Dump.Current(), Trouble: brief(v.trouble), Misfit: v.attempt.misfit}
	if v.LastGuest.GetUpAt() != 0 {
		r.Platform, r.Privilege = launched.GetPlatform(), launched.GetPrivilege()
	}
	if trouble := v.Kept.GetHold().GetTrouble(); trouble != "" {
		r.Trouble, r.Stays = trouble, true
	}
	return r
}

func (w *worker) noteTrouble(err error) {
	w.update(func(s *state) {
		if s.trouble = ""; err != nil {
			s.trouble = err.Error()
		}
	})
}

// thaw lets a guest that is held carry on, as the order's attempt.
func (w *worker) thaw(v view) error {
	run := v.LastGuest
	req := &pb.HoldRun{Key: keyOf(run), Attempt: v.order.GetAttempt()}
	if run.GetLaunch().GetLeaseUntil() != 0 {
		req.LeaseUntil = int64(w.agent.leaseFor(w, v.order.GetAttempt()))
	}
	if err := w.files.Dump.Settle(); err != nil {
		return fmt.Errorf("could not be thawed: %w", err)
	}
	w.update(func(s *state) { s.imagedFor = restored })
	return w.letGo(req)
}

func (w *worker) letGo(req *pb.HoldRun) error {
	defer w.agent.warden.Review()
	if err := w.agent.keeper.Hold(req); errors.Is(err, supervisor.ErrUnreachable) {
		return err
	}
	return nil // Any other means that it is ending.
}

// carryOn starts the guest from its image, and reports whether there was one to start from.
func (w *worker) carryOn(ctx context.Context, v view) (found bool, err error) {
	if !portable(v.spec) && v.LastGuest.GetLaunch().GetPortable() == nil {
		return false, nil
	}
	if !w.files.Dump.Current() {
		return false, w.files.Dump.Clear()
	}
	image, err := w.files.Dump.Describe()
	if err == nil && image.GetWork() != digest(v.spec) {
		return false, w.files.Dump.Clear()
	}
	if err == nil {
		err = w.restoreProcess(ctx, v, image)
	}
	if _, failed := errors.AsType[unrestored](err); !failed && (err == nil || image != nil) {
		return true, err
	}
	// In a move the source still has the process, which is better than any fallback.
	if w.noteTrouble(err); v.spec.GetFallback() != pb.Fallback_FALLBACK_RESTART || v.order.GetMove() != "" {
		return true, fmt.Errorf("could not start: %w", err)
	}
	return false, w.files.Dump.Clear()
}

// unrestored is a failure that is the image's, and that a start from the directory would not meet.
type unrestored struct{ error }

func (w *worker) restoreProcess(ctx context.Context, v view, image *pb.Image) (err error) {
	ctx, end := tracing.Start(ctx, w.agent.tracer, "restore", v.attributes()...)
	defer func() { end(err) }()
	w.say("is being restored")
	if err := w.checkFit(v, image); err != nil {
		return unrestored{err}
	}
	image.Mapped = nil
	l, err := w.launchGuest(ctx, v, image)
	if l == nil {
		return err
	}
	// Whatever becomes of the launch, it is waited for: only then is it known whether the image has been used.
	run, err := w.awaitRestore(ctx, l)
	if err != nil || run.GetUpAt() != 0 {
		w.update(func(s *state) { s.imagedFor = restored })
		return err
	}
	if err := errors.Join(w.files.Dump.MarkCurrent(), w.agent.keeper.Forget(l.GetKey()), ctx.Err()); err != nil {
		return err
	}
	if run.GetInterrupted() {
		return errAgain
	}
	return unrestored{errors.New(strings.TrimPrefix(run.GetDetail(), "could not start: "))}
}

// dress turns a launch into the restore of an image.
func (w *worker) dress(l *pb.Launch, image *pb.Image) (err error) {
	if !slices.Equal(l.GetPorts(), image.GetPorts()) {
		return unrestored{fmt.Errorf("its process could not be restored: it knows its ports as %v, which are not all free here", image.GetPorts())}
	}
	if l.Portable.ImageDir, err = w.files.Dump.Adapt(l); err != nil {
		return unrestored{fmt.Errorf("its process could not be restored: %w", err)}
	}
	l.Portable.Image, l.Portable.Platform = image, image.GetPlatform()
	return w.files.Dump.Outdate()
}

func (w *worker) awaitRestore(ctx context.Context, l *pb.Launch) (*pb.Run, error) {
	for {
		runs, current := w.agent.keeper.RunsOf(w.name, "")
		i := slices.IndexFunc(runs, func(run *pb.Run) bool { return keyOf(run) == l.GetKey() })
		switch {
		case !current || i < 0:
			return nil, supervisor.ErrUnreachable
		case runs[i].GetEnded() || runs[i].GetUpAt() != 0:
			return runs[i], nil
		case ctx.Err() != nil:
			_ = w.agent.keeper.Stop(l.GetKey(), "was stopped") // The next look shows whether it is in reach.
			time.Sleep(settleEvery)
		default:
			w.await(ctx, lookEvery)
		}
	}
}

// checkFit looks for the libraries that a process has loaded, where its guest would.
func (w *worker) checkFit(v view, description *pb.Image) error {
	t, err := w.agent.tenant(v.spec)
	if err != nil {
		return err
	}
	why := criu.Misfit(description, func(path string) bool {
		return t.confinement == nil || sandbox.Shows(t.confinement, w.agent.Private, path)
	})
	if why == "" {
		return nil
	}
	w.update(func(s *state) {
		s.attempt.misfit = &pb.Misfit{Why: brief(why), Stamp: w.agent.support.Facts().GetStamp()}
	})
	return errors.New("its process could not be restored: this member " + why)
}
