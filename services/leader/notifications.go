package leader

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/notify"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/leader/send"
)

const (
	notifyEvery = 500 * time.Millisecond
	sendWithin  = 15 * time.Second
	maxSending  = 32
	// A message quotes this much of the end of the output.
	quotedLines, quotedBytes = 20, 4 << 10
	quoteWithin              = 3 * time.Second
)

// keepNotifying sends to each address one message at a time, so that a slow receiver holds up no other.
func (t *term) keepNotifying(ctx context.Context) {
	var sending sync.WaitGroup
	defer sending.Wait()
	busy, done := fleet.Set{}, make(chan string, maxSending)
	for {
		select {
		case address := <-done:
			delete(busy, address)
		case <-time.After(notifyEvery):
		case <-ctx.Done():
			return
		}
		var settings notify.Settings
		waiting, _ := read(ctx, t, func(s *control.State) ([]*pb.Notification, error) { // The next round asks again.
			settings = s.Document().Settings().Notify
			return s.Document().Notifications.All(), nil
		})
		for _, n := range waiting {
			address := n.GetTo().GetDigest()
			if !busy.Has(address) && len(busy) < maxSending && !n.GetDue().AsTime().After(time.Now()) {
				busy.Add(address)
				sending.Go(func() {
					t.notify(ctx, settings, n)
					done <- address
				})
			}
		}
	}
}

// notify sends first and records afterwards. A leader that dies in between has a message repeated, but loses none.
func (t *term) notify(ctx context.Context, settings notify.Settings, n *pb.Notification) {
	output, outcome := t.lastLines(ctx, n), &pb.NotificationRequest{Notification: n}
	wanted, err := read(ctx, t, func(s *control.State) (bool, error) { return s.Grants.MayTell(n), nil })
	if err != nil {
		return
	}
	if wanted {
		if err := t.deliver(ctx, settings, n, output); err != nil {
			outcome.Failure, outcome.Again = err.Error(), errors.Is(err, send.ErrLater)
		}
	}
	// A try that the end of the term has cut short is left to the next leader.
	for alive := ctx.Err() == nil; alive; alive = bus.Pause(ctx, notifyEvery) {
		if _, err := write[*pb.NotificationRequest](t)(ctx, fleet.Leader, outcome); err == nil {
			return
		}
	}
}

func (t *term) deliver(ctx context.Context, settings notify.Settings, n *pb.Notification, output string) error {
	address, err := t.openAddress(n.GetTo())
	if err != nil {
		return err
	}
	opened := proto.CloneOf(n)
	opened.Address = address
	ctx, cancel := context.WithTimeout(ctx, sendWithin)
	defer cancel()
	return send.Message(ctx, settings, opened, output)
}

// lastLines returns the end of some output, in which members have masked the secrets. A message is of use without it.
func (t *term) lastLines(ctx context.Context, n *pb.Notification) string {
	ctx, cancel := context.WithTimeout(ctx, quoteWithin)
	defer cancel()
	index := bus.Any
	if n.Index != nil {
		index = fmt.Sprint(n.GetIndex())
	}
	subject := bus.Log(bus.Any, n.GetKeyspace(), n.GetName(), n.GetSerial(), index)
	last, _, err := bus.Last(ctx, t.nc, bus.LogsStream, subject)
	var tail []byte
	// A stream is read only forwards, and others' output lies between, so each look starts further back.
	for back := uint64(8); err == nil && last > 0; back *= 8 {
		var longer []byte
		if longer, err = t.readOutput(ctx, subject, last-min(back, last), last); err == nil {
			tail = longer
		}
		if back >= last || len(tail) == quotedBytes || bytes.Count(tail, []byte("\n")) > quotedLines {
			break
		}
	}
	return send.LastLines(string(tail), quotedLines)
}

func (t *term) readOutput(ctx context.Context, subject string, after, last uint64) (tail []byte, err error) {
	for page := (bus.Page{Stream: bus.LogsStream, Subject: subject, After: after}); page.After < last; {
		page.Messages, page.MaxBytes = 1000, 1<<20
		msgs, err := bus.Read(ctx, t.store.js, page)
		if err != nil || len(msgs) == 0 {
			return tail, err
		}
		for _, msg := range msgs {
			tail, page.After = append(tail, msg.Data...), msg.Sequence
			tail = tail[max(0, len(tail)-quotedBytes):]
		}
	}
	return tail, nil
}
