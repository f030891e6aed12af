package remote

import (
	"context"
	"errors"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/blob"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxInFlight = 16
	// maxHeld is more than one caller may have, so that another's request gets in line.
	maxHeld        = 2 * bus.PerCaller
	maxQueued      = 1024
	maxQueuedBytes = 64 << 20
)

// Request is one operation, as a holder sees it.
type Request struct {
	*pb.BlobRequest
	Caller, Op, Keyspace string
	// Chunks are those of a put.
	Chunks [][]byte
}

// Handler answers a request with the body of its reply.
type Handler func(ctx context.Context, req Request) ([]byte, error)

// Serve answers a holder's requests until ctx ends.
func Serve(ctx context.Context, nc *nats.Conn, holder string, handle Handler) error {
	slots, held, quota := make(chan struct{}, maxInFlight), make(chan struct{}, maxHeld), &bus.Quota{}
	sub, err := nc.Subscribe(bus.Blob(bus.Any, holder), func(msg *nats.Msg) {
		caller := bus.Sender(msg.Subject)
		if !strings.HasPrefix(msg.Reply, bus.BlobInbox(caller, holder)+".") {
			return
		}
		if err := quota.Take(caller); err != nil {
			_ = nc.PublishMsg(bus.Refusal(msg.Reply, err)) // Its caller asks again either way.
			return
		}
		held <- struct{}{}
		go func() {
			slots <- struct{}{}
			defer func() { <-slots; <-held; quota.Give(caller) }()
			reply := &nats.Msg{Subject: msg.Reply}
			req, err := parse(caller, msg)
			if err == nil {
				reply.Data, err = handle(tracing.Extract(ctx, msg.Header), req)
			}
			if err != nil {
				reply = bus.Refusal(msg.Reply, err)
			}
			// A holder that is stopping stays silent, so that the caller asks its successor.
			if ctx.Err() == nil {
				_ = nc.PublishMsg(reply) // The caller asks again.
			}
		}()
	})
	if err != nil {
		return err
	}
	if err := sub.SetPendingLimits(maxQueued, maxQueuedBytes); err != nil {
		return err
	}
	<-ctx.Done()
	if err := sub.Unsubscribe(); !errors.Is(err, nats.ErrConnectionClosed) {
		return err
	}
	return nil
}

func parse(caller string, msg *nats.Msg) (Request, error) {
	req := Request{BlobRequest: &pb.BlobRequest{}, Caller: caller, Op: msg.Header.Get(opHeader), Keyspace: msg.Header.Get(keyspaceHeader)}
	var err error
	if req.Op == OpPut {
		req.Chunks, err = Unframe(msg.Data)
	} else {
		err = bus.Decode(msg.Data, req.BlobRequest)
	}
	if err != nil {
		return req, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	return req, nil
}

// Answer is the reply to a get.
func (r Request) Answer(ctx context.Context, source blob.Source) ([]byte, error) {
	tooMany := fleet.Refuse(fleet.Invalid, "more chunks were asked for than one message holds")
	if len(r.GetHashes()) > blob.MaxBatchChunks {
		return nil, tooMany
	}
	var body []byte
	var total int
	for _, raw := range r.GetHashes() {
		data, err := source.Get(ctx, []blob.Hash{blob.HashOf(raw)})
		if err != nil {
			return nil, err
		}
		if total += len(data[0]); total > blob.MaxBatchBytes {
			return nil, tooMany
		}
		body = AppendFrame(body, data[0])
	}
	return body, nil
}
