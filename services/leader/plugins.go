package leader

import (
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/usage"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// pluginEndpoints is the part of the API that is about the queue's plugins.
func (t *term) pluginEndpoints() []bus.Endpoint {
	return []bus.Endpoint{
		bus.Handle(bus.Plugin, "load or remove a plugin, or push data to it", write[*pb.PluginRequest](t)),
		bus.Handle(bus.Plugins, "list the queue's plugins",
			forUsers(t, func(s *control.State, rights fleet.Rights, _ *none) *pb.PluginList {
				return s.Views.Plugins(rights)
			})),
		bus.Handle(bus.PluginQuery, "show a plugin's rules, data and report",
			func(ctx context.Context, caller string, req *pb.NameRequest) (*pb.PluginDetail, error) {
				return read(ctx, t, func(s *control.State) (*pb.PluginDetail, error) {
					return s.Views.Plugin(s.Document().Rights(caller), req.GetName())
				})
			}),
		bus.Handle(bus.PluginSync, "for a plugin's program: give answers, and fetch the tasks that have changed",
			func(ctx context.Context, caller string, req *pb.PluginSync) (proto.Message, error) {
				return write[control.PluginSync](t)(ctx, caller, control.PluginSync{PluginSync: req})
			}),
		bus.Handle(bus.Charges, "for a plugin's program: list the events that carry charges", t.charges),
	}
}

// accounting also hears whether the service is keeping up. An admin who asks cannot vouch for that.
func (t *term) accounting(ctx context.Context, caller string, req *pb.AccountingRequest) (*pb.Accounting, error) {
	return forService(t, fleet.Priority, func(s *control.State, req *pb.AccountingRequest) *pb.Accounting {
		if req.GetCurrent() && caller == fleet.Priority {
			s.Views.NoteSharesCurrent()
		}
		return s.Views.Accounting()
	})(ctx, caller, req)
}

func (t *term) charges(ctx context.Context, caller string, req *pb.EventsRequest) (*pb.EventPage, error) {
	rights, err := t.rights(ctx, caller)
	if err == nil {
		err = rights.NeedAdmin("read charges")
	}
	if err != nil {
		return nil, err
	}
	events, _, err := t.readEvents(ctx, usage.ChargeEvent, t.outbox.sequenceOf(req.GetAfter()))
	page := &pb.EventPage{Through: req.GetAfter()}
	for _, e := range events {
		if e.GetNumber() > page.GetThrough() {
			page.Through, page.Events = e.GetNumber(), append(page.Events, e)
		}
	}
	return page, err
}
