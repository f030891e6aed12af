package bus

import (
	"context"
	"errors"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
)

const (
	// apiVersion is the version that `nats micro ls` shows.
	apiVersion = "1.0.0"
	// maxInFlight bounds the requests that a service works on. Each endpoint queues a bounded number more.
	maxInFlight    = 256
	maxQueued      = 4096
	maxQueuedBytes = 16 << 20
)

// ErrNoAnswer makes a handler stay silent, so that its caller asks again and reaches whoever serves next.
var ErrNoAnswer = errors.New("no answer")

// Endpoint is one verb of the API.
type Endpoint struct {
	verb, about string
	handle      func(ctx context.Context, caller string, data []byte) (proto.Message, error)
}

// Handle makes an endpoint from a typed handler.
func Handle[T any, Req interface {
	*T
	proto.Message
}, Reply proto.Message](verb, about string, handler func(ctx context.Context, caller string, req Req) (Reply, error),
) Endpoint {
	return Endpoint{verb, about, func(ctx context.Context, caller string, data []byte) (proto.Message, error) {
		req := Req(new(T))
		if err := Decode(data, req); err != nil {
			return nil, fleet.Refuse(fleet.Invalid, "the request is not a %s in JSON: %v",
				req.ProtoReflect().Descriptor().Name(), err)
		}
		return handler(ctx, caller, req)
	}}
}

// Serve answers endpoints as a micro service until the returned function is called. Handlers must return once ctx ends.
//
// There is no queue group: a leader that is frozen but still connected would swallow its share of the requests.
func Serve(ctx context.Context, nc *nats.Conn, name, about string, endpoints []Endpoint) (stop func(), err error) {
	service, err := micro.AddService(nc,
		micro.Config{Name: name, Version: apiVersion, Description: about, QueueGroupDisabled: true})
	if err != nil {
		return nil, err
	}
	// It fails only on a closed connection, which has no subscriptions left.
	stop = sync.OnceFunc(func() { _ = service.Stop() })
	slots, quota := make(chan struct{}, maxInFlight), &Quota{}
	for _, endpoint := range endpoints {
		handler := micro.HandlerFunc(func(req micro.Request) {
			if !OwnInbox(req.Subject(), req.Reply()) {
				return
			}
			caller := Sender(req.Subject())
			if err := quota.Take(caller); err != nil {
				_ = Answer(nc, req.Reply(), nil, err) // Its caller asks again either way.
				return
			}
			slots <- struct{}{}
			go func() {
				defer quota.Give(caller)
				defer func() { <-slots }()
				endpoint.answer(ctx, nc, req)
			}()
		})
		err := service.AddEndpoint(endpoint.verb, handler, micro.WithEndpointSubject(API(Any, endpoint.verb)),
			micro.WithEndpointMetadataKey("description", endpoint.about),
			micro.WithEndpointPendingLimits(maxQueued, maxQueuedBytes))
		if err != nil {
			stop()
			return nil, err
		}
	}
	return stop, nil
}

func (e Endpoint) answer(ctx context.Context, nc *nats.Conn, req micro.Request) {
	reply, err := e.handle(ctx, Sender(req.Subject()), req.Data())
	if errors.Is(err, ErrNoAnswer) || ctx.Err() != nil && err != nil {
		return
	}
	// A reply that cannot be sent is retried by its caller, unless it is the reply's own fault.
	if err := Answer(nc, req.Reply(), reply, err); errors.Is(err, nats.ErrMaxPayload) {
		_ = Answer(nc, req.Reply(), nil, fleet.Refuse(fleet.Internal, "the answer is too large for the bus; ask for less"))
	}
}
