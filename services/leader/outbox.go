package leader

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	eventsPerBatch = 500
	// gatherFor lets the commits of a move's gap have the disk to themselves, and their events share a batch.
	gatherFor    = 50 * time.Millisecond
	drainTimeout = time.Second
)

// outbox copies committed events into the EVENTS stream, once each. It reads the number of the stream's
// last event and appends on condition that the stream has not grown, so two leaders cannot both add one.
type outbox struct {
	term  *term
	spans *spans
	// published is raised after each batch.
	wake, published wake.Signal

	mu sync.Mutex
	// queue mirrors the document's outbox keys, so the bucket's cap bounds it.
	queue []*pb.Event
	// shift is a message's sequence less its event's number: zero, unless someone has tampered with the stream.
	shift int64
}

func newOutbox(t *term, stored []*pb.Outbox) *outbox {
	o := &outbox{term: t, spans: newSpans(t.nc, t.Name), wake: wake.New(), published: wake.New()}
	for _, box := range slices.SortedFunc(slices.Values(stored),
		func(a, b *pb.Outbox) int { return cmp.Compare(a.GetVersion(), b.GetVersion()) }) {
		o.add(box)
	}
	return o
}

func (o *outbox) add(box *pb.Outbox) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue = append(o.queue, box.GetEvents()...)
	o.wake.Raise()
}

func (o *outbox) waiting() []*pb.Event {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.queue
}

func (o *outbox) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-o.wake:
		}
		for pause := gatherFor; len(o.waiting()) > 0 && bus.Pause(ctx, pause); {
			if !o.term.sure() {
				continue
			}
			if err := o.publish(ctx); err != nil && ctx.Err() == nil {
				o.term.Log.Warn("cannot publish events yet; they stay in the document", "error", err)
				pause = time.Second
			}
		}
	}
}

// drain waits briefly for the queue to empty. What is left, the next leader publishes.
func (o *outbox) drain(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, drainTimeout)
	defer cancel()
	for len(o.waiting()) > 0 && bus.Pause(ctx, gatherFor/5) {
		continue
	}
}

func (o *outbox) publish(ctx context.Context) error {
	events := o.waiting()
	events, rest := events[:min(len(events), eventsPerBatch)], events[min(len(events), eventsPerBatch):]
	last := &pb.Event{}
	sequence, err := lastMessage(ctx, o.term.nc, bus.EventsStream, bus.Event(">"), last)
	if err != nil {
		return err
	}
	var msgs []*nats.Msg
	for _, e := range events {
		if e.GetNumber() <= last.GetNumber() {
			continue
		}
		// Spans go first: a crash in between then repeats one, which the collector ignores, and loses none.
		o.spans.record(ctx, e)
		logMove(ctx, o.term.Log, e)
		msg := nats.NewMsg(bus.Event(e.GetKind()))
		if msg.Data, err = bus.Encode(e); err != nil {
			return err
		}
		msgs = append(msgs, msg)
	}
	newest := events[len(events)-1]
	if len(msgs) > 0 {
		if sequence > 0 {
			msgs[0].Header.Set(jetstream.ExpectedLastSeqHeader, strconv.FormatUint(sequence, 10))
		}
		if sequence, err = publishBatch(ctx, o.term.store.js, msgs); err != nil {
			return err
		}
		last = newest
	}
	version := newest.GetVersion()
	if len(rest) > 0 && rest[0].GetVersion() == version {
		version--
	}
	o.term.offer(pending{Input: control.Published{Version: version}})
	o.published.Raise()
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue, o.shift = o.queue[len(events):], int64(sequence)-int64(last.GetNumber())
	return nil
}

// sequenceOf returns the place in the stream of the event with this number.
func (o *outbox) sequenceOf(number uint64) uint64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return uint64(max(0, int64(number)+o.shift))
}
