package leader

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/liveness"
	"github.com/sublet/sublet/internal/histogram"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// confirmedFor is how long a sight of our own epoch in the head lets us answer. Answers need no
	// commit but do grant leases, so liveness.LeaseSlack must cover it.
	confirmedFor = liveness.LeaseSlack / 2
	// stallAfter is a gap between steps, or a delay in reading, long enough to have hidden a member's beats.
	stallAfter = time.Second
	maxInputs  = 16 << 10
	// When more assignments than this change at once, members get them with the answers to their beats. That takes up
	// to a second, in which a member's may change many times over.
	maxPushes = 200
	// A read waits for the leader to be idle, so as to see all that follows from a write, but no longer than this.
	readsWaitFor = 40 * time.Millisecond
	// A commit costs the bus milliseconds however little it holds, and a large fleet always has news. So members' messages
	// gather for this long a member, which is 100 ms at 5,000. A user's write is taken at once.
	pacePerMember, leastPace = 20 * time.Microsecond, 2 * time.Millisecond
)

var errShutDown = errors.New("shutting down")

// term is one epoch of leadership. Only loop touches state; everything else reaches it through inputs and reads.
type term struct {
	*candidate
	epoch     uint64
	began     time.Time
	confirmed atomic.Int64
	inputs    chan pending
	reads     chan func(*control.State)
	state     *control.State
	outbox    *outbox
	commits   *pb.Histogram
	quota     bus.Quota
	// mail is raised for either mailbox.
	beats, samples mailbox
	mail           wake.Signal
}

// pending is an input, and where its reply goes.
type pending struct {
	control.Input
	reply func(control.Reply)
}

func runTerm(parent context.Context, c *candidate, epoch uint64) error {
	t := &term{
		candidate: c, epoch: epoch, began: time.Now(), inputs: make(chan pending, maxInputs),
		reads: make(chan func(*control.State)),
	}
	t.commits, t.mail = histogram.Brief(), wake.New()
	t.confirmed.Store(-int64(confirmedFor))
	// The term outlives a shutdown for as long as it takes to publish its last events.
	ctx, end := context.WithCancelCause(context.WithoutCancel(parent))
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer end(nil)
	helpers.Go(func() { t.keepAnnouncing(ctx) })
	helpers.Go(func() { end(t.keepConfirming(ctx)) })

	doc, err := c.store.load(parent)
	if err != nil {
		return fmt.Errorf("loading the document: %w", err)
	}
	if doc.Head.GetRestored() {
		c.Log.Warn("the fleet comes from a backup, so nothing starts until every member has said what it holds",
			"waits_at_most", doc.Settings().LostAfter)
	}
	t.state, t.outbox = control.New(doc, t.clock()), newOutbox(t, doc.Outboxes.All())
	t.state.NewSerial = randomSerial
	helpers.Go(func() { t.outbox.run(ctx) })
	helpers.Go(func() { t.keepTrimming(ctx) })
	helpers.Go(func() { t.keepNotifying(ctx) })
	helpers.Go(func() { t.keepReading(ctx) })
	stop, err := t.listen(ctx)
	if err != nil {
		return err
	}
	defer stop()
	if err = t.loop(ctx, parent.Done()); errors.Is(err, errShutDown) {
		t.outbox.drain(ctx)
	}
	return err
}

// randomSerial is what keeps a member out of the output of work that it was never given. The bus lets it publish on any
// subject under its own name, but readers look only at those with the work's serial.
func randomSerial() uint64 {
	var drawn [8]byte
	_, _ = rand.Read(drawn[:]) // It never fails.
	// 53 bits are as many as a script that reads JSON keeps exact.
	return binary.BigEndian.Uint64(drawn[:]) >> (64 - 53)
}

func (t *term) clock() control.Clock {
	now := time.Now()
	return control.Clock{Elapsed: now.Sub(t.began), Wall: now}
}

// keepAnnouncing runs apart from the loop, so that a slow disk causes no takeover.
// A commit that hangs ends the term instead.
func (t *term) keepAnnouncing(ctx context.Context) {
	for alive := true; alive; alive = bus.Pause(ctx, announceEvery) {
		t.announce(&pb.Announcement{Leader: t.Name, Epoch: t.epoch})
	}
}

// keepConfirming notices a takeover even when there is nothing to commit.
func (t *term) keepConfirming(ctx context.Context) error {
	for alive := true; alive; alive = bus.Pause(ctx, announceEvery) {
		asked := time.Since(t.began)
		head, _, err := currentHead(ctx, t.nc)
		if err == nil && head.GetEpoch() != t.epoch {
			return errDeposed
		}
		if err == nil {
			t.confirmed.Store(int64(asked))
		} else if asked-time.Duration(t.confirmed.Load()) > commitTimeout && t.nc.IsConnected() {
			return fmt.Errorf("reading the head: %w", err)
		}
	}
	return nil
}

func (t *term) sure() bool {
	return time.Since(t.began)-time.Duration(t.confirmed.Load()) < confirmedFor
}

func (t *term) listen(ctx context.Context) (stop func(), err error) {
	beats, errBeats := t.nc.Subscribe(bus.Beat(bus.Any), t.onBeat)
	samples, errSamples := t.nc.Subscribe(bus.Sample(bus.Any), t.onSample)
	endpoints := append(t.endpoints(), t.pluginEndpoints()...)
	stopAPI, errAPI := bus.Serve(ctx, t.nc, "sublet-leader", "decides where sublet's work runs", endpoints)
	stop = func() {
		// These fail only on a closed connection, which has no subscriptions left.
		_, _ = beats.Unsubscribe(), samples.Unsubscribe()
		if stopAPI != nil {
			stopAPI()
		}
	}
	if err = errors.Join(errBeats, errSamples, errAPI); err != nil {
		stop()
	}
	return stop, err
}

// offer drops an input when the queue is full. Whoever sent it sends another soon.
func (t *term) offer(p pending) bool {
	select {
	case t.inputs <- p:
		return true
	default:
		return false
	}
}

func (t *term) loop(ctx context.Context, shutdown <-chan struct{}) error {
	ticker := time.NewTicker(control.SweepEvery)
	defer ticker.Stop()
	var queue []pending
	var paced <-chan time.Time
	steppedAt, readAt, reconnects, more := time.Now(), time.Now(), t.nc.Stats().Reconnects, true
	for {
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case closed(shutdown):
			return errShutDown
		case !t.sure():
			bus.Pause(ctx, 2*time.Millisecond+min(time.Since(steppedAt)/20, control.SweepEvery))
			continue
		case !more:
			select {
			case <-ctx.Done():
			case <-shutdown:
			case <-ticker.C:
				more = true
			case <-paced:
				more = true
			case p := <-t.inputs:
				_, written := p.Input.(control.Write)
				wait := min(time.Duration(t.state.Document().Members.Len())*pacePerMember,
					control.SweepEvery) - time.Since(steppedAt)
				if queue, more = append(queue, p), written || wait < leastPace || len(queue) >= maxInputs-1; !more && paced == nil {
					paced = time.After(wait)
				}
			case read := <-t.reads:
				read(t.state)
			}
			readAt = time.Now()
			continue
		case time.Since(readAt) > readsWaitFor:
			t.readWaiting()
			readAt = time.Now()
		}
		for range min(len(t.inputs), maxInputs-len(queue)) {
			queue = append(queue, <-t.inputs)
		}
		if t.state.Settling() {
			queue = writesFirst(queue)
		}
		if now := t.nc.Stats().Reconnects; now != reconnects ||
			max(time.Since(steppedAt), t.beats.lag(time.Since(t.began))) > stallAfter {
			queue, reconnects = append([]pending{{Input: control.Regrace{}}}, queue...), now
		}
		steppedAt, paced = time.Now(), nil
		out, err := t.step(ctx, queue)
		if err != nil {
			return err
		}
		if err := t.store.compact(ctx); err != nil {
			return fmt.Errorf("compacting: %w", err)
		}
		queue = queue[len(out.Replies):]
		more = out.More || len(queue) > 0
		t.Ready()
	}
}

// writesFirst keeps users from waiting behind the full beats with which every member greets a new leader.
func writesFirst(queue []pending) []pending {
	var writes []pending
	rest := slices.DeleteFunc(queue, func(p pending) bool {
		_, written := p.Input.(control.Write)
		if written {
			writes = append(writes, p)
		}
		return written
	})
	return slices.Insert(rest, 0, writes...)
}

// readWaiting lets reads in between the steps of a leader that is never idle, for a bounded part of its time.
func (t *term) readWaiting() {
	for began := time.Now(); time.Since(began) < readsWaitFor/2; {
		select {
		case read := <-t.reads:
			read(t.state)
		default:
			return
		}
	}
}

func closed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// step decides, commits, and only then tells anyone.
func (t *term) step(ctx context.Context, queue []pending) (control.Output, error) {
	inputs := make([]control.Input, len(queue))
	for i, p := range queue {
		inputs[i] = p.Input
	}
	out := control.Step(t.state, inputs, t.clock())
	if len(out.Changes) > 0 {
		began := time.Now()
		if err := t.store.commit(ctx, out.Changes); err != nil {
			return out, fmt.Errorf("committing: %w", err)
		}
		histogram.Observe(t.commits, time.Since(began))
	}
	if len(out.Deliveries) <= maxPushes {
		for _, delivery := range out.Deliveries {
			// The answer to its next beat carries it too.
			_ = bus.PublishCompact(t.nc, bus.Assign(delivery.Member), delivery.Assignment)
		}
	}
	for i, reply := range out.Replies {
		if queue[i].reply != nil {
			queue[i].reply(reply)
		}
	}
	if out.Outbox != nil {
		t.outbox.add(out.Outbox)
	}
	return out, nil
}
