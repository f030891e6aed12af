package crowd

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

// timedEvery is how many samples apart an agent times a round trip.
const timedEvery = 5

type guest struct {
	order  *pb.Order
	endsAt time.Time
	ended  bool
}

type member struct {
	*Crowd
	name      string
	nc        *nats.Conn
	facts     *pb.Facts
	news      wake.Signal
	renewedAt atomic.Int64
	filter    reconcile.SampleFilter
	lease     reconcile.Lease

	mu       sync.Mutex
	repeater reconcile.Repeater
	specs    fleet.Set
	applied  *pb.Mark
	guests   []*guest
	// The crowd shares the machine with what it measures, so it works out nothing twice.
	// repeating is unset, and load is nil, once something has changed.
	repeating bool
	load      *pb.Sample
}

func newMember(c *Crowd, name string, nc *nats.Conn) *member {
	return &member{Crowd: c, name: name, nc: nc, news: wake.New(), specs: fleet.Set{}, facts: &pb.Facts{
		Cores: uint32(c.Cores), MemoryBytes: uint64(c.Cores) * 4 * units.GiB, Owner: fleet.Admin, Address: "127.0.0.1",
		OpenFiles: 1 << 20,
		Labels:    map[string]string{"arch": "amd64"}, Kernel: "6.12.0", Cgroups: "v2", Release: "crowd",
	}}
}

func (m *member) listen() error {
	_, err := m.nc.Subscribe(bus.Assign(m.name), func(msg *nats.Msg) {
		if assignment := (&pb.Assignment{}); bus.DecodeCompact(msg.Header, msg.Data, assignment) == nil {
			m.apply(assignment)
		}
	})
	_, errQuiet := bus.HearQuietly(m.nc, m.name, func(reply *pb.BeatReply, err error) {
		m.mu.Lock()
		if m.repeater.Prompted(err) {
			m.repeating = false
			m.news.Raise()
		}
		m.mu.Unlock()
		if reply.GetAssignment() != nil {
			m.apply(reply.GetAssignment())
		}
	})
	return errors.Join(err, errQuiet)
}

func (m *member) live(ctx context.Context) {
	defer m.nc.Close()
	if !bus.Pause(ctx, rand.N(fleet.BeatEvery)) {
		return
	}
	ticks := time.NewTicker(fleet.BeatEvery)
	defer ticks.Stop()
	var retries reconcile.Retries
	for number, samples := uint64(1), rand.N(timedEvery); ctx.Err() == nil; number++ {
		var again <-chan time.Time
		if wait, ok := retries.After(m.beat(ctx, number)); ok {
			again = time.After(wait)
		}
		select {
		case <-ticks.C:
			for _, sample := range m.filter.Pass(m.sample()) {
				if samples++; samples%timedEvery == 0 {
					_ = m.nc.FlushTimeout(200 * time.Millisecond) // An agent times this.
				}
				_ = bus.PublishCompact(m.nc, bus.Sample(m.name), sample) // Another follows.
			}
		case <-m.news:
		case <-again:
		case <-ctx.Done():
		}
	}
}

func (m *member) apply(assignment *pb.Assignment) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if reconcile.Older(assignment.GetMark(), m.applied) || proto.Equal(assignment.GetMark(), m.applied) {
		return
	}
	before := map[string]*guest{}
	for _, g := range m.guests {
		before[g.order.GetDirectory().GetName()] = g
	}
	m.applied, m.guests, m.repeating, m.load = assignment.GetMark(), nil, false, nil
	for _, order := range assignment.GetOrders() {
		g := before[order.GetDirectory().GetName()]
		if g != nil && g.order.GetAttempt() == order.GetAttempt() && order.GetGoal() == pb.Goal_GOAL_RUN {
			delete(before, order.GetDirectory().GetName())
		} else if g = (&guest{
			endsAt: time.Now().Add(rand.N(m.Longest)), ended: order.GetGoal() != pb.Goal_GOAL_RUN,
		}); !g.ended {
			m.Running.Add(1)
			m.Started.Add(1)
		}
		g.order, m.guests = order, append(m.guests, g)
	}
	for _, g := range before {
		if !g.ended {
			m.Running.Add(-1)
			m.Stopped.Add(1)
		}
	}
	m.news.Raise()
}

// compose also returns the specs that have yet to be fetched.
func (m *member) compose(number uint64) (beat *pb.Beat, applied *pb.Mark, specs []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	due := func(g *guest) bool { return g.order.GetSubtask() && !g.ended && now.After(g.endsAt) }
	if m.repeating && !slices.ContainsFunc(m.guests, due) {
		return m.repeater.Repeat(number), m.applied, nil
	}
	beat = &pb.Beat{
		Run: "crowd", Number: number, Applied: m.applied, Facts: m.facts, Lease: durationpb.New(m.lease.Length),
	}
	for _, g := range m.guests {
		r := &pb.Report{
			Directory: g.order.GetDirectory().GetName(), Attempt: g.order.GetAttempt(), Goal: g.order.GetGoal(),
			Phase:  pb.Phase_PHASE_ALIVE,
			Filled: true, Whole: true, Proved: true, Begun: true,
		}
		if due(g) {
			g.ended = true
			m.Running.Add(-1)
		}
		if g.ended {
			r.Phase = pb.Phase_PHASE_ENDED
		}
		if g.ended && r.GetGoal() == pb.Goal_GOAL_RUN {
			r.Detail, r.Outcome = "exited with code 0", &pb.Outcome{Succeeded: true, Exited: true}
		}
		if beat.Reports = append(beat.Reports, r); !m.specs.Has(g.order.GetSpec()) {
			m.specs.Add(g.order.GetSpec())
			specs = append(specs, g.order.GetSpec())
		}
	}
	beat = m.repeater.Shorten(beat)
	m.repeating = beat.GetRepeats() != 0
	return beat, m.applied, specs
}

// beat reports whether the next can wait until it is due.
func (m *member) beat(ctx context.Context, number uint64) bool {
	sent, applied, specs := m.compose(number)
	if len(specs) > 0 {
		// An agent's beats do not wait for this either.
		m.living.Go(func() { m.fetch(ctx, specs) })
	}
	if sent.GetQuiet() && bus.BeatQuietly(m.nc, m.name, sent) == nil {
		return true
	}
	asking, cancel := context.WithTimeout(ctx, reconcile.AnswerWithin)
	defer cancel()
	m.mu.Lock()
	sentAt, crowded := time.Since(epoch), m.repeater.Crowded()
	m.mu.Unlock()
	reply, err := bus.AskBeat(asking, m.nc, m.name, sent, crowded)
	m.mu.Lock()
	if m.repeater.Hear(reply, err); m.repeater.Answered(sent, err) {
		m.repeating = false
		m.news.Raise()
	}
	canWait := m.repeater.CanWait(sent)
	m.mu.Unlock()
	if reply.GetAssignment() != nil {
		m.apply(reply.GetAssignment())
	}
	if err == nil && m.lease.Renew(reply, applied, sentAt) {
		m.renewedAt.Store(int64(sentAt))
	}
	return err == nil || fleet.CodeOf(err) != 0 || canWait
}

func (m *member) fetch(ctx context.Context, specs []string) {
	for _, id := range specs {
		if bus.Call(ctx, m.nc, bus.API(m.name, bus.Spec), &pb.NameRequest{Name: id}, &pb.Spec{}) != nil {
			m.mu.Lock()
			delete(m.specs, id)
			m.mu.Unlock()
		}
	}
}

func (m *member) sample() (load *pb.Sample, quiet bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.load != nil {
		return m.load, m.repeater.Quiet()
	}
	s := &pb.Sample{
		CpuOwner: rand.Float64() / 50, CpuSublet: rand.Float64() / 1000, CpuPressure: new(rand.Float64() / 100),
		MemoryPressure: new(0.0), IoPressure: new(0.0),
		OwnerPressure: new(0.0), MemoryTotalBytes: m.facts.GetMemoryBytes(), MemoryOwnerBytes: units.GiB,
		DiskRoomBytes: 500 * units.GiB,
		Rtt:           durationpb.New(200 * time.Microsecond), Cores: uint32(m.Cores),
	}
	for _, g := range m.guests {
		use := &pb.GuestUse{
			Directory: g.order.GetDirectory().GetName(), Cores: 0.9 + rand.Float64()/10,
			MemoryBytes: units.GiB + rand.Uint64N(units.MiB), DiskBytes: units.MiB,
		}
		s.CpuGuests, s.MemoryGuestsBytes =
			s.GetCpuGuests()+use.GetCores()/float64(m.Cores), s.GetMemoryGuestsBytes()+use.GetMemoryBytes()
		s.Guests = append(s.Guests, use)
	}
	m.load = s
	return s, m.repeater.Quiet()
}
