package leader

import (
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/control"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// endpoints is the leader's API. Which caller may use which verb is for the bus's permissions to enforce.
func (t *term) endpoints() []bus.Endpoint {
	return []bus.Endpoint{
		bus.Handle(bus.Apply, "create or change programs", write[*pb.ApplyRequest](t)),
		bus.Handle(bus.Delete, "delete programs", write[*pb.DeleteRequest](t)),
		bus.Handle(bus.Move, "start a move", write[*pb.MoveRequest](t)),
		bus.Handle(bus.Pin, "pin or unpin a program", write[*pb.PinRequest](t)),
		bus.Handle(bus.Cordon, "cordon, drain or uncordon a member", write[*pb.CordonRequest](t)),
		bus.Handle(bus.Set, "change settings", write[*pb.SetRequest](t)),

		bus.Handle(bus.Status, "sum up the fleet", view(t, (*control.State).Status)),
		bus.Handle(bus.Sched, "the rebalancer's notes", view(t, (*control.State).Sched)),
		bus.Handle(bus.Settings, "list the settings", view(t, func(s *control.State) *pb.SettingList { return s.Document().Settings().View() })),
		bus.Handle(bus.Show, "describe a program", query(t, (*control.State).Show)),
		bus.Handle(bus.Why, "explain a program", query(t, (*control.State).Why)),
		bus.Handle(bus.Members, "list members", query(t, func(s *control.State, req *pb.ListRequest) (*pb.MemberPage, error) {
			return s.Members(req.GetAfter()), nil
		})),
		bus.Handle(bus.Work, "list programs", query(t, func(s *control.State, req *pb.ListRequest) (*pb.WorkPage, error) {
			return s.Work(req), nil
		})),
		bus.Handle(bus.Moves, "list moves", t.moves),
		bus.Handle(bus.OneMove, "describe a move", t.oneMove),
		bus.Handle(bus.Events, "list events", t.events),

		bus.Handle(bus.Spec, "for members: fetch a spec", func(ctx context.Context, caller string, req *pb.NameRequest) (*pb.Spec, error) {
			return read(ctx, t, func(s *control.State) (*pb.Spec, error) { return s.SpecFor(caller, req.GetName()) })
		}),
		bus.Handle(bus.Grant, "for the store: may a caller read a manifest", query(t, func(s *control.State, req *pb.GrantRequest) (*pb.GrantReply, error) {
			return &pb.GrantReply{Granted: s.Granted(req.GetCaller(), req.GetManifest())}, nil
		})),
		bus.Handle(bus.Roots, "for the store: list the manifests in use", query(t, func(s *control.State, req *pb.ListRequest) (*pb.RootPage, error) {
			return s.Roots(req.GetAfter()), nil
		})),
	}
}

func write[Req control.WriteRequest](t *term) func(context.Context, string, Req) (proto.Message, error) {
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

func query[Req, Reply any](t *term, ask func(*control.State, Req) (Reply, error)) func(context.Context, string, Req) (Reply, error) {
	return func(ctx context.Context, _ string, req Req) (Reply, error) {
		return read(ctx, t, func(s *control.State) (Reply, error) { return ask(s, req) })
	}
}

func view[Reply any](t *term, ask func(*control.State) Reply) func(context.Context, string, *emptypb.Empty) (Reply, error) {
	return query(t, func(s *control.State, _ *emptypb.Empty) (Reply, error) { return ask(s), nil })
}
