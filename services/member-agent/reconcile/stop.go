package reconcile

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ExitOverdue is the exit code of work that is out of time, as it is that of timeout.
const ExitOverdue = 124

const beganAgain = "began again from the start"

func stop(ctx context.Context, r *Reconciler, v View) error {
	r.store.BeforeStop(ctx, v)
	return stopAll(ctx, r, v)
}

// stopAll ends the directory's processes, and returns once they are gone.
func stopAll(ctx context.Context, r *Reconciler, v View) (err error) {
	ctx, end := r.host.Span(ctx, "save and exit", v.Order)
	defer func() { end(err, attribute.Bool("killed", r.View().LastGuest.GetKilled())) }()
	why := "was stopped"
	if move := v.Order.GetMove(); move != "" {
		why += " for " + move
	}
	for begun := false; ; {
		if !begun {
			begun, err = beginStop(r, why)
		}
		if err != nil || begun && len(r.View().Alive) == 0 {
			return err
		}
		if !r.await(ctx, LookEvery) {
			return ctx.Err()
		}
	}
}

// beginStop holds back the stop of a parked guest that could not wake, for as long as the owner might yet leave.
// Then it is killed as it is.
func beginStop(r *Reconciler, why string) (begun bool, err error) {
	v := r.View()
	if slices.ContainsFunc(v.Alive, func(run *pb.Run) bool { return run.GetParking() != nil }) {
		// Two guests must not both count on the same room.
		r.member.waking.Lock()
		defer r.member.waking.Unlock()
	}
	yield := r.yield(v)
	if yield.GetStuck() {
		if !unwanted(r.newest()) && yield.GetSince().AsDuration() < r.member.parkFor() {
			r.Progress()
			r.Say("is parked, and waits for room on its GPU to wake and save in")
			return false, nil
		}
		// What is lost is the time that it had run since it last wrote a file.
		parkedAt := r.host.Scheduler.Wall().Add(time.Duration(v.LastGuest.GetParkedAt()) - r.now())
		unsaved := min(Ran(v.LastGuest, v.now), max(parkedAt.Sub(r.store.LastWritten()), 0))
		r.update(func(s *state) { s.attempt.unsaved = durationpb.New(unsaved) })
	}
	for _, run := range v.Alive {
		err = cmp.Or(err, r.Runtime.Stop(&pb.StopRun{Key: KeyOf(run), Why: why, Kill: yield.GetStuck()}))
	}
	return true, err
}

func expire(ctx context.Context, r *Reconciler, v View) error {
	r.store.BeforeStop(ctx, v)
	why := "ran out of its time of " + units.Duration(v.Spec.GetBatch().GetTime().AsDuration())
	return r.Runtime.Stop(&pb.StopRun{Key: KeyOf(v.Guest), Why: why, ExitCode: ExitOverdue})
}

// voidRepeat ends an attempt that has begun again among an earlier one's files. It reports whether it has.
func voidRepeat(r *Reconciler, v View) bool {
	if v.Guest == nil || v.Guest.GetSignalledUnix() != 0 || v.Facts.Collected || !r.store.Repeats() {
		return false
	}
	// It has shown that it can run here, so a move that has brought it is not to be reverted for this end.
	attempt := v.Order.GetAttempt()
	if r.amend(func(record *pb.DirectoryRecord) { record.VoidAttempt, record.ProvedAttempt = attempt, attempt }) != nil {
		return false
	}
	// However it ends, it does not count.
	_ = r.Runtime.Stop(&pb.StopRun{Key: KeyOf(v.Guest), Why: beganAgain, Kill: true})
	return true
}

// passOnLimit gives a running subtask the memory that it has been modified to have.
func passOnLimit(r *Reconciler, v View) {
	limit := v.Spec.GetNeeds().GetMemoryBytes()
	if v.Facts.Alive && v.Guest != nil && v.Spec != nil && v.Guest.GetLaunch().GetAllowance().GetMemoryBytes() != limit {
		_ = r.host.Supervisor.Limit(KeyOf(v.Guest), limit) // The next look tries again.
	}
}
