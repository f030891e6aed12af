//go:build linux

package agent

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// TestMain lets the test binary stand in as the supervisor's command.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "keeper" {
		if Supervise(os.Args[2], slog.Default()) != nil {
			os.Exit(1)
		}
		return
	}
	os.Exit(m.Run())
}

const patience = time.Minute

// rig is a real bus with the member m1, whose leader the test plays.
type rig struct {
	bustest.Bus
	t      *testing.T
	cfg    Config
	leader *nats.Conn
	beats  *nats.Subscription
}

func newRig(t *testing.T) *rig {
	r := &rig{Bus: bustest.Start(t), t: t}
	id, err := auth.Issue(r.Home, "m1")
	r.Must(err)
	self, err := os.Executable()
	r.Must(err)
	machine, err := ThisMachine()
	r.Must(err)
	r.cfg = Config{
		Identity: id, Dir: r.Home.Member("m1"), CPUs: machine.CPUs, Owner: "ann", SupervisorCommand: []string{self, "keeper"},
		Log: slog.New(slog.DiscardHandler), Ready: func() {},
	}
	r.leader = r.Connect(fleet.Leader).Conn()
	r.beats, err = r.leader.SubscribeSync(bus.Beat("m1"))
	r.Must(err)
	r.Must(r.leader.Flush())
	t.Cleanup(func() { r.Must(Vacate(context.Background(), r.cfg.Dir, r.cfg.SupervisorCommand)) })
	return r
}

// background runs something until stop is called or the test ends.
func (r *rig) background(run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	ended := make(chan error, 1)
	go func() { ended <- run(ctx) }()
	stop = sync.OnceFunc(func() { cancel(); r.Must(<-ended) })
	r.t.Cleanup(stop)
	return stop
}

func (r *rig) startAgent() (stop func()) {
	return r.background(func(ctx context.Context) error { return Run(ctx, r.cfg) })
}

func (r *rig) nextBeat() (beat *pb.Beat, answer func(*pb.Assignment)) {
	r.t.Helper()
	msg, err := r.beats.NextMsg(patience)
	r.Must(err)
	beat = &pb.Beat{}
	r.Must(bus.DecodeCompact(msg.Header, msg.Data, beat))
	return beat, func(a *pb.Assignment) {
		r.Must(bus.Answer(r.leader, msg.Reply, &pb.BeatReply{Mark: a.GetMark(), Assignment: a}, nil))
	}
}

func (r *rig) serveSpec(spec *pb.Spec) {
	_, err := r.leader.Subscribe(bus.API(bus.Any, bus.Spec), func(msg *nats.Msg) {
		_ = bus.Answer(r.leader, msg.Reply, spec, nil) // The agent asks again.
	})
	r.Must(err)
}

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatal("gave up waiting for", what)
		}
	}
}
