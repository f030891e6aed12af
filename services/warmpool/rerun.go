package warmpool

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/forecast"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	maxReruns = 200
	// refusalShown is how long `pools` tells of a re-run that GitHub would not do.
	refusalShown = time.Hour
)

// reruns are a source's interrupted jobs, oldest first.
type reruns struct {
	all       []*pb.CiRerun
	running   bool
	next      time.Time
	refusal   error
	refusedAt time.Time
}

// noteInterrupted has a job re-run, unless it is itself the re-run of one that was interrupted.
func (src *source) noteInterrupted(j *job, pool string) {
	rs := &src.reruns
	rs.all = slices.DeleteFunc(rs.all,
		func(r *pb.CiRerun) bool { return time.Since(r.GetAt().AsTime()) > forecast.HistorySpan })
	if slices.ContainsFunc(rs.all, func(r *pb.CiRerun) bool {
		return r.GetRunner() == j.Runner || r.GetRun() == j.Run && r.GetJobName() == j.Name && r.GetAttempt() < j.Attempt
	}) {
		return
	}
	rs.all = append(rs.all[max(len(rs.all)+1-maxReruns, 0):], &pb.CiRerun{
		Repository: j.Repository, Run: j.Run, Attempt: j.Attempt, JobName: j.Name, Runner: j.Runner, Pool: pool,
		At: timestamppb.Now(),
	})
	src.history.changes++
}

// rerun tries the first job due of each run; a second has to wait for the attempt that the first begins.
func (s *service) rerun(ctx context.Context, src *source) {
	rs := &src.reruns
	if rs.running || src.err != nil || time.Now().Before(rs.next) {
		return
	}
	var due []*pb.CiRerun
	for _, r := range rs.all {
		if !r.GetDone() && !slices.ContainsFunc(due, func(other *pb.CiRerun) bool { return other.GetRun() == r.GetRun() }) {
			due = append(due, r)
		}
	}
	if rs.running = len(due) > 0; !rs.running {
		return
	}
	s.asyncFor(ctx, src, func(ctx context.Context, client *actions.Client) func() {
		errs := make([]error, len(due))
		for i, r := range due {
			errs[i] = client.Rerun(ctx, r.GetRepository(), r.GetRun(), r.GetRunner())
		}
		return func() {
			rs.running, rs.next = false, time.Now().Add(max(s.PollEvery, client.Backoff(int64(len(due)))))
			for i, err := range errs {
				s.reran(src, due[i], err)
			}
		}
	})
}

func (s *service) reran(src *source, r *pb.CiRerun, err error) {
	if errors.Is(err, actions.ErrRunGoesOn) || actions.Transient(err) {
		return
	}
	if err != nil {
		// A permission can be granted, and a run that someone else restarted can end, so only time ends the trying.
		if src.reruns.refusal, src.reruns.refusedAt = err, time.Now(); time.Since(r.GetAt().AsTime()) < forecast.ForgetAfter {
			src.reruns.next = time.Now().Add(slowEvery)
			return
		}
	} else {
		src.reruns.refusal = nil
		s.Log.Info("an interrupted job has been seen to",
			"repository", r.GetRepository(), "run", r.GetRun(), "job", r.GetJobName())
	}
	r.Done, src.polls.expedited = true, true
	src.history.changes++
}
