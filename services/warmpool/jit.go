package warmpool

import (
	"context"
	"errors"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

// maxWaiters is more than a member's retries come to while GitHub takes its time.
const maxWaiters = 8

// jit seals a runner's configuration for its member, so that it is never on the bus in the clear.
func (s *service) jit(ctx context.Context, caller string, req *pb.JitRequest) (*pb.JitReply, error) {
	config, err := s.configure(ctx, caller, req)
	if err != nil {
		return nil, err
	}
	sealed, err := seal.To(req.GetBoxKey(), config)
	return &pb.JitReply{Sealed: sealed}, err
}

// configure registers a runner as its member launches it. Silence has the member ask again.
func (s *service) configure(ctx context.Context, caller string, req *pb.JitRequest) (*pb.JitConfig, error) {
	// A key that cannot be used must not cost a registration.
	_, errKey := seal.To(req.GetBoxKey(), &pb.JitConfig{})
	return inLoop(ctx, s, func(answer func(*pb.JitConfig, error)) {
		s.list(ctx)
		p, r := s.find(req.GetKeyspace(), req.GetName())
		switch {
		case s.leaderErr != nil:
			answer(nil, bus.ErrNoAnswer)
		case r == nil || r.GetMember() != caller:
			answer(nil, fleet.Refuse(fleet.Forbidden, "%.80s has no runner %.80s to launch", caller, req.GetName()))
		case errKey != nil:
			answer(nil, fleet.Refuse(fleet.Invalid, "%v", errKey))
		case r.leaving || p.deleting() || len(r.waiters) >= maxWaiters || r.ended() ||
			r.GetState() == pb.RunnerState_RUNNER_STATE_STOPPING:
			answer(nil, bus.ErrNoAnswer)
		case r.busy() || r.online:
			answer(nil, fleet.Refuse(fleet.Conflict, "%s has used its configuration, and a runner has only one", r.GetName()))
		case r.source.client == nil:
			answer(nil, fleet.Refuse(fleet.Invalid, "%v", r.source.err))
		default:
			if r.waiters = append(r.waiters, answer); len(r.waiters) == 1 {
				s.register(ctx, p, r)
			}
		}
	})
}

func (s *service) find(keyspace, runner string) (*pool, *runner) {
	for _, p := range s.pools {
		if r := p.runners[runner]; r != nil && p.id.keyspace == keyspace {
			return p, r
		}
	}
	return nil, nil
}

func (s *service) register(ctx context.Context, p *pool, r *runner) {
	client, name, labels, allowPublic := r.source.client, r.registration, p.GetLabels(), p.GetAllowPublic()
	s.async(ctx, func() func() {
		id, config, err := int64(0), "", error(nil)
		if !allowPublic {
			err = stillPrivate(ctx, client)
		}
		if err == nil {
			id, config, err = client.Register(ctx, name, labels)
		}
		return func() {
			reply, waiters := &pb.JitConfig{Config: config}, r.waiters
			r.waiters, r.changedAt, r.unlistedAt, p.registerErr = nil, time.Now(), time.Time{}, err
			switch {
			case err != nil && !actions.Transient(err):
				// The poll should now look at the access too.
				r.source.polls.slowAt, r.source.polls.expedited = time.Time{}, true
				reply, err = nil, fleet.Refuse(fleet.Invalid, "%v", err)
			// The id is stored before the configuration leaves, so that a runner without one is known to be harmless to stop.
			case err != nil || r.leaving || s.record(ctx, p, r, id, r.GetRunner().GetWanted()) != nil:
				reply, err = nil, bus.ErrNoAnswer
			}
			for _, answer := range waiters {
				answer(reply, err)
			}
		}
	})
}

// stillPrivate asks anew, since the last poll of the access may be a minute old.
func stillPrivate(ctx context.Context, client *actions.Client) error {
	public, err := client.Public(actions.Urgent(ctx))
	if public != "" {
		return errors.New(public)
	}
	return err
}
