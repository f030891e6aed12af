package priority

import (
	"context"
	"log/slog"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// patience is only ever used up by a test that fails.
	patience = 30 * time.Second
	week     = 7 * 24 * time.Hour
)

// rig is a real bus, on which a test plays the leader.
type rig struct {
	bustest.Bus
	t      *testing.T
	leader jetstream.JetStream
	// clock is the time of the last event.
	clock time.Time

	mu         sync.Mutex
	accounting *pb.Accounting
	asked      int
	pushes     []time.Time
	table      map[string]float64
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{Bus: bustest.Start(t), t: t, clock: time.Now(), accounting: &pb.Accounting{
		Users: []string{"alice", "bob", "carol"}, HalfLife: durationpb.New(week), GpuWeight: 10, CoreWeight: 1,
	}}
	r.leader = r.Connect(fleet.Leader)
	return r
}

func (r *rig) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// lead answers the leader's two verbs until stop is called.
func (r *rig) lead() (stop func()) {
	stop, err := bus.Serve(r.t.Context(), r.leader.Conn(), "leader", "", []bus.Endpoint{
		bus.Handle(bus.Accounting, "", func(context.Context, string, *emptypb.Empty) (reply *pb.Accounting, _ error) {
			r.locked(func() { r.asked, reply = r.asked+1, proto.CloneOf(r.accounting) })
			return reply, nil
		}),
		bus.Handle(bus.Shares, "", func(_ context.Context, _ string, req *pb.FairShares) (*pb.WriteReply, error) {
			r.locked(func() {
				r.accounting.Digest, r.pushes, r.table = req.GetDigest(), append(r.pushes, time.Now()), map[string]float64{}
				for _, v := range req.GetValues() {
					r.table[v.GetAccount()+"/"+v.GetUser()] = v.GetValue()
				}
			})
			return &pb.WriteReply{}, nil
		}),
	})
	r.Must(err)
	r.Must(r.leader.Conn().Flush())
	return stop
}

// Write is the service's log, in which none of these tests should cause a warning.
func (r *rig) Write(line []byte) (int, error) {
	r.t.Errorf("the service complains: %s", line)
	return len(line), nil
}

// serve returns once the service is ready.
func (r *rig) serve() (stop func()) {
	id, err := auth.Issue(r.Home, fleet.Priority)
	r.Must(err)
	ctx, cancel := context.WithCancel(r.t.Context())
	ready, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		ended <- Run(ctx, Config{
			Identity: id, Log: slog.New(slog.NewTextHandler(r, &slog.HandlerOptions{Level: slog.LevelWarn})),
			Ready: func() { close(ready) },
		})
	}()
	select {
	case <-ready:
	case err := <-ended:
		r.t.Fatal(err)
	}
	stop = sync.OnceFunc(func() { cancel(); r.Must(<-ended) })
	r.t.Cleanup(stop)
	return stop
}

func (r *rig) emit(charges ...*pb.Charge) {
	r.t.Helper()
	r.clock = r.clock.Add(time.Millisecond)
	data, err := bus.Encode(&pb.Event{Kind: chargedKind, At: timestamppb.New(r.clock), Charges: charges})
	r.Must(err)
	_, err = r.leader.Publish(r.t.Context(), bus.Event(chargedKind), data)
	r.Must(err)
}

// await calls done with the lock held.
func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	for deadline, ok := time.Now().Add(patience), false; ; time.Sleep(10 * time.Millisecond) {
		if r.locked(func() { ok = done() }); ok {
			return
		}
		if time.Now().After(deadline) {
			r.locked(func() { r.t.Fatalf("gave up on %s; the table is %v", what, r.table) })
		}
	}
}

func (r *rig) awaitTable(want map[string]float64) {
	r.t.Helper()
	r.await("a table", func() bool { return maps.Equal(r.table, want) })
}

func (r *rig) awaitRounds(more int) {
	r.t.Helper()
	r.locked(func() { more += r.asked })
	r.await("more rounds", func() bool { return r.asked >= more })
}
