package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
)

const (
	// FirstTry is short, since a request to a leader that has just stopped is never answered.
	FirstTry   = 500 * time.Millisecond
	longestTry = 8 * time.Second
	retryPause = 20 * time.Millisecond
)

// Request asks once. A refusal comes back as a *fleet.Problem.
func Request(ctx context.Context, nc *nats.Conn, subject string, req, reply proto.Message) error {
	data, err := Encode(req)
	if err != nil {
		return err
	}
	return exchange(ctx, nc, &nats.Msg{Subject: subject, Data: data}, reply)
}

func exchange(ctx context.Context, nc *nats.Conn, req *nats.Msg, reply proto.Message) error {
	msg, err := nc.RequestMsgWithContext(ctx, req)
	if noteOutcome(nc, err); err != nil {
		return err
	}
	if err := ProblemIn(msg); err != nil {
		return err
	}
	return DecodeCompact(msg.Header, msg.Data, reply)
}

// Call asks until someone answers or ctx ends, which carries it across a takeover or a restart of the bus.
func Call(ctx context.Context, nc *nats.Conn, subject string, req, reply proto.Message) error {
	return Retry(ctx, FirstTry, func(ctx context.Context) error { return Request(ctx, nc, subject, req, reply) })
}

// Retry calls try until it gets anything but a transient error, or ctx ends. Each try that times out gets longer.
func Retry(ctx context.Context, limit time.Duration, try func(context.Context) error) error {
	for pause := retryPause; ; pause = min(pause*5/4, 10*retryPause) {
		tryCtx, cancel := context.WithTimeout(ctx, limit)
		err := try(tryCtx)
		if tryCtx.Err() != nil {
			limit = max(limit, min(2*limit, longestTry))
		}
		cancel()
		if !Transient(err) || !Pause(ctx, pause) {
			return err
		}
	}
}

// ProblemIn returns the refusal that a reply carries, or nil.
func ProblemIn(msg *nats.Msg) error {
	text := msg.Header.Get(micro.ErrorHeader)
	if text == "" {
		return nil
	}
	code, _ := strconv.ParseUint(msg.Header.Get(micro.ErrorCodeHeader), 10, 32)
	problem := fleet.Refuse(uint32(code), "%s", text)
	_ = Decode(msg.Data, problem.Problem) // The headers are enough if the body is not ours.
	return problem
}

// Refusal is the reply that tells of an error, with the headers that micro's convention asks for.
func Refusal(to string, err error) *nats.Msg {
	problem, ok := errors.AsType[*fleet.Problem](err)
	if !ok {
		problem = fleet.Refuse(fleet.Internal, "%s", strings.ToValidUTF8(err.Error(), "?"))
	}
	msg := nats.NewMsg(to)
	msg.Header.Set(micro.ErrorCodeHeader, fmt.Sprint(problem.GetCode()))
	msg.Header.Set(micro.ErrorHeader, cmp.Or(strings.Join(strings.Fields(problem.GetText()), " "), "refused"))
	msg.Data, _ = Encode(problem.Problem) // Without a body, the headers still say it.
	return msg
}

// Answer replies to a request whose reply subject has passed OwnInbox.
func Answer(nc *nats.Conn, to string, reply proto.Message, err error) error {
	if err != nil {
		return nc.PublishMsg(Refusal(to, err))
	}
	return Publish(nc, to, reply)
}

// OwnInbox reports whether a request's reply subject lies in its sender's inbox. Permissions do not
// cover reply subjects, so without this check any caller could make a service write wherever the service can.
func OwnInbox(subject, reply string) bool {
	if caller := Sender(subject); caller != fleet.Admin {
		return strings.HasPrefix(reply, Inbox(caller)+".")
	}
	// The admin may use the nats CLI with its default inbox.
	return strings.HasPrefix(reply, nats.InboxPrefix)
}

// Warner logs a lasting error once, however often a loop meets it. Its zero value is ready.
type Warner struct{ last string }

// Warn is told how each try ended. That nobody answers, or that the service is stopping, is no news.
func (w *Warner) Warn(log *slog.Logger, message string, err error) {
	switch {
	case err == nil:
		w.last = ""
	case !Transient(err) && !errors.Is(err, context.Canceled) && err.Error() != w.last:
		w.last = err.Error()
		log.Warn(message, "error", err)
	}
}
