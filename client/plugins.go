package client

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/pluginhost"
	"github.com/sublet/sublet/internal/spec"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// receiptWithin is how long a push waits to hear whether a program takes the data.
	receiptWithin = 5 * time.Second
	standByEvery  = 500 * time.Millisecond
)

// Plugins manages the queue's plugins. Any user may list them, and the rest is for admins.
type Plugins struct{ c *Client }

// Plugins returns those of the client's fleet.
func (c *Client) Plugins() Plugins { return Plugins{c} }

// List describes the built-in plugins that are in use, and then the site's own.
func (p Plugins) List(ctx context.Context) ([]*pb.PluginView, error) {
	list, err := call(ctx, p.c, bus.Plugins, &emptypb.Empty{}, &pb.PluginList{})
	return list.GetPlugins(), err
}

// Query returns a plugin's rules, its data, and what it says of itself.
func (p Plugins) Query(ctx context.Context, name string) (*pb.PluginDetail, error) {
	return call(ctx, p.c, bus.PluginQuery, &pb.NameRequest{Name: name}, &pb.PluginDetail{})
}

// Load stores the rules in a file's text. They replace earlier ones of their name, and keep the data of those.
// Errors start with the file's name.
func (p Plugins) Load(ctx context.Context, file string, text []byte) (*pb.WriteReply, error) {
	parsed, err := spec.ParsePlugin(file, text)
	if err != nil {
		return nil, err
	}
	reply, err := p.c.write(ctx, bus.Plugin,
		&pb.PluginRequest{Key: newKey(), Name: parsed.Name, Change: &pb.PluginRequest_Rules{Rules: parsed.Rules}})
	if problem, ok := errors.AsType[*fleet.Problem](err); ok && problem.GetKey() != "" {
		return nil, fmt.Errorf("%s:%d: %w", file, parsed.Line(problem.GetKey()), err)
	}
	return reply, err
}

// Remove takes a plugin and its data out of the fleet, and lets go of the tasks that it held. Its program's Serve ends.
func (p Plugins) Remove(ctx context.Context, name string) (*pb.WriteReply, error) {
	return p.c.write(ctx, bus.Plugin,
		&pb.PluginRequest{Key: newKey(), Name: name, Change: &pb.PluginRequest_Remove{Remove: true}})
}

// Push replaces a plugin's data with a JSON object. It is an error if the plugin's program refuses that.
// If the program is away, the data is kept for it. The reply's note says so, or that the plugin is failing.
func (p Plugins) Push(ctx context.Context, name string, data []byte) (*pb.WriteReply, error) {
	reply, err := p.c.write(ctx, bus.Plugin,
		&pb.PluginRequest{Key: newKey(), Name: name, Change: &pb.PluginRequest_Data{Data: data}})
	if err != nil {
		return nil, err
	}
	note := func(text string) {
		for _, effect := range reply.GetEffects() {
			effect.Note = "(" + text + ")"
		}
	}
	deadline := time.Now().Add(receiptWithin)
	return reply, poll(ctx, pollEvery, func() (bool, error) {
		detail, err := p.Query(ctx, name)
		switch {
		case detail.GetDataRefused() != "":
			return true, fleet.Refuse(fleet.Invalid, "the plugin %s refuses the data, and keeps what it had: %s",
				name, detail.GetDataRefused())
		case err == nil && !detail.GetDataPending():
			if view := detail.GetPlugin(); view.GetState() != "active" {
				note("but the plugin is " + view.GetState() + ": " + view.GetTrouble())
			}
			return true, nil
		case time.Now().After(deadline):
			note("but its program has not answered, and gets the data when it does")
			return true, nil
		}
		return false, err
	})
}

// PushFile is Push for the text of a YAML or JSON file.
func (p Plugins) PushFile(ctx context.Context, name, file string, text []byte) (*pb.WriteReply, error) {
	data, err := spec.ParsePluginData(file, text)
	if err != nil {
		return nil, err
	}
	return p.Push(ctx, name, data)
}

// Serve loads a plugin, and runs it in this process until ctx ends, an admin removes it, or it panics. It waits out
// any outage. While another copy runs under the name, this one stands by.
//
// create is called at first and after each change of leader, with a context that ends when its plugin is dropped.
// The plugin stays loaded when Serve returns, and is set aside until it is served again.
func (p Plugins) Serve(ctx context.Context, name string, create func(context.Context) plugin.Plugin) error {
	drop := func() {}
	defer func() { drop() }()
	host := pluginhost.New(name, rand.Text(), func() plugin.Plugin {
		drop()
		life, end := context.WithCancel(ctx)
		drop = end
		return create(life)
	})
	for req := host.Next(nil, time.Now()); ; {
		reply, err := call(ctx, p.c, bus.PluginSync, req, &pb.PluginSyncReply{})
		switch {
		case req.GetFailure() != "":
			return fmt.Errorf("the plugin %s has failed: %s", name, req.GetFailure())
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, ErrUnavailable) || Code(err) == TryLater:
			bus.Pause(ctx, standByEvery)
			continue
		case err != nil:
			return err
		}
		req = host.Next(reply, time.Now())
		if !reply.GetMore() && reply.GetData() == nil && len(req.GetAnswers()) == 0 && !host.Busy() {
			bus.Pause(ctx, pollEvery)
		}
	}
}

// Charges returns a page of the events that charge users for what their work has booked, for a plugin that counts
// usage in its own way. The next page follows this one's Through, and there is none yet if that equals after.
func (p Plugins) Charges(ctx context.Context, after uint64) (*pb.EventPage, error) {
	return call(ctx, p.c, bus.Charges, &pb.EventsRequest{After: after}, &pb.EventPage{})
}
