package warmpool

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// fetch reads every page of the leader's list.
func (s *service) fetch(ctx context.Context) (*pb.PoolList, error) {
	list := &pb.PoolList{}
	for req := (&pb.PoolListRequest{BoxKey: s.boxKey.Public()}); ; {
		page := &pb.PoolList{}
		if err := s.ask(ctx, bus.Runners, req, page); err != nil {
			return nil, err
		}
		list.Pools, list.Incarnation = append(list.Pools, page.GetPools()...), page.GetIncarnation()
		if req.After = page.GetNext(); req.GetAfter() == "" {
			return list, nil
		}
	}
}

// list brings pools, runners and sources into line with the leader's list.
func (s *service) list(ctx context.Context) {
	list, err := s.fetch(ctx)
	if err != nil && s.leaderErr == nil && !bus.Transient(err) && ctx.Err() == nil {
		s.Log.Warn("cannot list the pools", "error", err)
	}
	if s.leaderErr = err; err != nil {
		return
	}
	s.stale, s.listedAt = false, time.Now()
	pools, entries, now := map[name]*pool{}, map[*source][]*pool{}, &public{runners: map[name]bool{}}
	for _, entry := range list.GetPools() {
		work := entry.GetPool().GetWork()
		id := name{work.GetKeyspace(), work.GetName()}
		p := s.pools[id]
		if p == nil || p.GetWork().GetSerial() != work.GetSerial() {
			p = &pool{id: id}
		}
		secrets := &pb.SecretValues{}
		if err := s.boxKey.Open(entry.GetSealed(), secrets); err != nil {
			entry.Problem = "the leader's copy of its secrets cannot be opened: " + err.Error()
		}
		src := s.sourceFor(entry, string(secrets.GetValues()[entry.GetPool().GetCredential()]))
		p.update(entry, src, list.GetIncarnation())
		pools[id], entries[src] = p, append(entries[src], p)
		for runner := range p.runners {
			now.runners[name{id.keyspace, runner}] = true
		}
		if secret := secrets.GetValues()[entry.GetPool().GetWebhookSecret()]; len(secret) > 0 {
			now.secrets = append(now.secrets, webhookSecret{src, secret})
		}
	}
	s.pools = pools
	s.public.Store(now)
	for key, src := range s.sources {
		if src.setPools(entries[src]); len(src.pools) == 0 {
			delete(s.sources, key)
			src.cancel()
			s.save(ctx, src)
		}
	}
}

// write changes one runner. If nobody answers, only the next list can tell whether it happened.
func (s *service) write(ctx context.Context, p *pool, req *pb.RunnerRequest) error {
	if s.leaderErr != nil {
		return s.leaderErr
	}
	req.Key, req.PoolKeyspace = rand.Text(), p.id.keyspace
	err := s.ask(ctx, bus.Runner, req, &pb.WriteReply{})
	switch {
	case err == nil:
		s.stale = true
	case bus.Transient(err):
		s.stale, s.leaderErr = true, err
	}
	return err
}

// record stores what the service knows of a runner, unless the leader has it already.
func (s *service) record(ctx context.Context, p *pool, r *runner, id int64, wanted bool) error {
	old := r.GetRunner()
	now := &pb.Runner{
		Pool: p.id.name, Id: id, JobId: old.GetJobId(), RunId: old.GetRunId(), Busy: old.GetBusy() || r.busy(),
		Wanted: wanted, Yield: old.GetYield(), Ousted: old.GetOusted(),
	}
	if r.job != nil {
		now.JobId, now.RunId = r.job.ID, r.job.Run
	}
	if id == old.GetId() && wanted == old.GetWanted() && now.GetJobId() == old.GetJobId() &&
		now.GetBusy() == old.GetBusy() {
		return nil
	}
	err := s.write(ctx, p, &pb.RunnerRequest{Action: pb.RunnerAction_RUNNER_ACTION_UPDATE, Name: r.GetName(), Runner: now})
	if err == nil {
		r.Runner = now
	}
	return err
}

// order stops or forgets a runner. If that fails, the next pass finds it still to be done.
func (s *service) order(ctx context.Context, p *pool, r *runner, action pb.RunnerAction) {
	// A runner stays listed for as long as its member takes to clean up.
	if r.ordered == action {
		return
	}
	err := s.write(ctx, p, &pb.RunnerRequest{Action: action, Name: r.GetName(), Runner: r.GetRunner()})
	if err == nil {
		r.ordered = action
	}
	r.warner.Warn(s.Log.With("runner", r.GetName()), "the leader refuses a change to a runner", err)
}
