package leader

import (
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/views"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

type none = emptypb.Empty

// endpoints is the leader's API. The bus vouches for each caller's name. Package control says who may make each write,
// and the function that wraps each read says who may make that.
func (t *term) endpoints() []bus.Endpoint {
	return []bus.Endpoint{
		bus.Handle(bus.Apply, "create or change programs, and submit tasks", write[*pb.ApplyRequest](t)),
		bus.Handle(bus.Delete, "delete programs and tasks", write[*pb.DeleteRequest](t)),
		bus.Handle(bus.Task, "cancel, pause, resume, modify or retry a task", write[*pb.TaskRequest](t)),
		bus.Handle(bus.Fetched, "record that a task's files have been fetched", write[*pb.FetchedRequest](t)),
		bus.Handle(bus.Move, "start a move", write[*pb.MoveRequest](t)),
		bus.Handle(bus.Reform, "re-form a lockstep group", write[*pb.ReformRequest](t)),
		bus.Handle(bus.Pin, "pin or unpin a program", write[*pb.PinRequest](t)),
		bus.Handle(bus.Cordon, "cordon, drain or uncordon a member", write[*pb.CordonRequest](t)),
		bus.Handle(bus.Set, "change settings", write[*pb.SetRequest](t)),
		bus.Handle(bus.Secret, "set or delete a secret", write[*pb.SecretRequest](t)),
		bus.Handle(bus.Data, "push or remove a version of a data set", write[*pb.DataRequest](t)),
		bus.Handle(bus.Contact, "add or remove an address for notifications", t.contact),
		bus.Handle(bus.Contacts, "list the caller's addresses for notifications", t.contacts),
		bus.Handle(bus.Revoke, "revoke an identity or an invitation", write[*pb.RevokeRequest](t)),
		bus.Handle(bus.Invitation, "for the registrar: record an invitation", write[*pb.InviteRequest](t)),
		bus.Handle(bus.Admit, "for the registrar: spend an invitation", write[*pb.AdmitRequest](t)),

		bus.Handle(bus.Shares, "for the priority service: replace the table of fair shares", write[*pb.FairShares](t)),
		bus.Handle(bus.Accounting, "for the priority service: accounts, users and weights", t.accounting),
		bus.Handle(bus.Queue, "list waiting tasks in order",
			forUsers(t, func(s *control.State, rights fleet.Rights, _ *none) *pb.QueueView { return s.Views.Queue(rights) })),
		bus.Handle(bus.Runner, "for the warm-pool service: start, mark, stop or forget a runner",
			write[*pb.RunnerRequest](t)),
		bus.Handle(bus.Runners, "for the warm-pool service: list pools and their runners", t.pools),
		bus.Handle(bus.Reach, "for the warm-pool service and the metrics collector: a user's keyspaces", guarded(t,
			func(_ *control.State, caller string, _ *pb.NameRequest) error {
				if caller == fleet.Metrics {
					return nil
				}
				return needService(caller, fleet.WarmPool)
			},
			func(s *control.State, _ string, req *pb.NameRequest) (*pb.Reach, error) {
				return s.Grants.Reach(req.GetName())
			})),
		bus.Handle(bus.Status, "sum up the fleet", forOnlookers(t, func(v *views.Views, _ *none) *pb.Status {
			status := v.Status()
			status.Release = t.Release
			return status
		})),
		bus.Handle(bus.Members, "list members", forOnlookers(t, (*views.Views).Members)),
		bus.Handle(bus.Sched, "the rebalancer's notes",
			forUsers(t, func(s *control.State, rights fleet.Rights, _ *none) *pb.SchedView { return s.Views.Sched(rights) })),
		bus.Handle(bus.Settings, "list the settings",
			forUsers(t, func(s *control.State, _ fleet.Rights, _ *none) *pb.SettingList {
				return s.Document().Settings().View()
			})),
		bus.Handle(bus.Identities, "list those who have enrolled",
			forUsers(t, func(s *control.State, rights fleet.Rights, req *pb.ListRequest) *pb.IdentityPage {
				return s.Identities.List(rights, req.GetAfter())
			})),
		bus.Handle(bus.WhoAmI, "describe the user who asks",
			forUsers(t, func(s *control.State, rights fleet.Rights, _ *none) *pb.Caller { return s.Grants.Caller(rights) })),
		bus.Handle(bus.Work, "list programs and tasks", t.work),
		bus.Handle(bus.Show, "describe a program or task", inKeyspace(t, (*views.Views).Show)),
		bus.Handle(bus.Why, "explain a program or task", inKeyspace(t, (*views.Views).Why)),
		bus.Handle(bus.Progress, "how a task stands", inKeyspace(t, (*views.Views).Progress)),
		bus.Handle(bus.Results, "list how a task's subtasks ended",
			func(ctx context.Context, caller string, req *pb.ResultsRequest) (*pb.ResultPage, error) {
				return read(ctx, t, func(s *control.State) (*pb.ResultPage, error) { return s.Views.Results(caller, req) })
			}),
		bus.Handle(bus.Secrets, "list secrets, without their values",
			inKeyspace(t, func(v *views.Views, req *pb.ListRequest) (*pb.SecretList, error) {
				return &pb.SecretList{Secrets: v.Secrets(req.GetKeyspace()), BoxKey: t.SecretsKey.Public()}, nil
			})),
		bus.Handle(bus.DataSets, "list data sets", inKeyspace(t, (*views.Views).DataSets)),
		bus.Handle(bus.Moves, "list moves", t.moves),
		bus.Handle(bus.OneMove, "describe a move", t.oneMove),
		bus.Handle(bus.Events, "list events", t.events),
		bus.Handle(bus.Stores, "how the bus holds the fleet's data", t.stores),

		bus.Handle(bus.Spec, "for members: fetch a spec",
			func(ctx context.Context, caller string, req *pb.NameRequest) (*pb.Spec, error) {
				return read(ctx, t, func(s *control.State) (*pb.Spec, error) { return s.Grants.SpecFor(caller, req.GetName()) })
			}),
		bus.Handle(bus.UnknownUsers, "for members: which names in an owner's terms are no user's",
			func(ctx context.Context, caller string, req *pb.UserNames) (*pb.UserNames, error) {
				return read(ctx, t, func(s *control.State) (*pb.UserNames, error) {
					return s.Identities.UnknownUsers(req), s.Grants.Onlooker(caller)
				})
			}),
		bus.Handle(bus.Holders, "for members: who holds a layer",
			func(ctx context.Context, caller string, req *pb.GrantRequest) (*pb.LayerHolders, error) {
				return read(ctx, t, func(s *control.State) (*pb.LayerHolders, error) { return s.Views.Holders(caller, req) })
			}),
		bus.Handle(bus.Visitor, "for members: whether a user may reach into a guest",
			func(ctx context.Context, caller string, req *pb.GrantRequest) (*pb.GrantReply, error) {
				return read(ctx, t, func(s *control.State) (*pb.GrantReply, error) {
					return &pb.GrantReply{Granted: s.Grants.Visitor(caller, req)}, nil
				})
			}),
		bus.Handle(bus.Unseal, "for members: fetch a spec's secrets", t.unseal),
		bus.Handle(bus.Grant, "for the store and submitters: what a caller may reach", t.grant),
		bus.Handle(bus.StoreReport, "for the metrics collector: who has too much stored", write[*pb.StoreReport](t)),
		bus.Handle(bus.Roots, "for the metrics collector: list the manifests in use",
			forService(t, fleet.Metrics, func(s *control.State, req *pb.ListRequest) *pb.RootPage {
				return s.Views.Roots(req.GetAfter())
			})),
		bus.Handle(bus.Vitals, "for the metrics collector: counts and timings",
			forService(t, fleet.Metrics, func(s *control.State, _ *none) *pb.Vitals {
				vitals := s.Views.Vitals()
				vitals.Commits = proto.CloneOf(t.commits)
				return vitals
			})),
		bus.Handle(bus.Revoked, "for the registrar: list revoked keys",
			forService(t, fleet.Registrar, func(s *control.State, _ *none) *pb.RevokedKeys {
				return s.Identities.RevokedKeys()
			})),
	}
}

type handler[Req, Reply any] = func(ctx context.Context, caller string, req Req) (Reply, error)

func write[Req control.WriteRequest](t *term) handler[Req, proto.Message] {
	return func(ctx context.Context, caller string, req Req) (proto.Message, error) {
		replies := make(chan control.Reply, 1)
		if !t.offer(pending{control.Write{Caller: caller, Request: req}, func(reply control.Reply) { replies <- reply }}) {
			return nil, bus.ErrNoAnswer
		}
		select {
		case reply := <-replies:
			return reply.Message, reply.Err
		case <-ctx.Done():
			return nil, bus.ErrNoAnswer
		}
	}
}

// read runs ask between two steps, where it sees only what has been committed.
func read[T any](ctx context.Context, t *term, ask func(*control.State) (T, error)) (result T, err error) {
	done := make(chan struct{})
	select {
	case t.reads <- func(s *control.State) {
		defer close(done)
		// The loop may have been frozen while it waited, and deposed meanwhile.
		if err = bus.ErrNoAnswer; t.sure() {
			result, err = ask(s)
		}
	}:
		<-done
		return result, err
	case <-ctx.Done():
		return result, bus.ErrNoAnswer
	}
}

// guarded is a read that is made only if allow finds nothing wrong.
func guarded[Req, Reply any](
	t *term, allow func(*control.State, string, Req) error, ask func(*control.State, string, Req) (Reply, error),
) handler[Req, Reply] {
	return func(ctx context.Context, caller string, req Req) (Reply, error) {
		return read(ctx, t, func(s *control.State) (reply Reply, err error) {
			if err := allow(s, caller, req); err != nil {
				return reply, err
			}
			return ask(s, caller, req)
		})
	}
}

func forOnlookers[Req, Reply any](t *term, ask func(*views.Views, Req) Reply) handler[Req, Reply] {
	return guarded(t, func(s *control.State, caller string, _ Req) error { return s.Grants.Onlooker(caller) },
		func(s *control.State, _ string, req Req) (Reply, error) { return ask(s.Views, req), nil })
}

func forUsers[Req, Reply any](t *term, ask func(*control.State, fleet.Rights, Req) Reply) handler[Req, Reply] {
	return guarded(t, func(s *control.State, caller string, _ Req) error { return s.Document().Rights(caller).NeedUser() },
		func(s *control.State, caller string, req Req) (Reply, error) {
			return ask(s, s.Document().Rights(caller), req), nil
		})
}

func inKeyspace[Req interface{ GetKeyspace() string }, Reply any](
	t *term, ask func(*views.Views, Req) (Reply, error),
) handler[Req, Reply] {
	return guarded(t, func(s *control.State, caller string, req Req) error {
		return s.Document().Rights(caller).NeedKeyspace(req.GetKeyspace())
	},
		func(s *control.State, _ string, req Req) (Reply, error) { return ask(s.Views, req) })
}

func forService[Req, Reply any](t *term, service string, ask func(*control.State, Req) Reply) handler[Req, Reply] {
	return guarded(t, func(_ *control.State, caller string, _ Req) error { return needService(caller, service) },
		func(s *control.State, _ string, req Req) (Reply, error) { return ask(s, req), nil })
}

func needService(caller, service string) error {
	if caller == service || caller == fleet.Admin {
		return nil
	}
	return fleet.Refuse(fleet.Forbidden, "only the %s service may ask that", service)
}

// rights is for handlers that go on to read outside the loop.
func (t *term) rights(ctx context.Context, caller string) (fleet.Rights, error) {
	return forUsers(t, func(_ *control.State, rights fleet.Rights, _ *none) fleet.Rights { return rights })(ctx, caller,
		nil)
}

func (t *term) work(ctx context.Context, caller string, req *pb.ListRequest) (*pb.WorkPage, error) {
	return read(ctx, t, func(s *control.State) (*pb.WorkPage, error) {
		return s.Views.Work(s.Document().Rights(caller), req)
	})
}

func (t *term) grant(ctx context.Context, caller string, req *pb.GrantRequest) (*pb.GrantReply, error) {
	if req.GetAccess() != pb.Access_ACCESS_TRACE || needService(caller, fleet.Metrics) != nil {
		return read(ctx, t, func(s *control.State) (*pb.GrantReply, error) {
			// A submitter asks before it serves a layer. It learns nothing of other keyspaces.
			submitter := req.GetAccess() == pb.Access_ACCESS_FILES && s.Document().Rights(caller).Reach(req.GetKeyspace())
			if err := needService(caller, fleet.Metrics); err != nil && !submitter {
				return nil, err
			}
			return &pb.GrantReply{Granted: s.Grants.Granted(req)}, nil
		})
	}
	rights, err := t.rights(ctx, req.GetCaller())
	if err != nil || rights.Admin {
		return &pb.GrantReply{Granted: err == nil}, err
	}
	move, err := t.oneMove(ctx, req.GetCaller(), &pb.NameRequest{Name: req.GetMove()})
	return &pb.GrantReply{Granted: err == nil && move.GetTraceId() == req.GetTraceId()}, err
}
