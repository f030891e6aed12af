package faults

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const reclaimed = "its owner has reclaimed it"

// agent is one run of a member's agent: the real reconcile.Member, and the model that is its host. All of it is
// forgotten in a crash.
type agent struct {
	*member
	threads
	real     *reconcile.Member
	id       string
	beats    uint64
	beatAt   time.Duration
	repeater reconcile.Repeater
	specs    map[string]*pb.Spec
	// settingUp holds the folders in which one of its reconcilers is running a task's setup.
	settingUp              fleet.Set
	hasNews, wasUnanswered bool
}

func startAgent(m *member) {
	m.agents++
	a := &agent{member: m, id: fmt.Sprint(m.agents), specs: map[string]*pb.Spec{}, settingUp: fleet.Set{}}
	never := func(error) bool { return false }
	a.real = reconcile.NewMember(reconcile.Host{
		Name: m.name, BootID: m.bootID(), Scheduler: a, Fleet: a, Disk: a, Supervisor: a, Owner: a,
		Open: func(r *reconcile.Reconciler) (reconcile.Runtime, reconcile.Store, reconcile.Dumps) {
			d := m.directory(r.Name)
			return guests{a, d}, &disk{agent: a, dir: d}, &d.dump
		},
		Restores: m.facts.GetRestoring().GetOthers,
		Removed:  func() {}, Passing: never, DiskFull: never, Log: slog.New(slog.DiscardHandler),
		Within: func(ctx context.Context, _ string) context.Context { return ctx },
		Span: func(ctx context.Context, _ string, _ *pb.Order) (context.Context, reconcile.EndSpan) {
			return ctx, func(error, ...attribute.KeyValue) {}
		},
	}, m.newest)
	m.agent = a
	a.Go(func() { a.real.Run(context.Background()) })
}

// stopAgent is a crash: no thread takes another step.
func (m *member) stopAgent() {
	if a := m.agent; a != nil {
		m.agent = nil
		a.kill()
	}
}

func (a *agent) tick() {
	a.runReady()
	due := a.now >= a.beatAt
	if due || a.hasNews || a.wasUnanswered {
		a.beat()
	}
	if !due {
		return
	}
	a.beatAt = a.now + fleet.BeatEvery
	a.runs = slices.DeleteFunc(a.runs, func(r *run) bool { return r.GetEnded() && !a.real.Needs(r.Run) })
	sample := &pb.Sample{
		CpuOwner: float64(min(a.loaded, 1)), OwnerPressure: new(0.0), MemoryTotalBytes: a.facts.GetMemoryBytes(),
		DiskRoomBytes: 1 << 40,
	}
	if a.full > 0 {
		sample.DiskRoomBytes = 0
	}
	a.ask(a.member, control.Sample{Member: a.name, Sample: sample}, nil)
}

func (a *agent) beat() {
	if a.hasNews, a.wasUnanswered = false, true; !a.connected() {
		return
	}
	a.beats++
	beat := &pb.Beat{Run: a.id, Number: a.beats, Facts: a.facts}
	if a.reclaimed > 0 {
		beat.Facts = proto.CloneOf(a.facts)
		beat.Facts.Withheld = reclaimed
	}
	a.real.Describe(beat)
	sentAt := a.clock()
	beat = a.repeater.Shorten(beat)
	a.ask(a.member, control.Beat{Member: a.name, Beat: beat}, func(l *leader, reply control.Reply) {
		a.send(l, a.member, func() {
			if a.repeater.Answered(beat, reply.Err) {
				a.hasNews = true
			}
			if a.agent == a && reply.Err == nil {
				a.wasUnanswered = false
				a.real.Hear(beatReply(reply), sentAt)
				a.heed(beatReply(reply).GetAssignment())
			}
		})
	})
}

// heed lets the agent act on an assignment that it has been given, and checks the bookings of one that it obeys.
func (a *agent) heed(assignment *pb.Assignment) {
	before := a.real.Applied()
	if a.runReady(); a.real.Applied() != before {
		a.checkBookings(a.member, assignment)
	}
}

func (a *agent) Now() time.Duration { return a.clock() }

func (a *agent) Wall() time.Time { return time.Unix(1e9, 0).Add(a.now) }

func (a *agent) Wait(ctx context.Context, signal wake.Signal, most time.Duration) bool {
	began := a.clock()
	err := a.until(ctx, func() bool { return len(signal) > 0 || a.clock()-began >= most })
	select {
	case <-signal:
	default:
	}
	return err == nil
}

// work takes a time that is drawn, so that faults fall within and between any two actions.
func (a *agent) work(ctx context.Context) error {
	a.Wait(ctx, nil, oneOf(a.world, 0, 0, tick, a.upTo(2*time.Second)))
	return ctx.Err()
}

func (a *agent) Spec(ctx context.Context, order *pb.Order) (*pb.Spec, error) {
	id := order.GetSpec()
	if a.specs[id] == nil {
		if err := a.until(ctx, func() bool { return a.connected() && a.active() != nil }); err != nil {
			return nil, err
		}
		if a.specs[id] = a.active().Document().Specs.Get(id); a.specs[id] == nil {
			return nil, reconcile.ErrAgain
		}
	}
	return a.specs[id], nil
}

func (a *agent) Tell(reconcile.Urgency) { a.hasNews = true }

func (a *agent) AwaitOutput(ctx context.Context, _ string) {
	_ = a.until(ctx, a.connected) // Its caller looks at ctx.
}

func (a *agent) Directories() (names []string, _ error) {
	for _, d := range a.directories {
		names = append(names, d.name)
	}
	return names, nil
}

func (a *agent) RecordNewest(newest *pb.Mark) error {
	if a.full == 0 {
		a.newest = newest
	}
	return a.writable()
}

func (a *agent) BelowFloor() bool { return a.full > 0 }

func (a *agent) Hold(directory string, _ *pb.Allowance) reconcile.Hold {
	switch {
	case a.evicted.Has(directory):
		return reconcile.Hold{Kind: reconcile.Evicted, Why: shortOfMemory}
	case a.reclaimed > 0:
		return reconcile.Hold{Kind: reconcile.Withheld, Why: reclaimed}
	}
	return reconcile.Hold{}
}

func (a *agent) Yield(run *pb.Run) *pb.Yield {
	if run.GetParking().GetWhy() == "" {
		return nil
	}
	return &pb.Yield{Why: reclaimed, Since: durationpb.New(a.clock() - time.Duration(run.GetParkedAt()))}
}

func (*agent) SetRest(time.Duration) {}
