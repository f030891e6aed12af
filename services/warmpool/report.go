package warmpool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/forecast"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

// A page of the fullest pools stays under one message.
const poolsPerPage, runnersShown = 8, 100

func (n name) String() string { return n.keyspace + "/" + n.name }

func (s *service) report(ctx context.Context, caller string, req *pb.ListRequest) (*pb.PoolPage, error) {
	reach := &pb.Reach{All: caller == fleet.Admin || caller == fleet.Metrics}
	if !reach.GetAll() {
		if err := s.ask(ctx, bus.Reach, &pb.NameRequest{Name: caller}, reach); err != nil {
			return nil, noLeader(err)
		}
	}
	return inLoop(ctx, s, func(answer func(*pb.PoolPage, error)) {
		// The caller may have just applied a pool.
		if s.list(ctx); s.listedAt.IsZero() {
			answer(nil, noLeader(s.leaderErr))
			return
		}
		page, last := &pb.PoolPage{}, ""
		for _, id := range slices.SortedFunc(maps.Keys(s.pools),
			func(a, b name) int { return cmp.Compare(a.String(), b.String()) }) {
			if id.String() <= req.GetAfter() || !reach.GetAll() && !slices.Contains(reach.GetKeyspaces(), id.keyspace) {
				continue
			}
			if len(page.GetPools()) == poolsPerPage {
				page.Next = last
				break
			}
			page.Pools, last = append(page.Pools, s.pools[id].view(time.Now(), s.leaderErr)), id.String()
		}
		answer(page, nil)
	})
}

func noLeader(err error) error {
	if bus.Transient(err) {
		return fleet.Refuse(fleet.TryLater, "the warm-pool service is waiting for a leader or the bus (%v); "+
			"if no leader is running, start one with `sublet serve leader`", err)
	}
	return err
}

func (p *pool) view(now time.Time, leaderErr error) *pb.PoolView {
	src, target := p.source, p.target(now)
	view := &pb.PoolView{
		Keyspace: p.id.keyspace, Name: p.id.name, Repository: p.GetRepository(), Labels: p.GetLabels(), Max: p.GetMax(),
		Closing: p.deleting(),
		Target:  uint32(target.Runners), Reason: target.Reason, Queued: uint32(src.queued(p.id.name)),
		Problem:  strings.ToValidUTF8(strings.Join(p.problems(now, leaderErr), ". Also, "), "?"),
		PolledAt: timestamp(src.polls.from), WebhookAt: timestamp(src.webhookAt),
	}
	view.Warm, _ = p.warmAt(now)
	if src.polls.from.IsZero() && !p.deleting() {
		view.Target, view.Reason = 0, "none until GitHub has answered"
	}
	counts := map[string]*uint32{
		"waiting": &view.Waiting, "starting": &view.Starting, "idle": &view.Idle, "busy": &view.Busy,
	}
	for _, r := range p.sorted() {
		state := r.shownAs()
		if count := counts[state]; count != nil {
			*count++
		}
		if len(view.GetRunners()) < runnersShown {
			view.Runners = append(view.Runners, &pb.PoolRunner{
				Name: r.GetName(), State: state, Member: r.GetMember(),
				Detail: clip(cmp.Or(r.GetDetail(), r.GetRunner().GetYield())), JobId: r.GetRunner().GetJobId(),
			})
		}
	}
	var waited time.Duration
	for _, j := range src.jobs.all {
		if j.pool == p.id.name {
			if view.Jobs, waited = view.GetJobs()+1, waited+j.Waited; j.foundRunner {
				view.WarmJobs++
			}
		}
	}
	jobs := max(view.GetJobs(), 1)
	view.WarmShare, view.MeanWait = float64(view.GetWarmJobs())/float64(jobs), durationpb.New(waited/time.Duration(jobs))
	return view
}

func timestamp(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}

func (r *runner) shownAs() string {
	switch {
	case r.failed:
		return "failed"
	case r.ended() || r.leaving || r.GetState() == pb.RunnerState_RUNNER_STATE_STOPPING:
		return "stopping"
	case r.busy():
		return "busy"
	case r.state() == forecast.WaitingForRoom:
		return "waiting"
	case r.online:
		return "idle"
	}
	return "starting"
}

func (p *pool) problems(now time.Time, leaderErr error) (problems []string) {
	add := func(text string) {
		if text != "" && !slices.Contains(problems, text) {
			problems = append(problems, text)
		}
	}
	addErr := func(format string, err error) {
		if err != nil {
			add(fmt.Sprintf(format, err))
		}
	}
	src := p.source
	add(p.problem)
	add(p.refusal())
	addErr("%v", noLeader(leaderErr))
	addErr("%v", cmp.Or(src.err, src.polls.skipped))
	addErr("the leader starts no runner: %v", p.startErr)
	addErr("its history cannot be loaded or saved: %v", src.history.storeErr)
	if len(p.GetSpec().GetCommand()) == 0 {
		addErr("%v", src.downloads.err)
	}
	if now.Sub(src.reruns.refusedAt) < refusalShown {
		addErr("%v", src.reruns.refusal)
	}
	if src.err == nil {
		addErr("its past runs are not all read: %v", src.history.readErr)
	}
	if p.failures > 0 {
		next := "`sublet logs` has its output"
		if wait := p.heldUntil().Sub(now); wait > 0 {
			next += ", and the next starts in " + units.Seconds(max(wait, time.Second))
		}
		add(fmt.Sprintf("%s failed in a row, lastly %.400s; %s", units.Count(p.failures, "runner"), p.failure, next))
	}
	noRoom, stuck := "", error(nil)
	for _, r := range p.sorted() {
		switch {
		case r.GetState() == pb.RunnerState_RUNNER_STATE_WAITING && r.GetRunner().GetWanted() && r.GetDetail() != "":
			noRoom = fmt.Sprintf("a job's runner, %s, waits: %.400s", r.GetName(), r.GetDetail())
		case r.GetState() == pb.RunnerState_RUNNER_STATE_STARTING && actions.Transient(p.registerErr):
			stuck = p.registerErr
		case !r.deregistered && r.removeErr != nil && !errors.Is(r.removeErr, actions.ErrBusy):
			stuck = r.removeErr
		}
	}
	add(noRoom)
	addErr("%v", stuck)
	return problems
}
