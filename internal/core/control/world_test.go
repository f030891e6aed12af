package control

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/usage"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

type failer interface {
	Helper()
	Fatalf(string, ...any)
}

// world drives the real Step on a virtual clock, with members that do at once whatever they are told.
type world struct {
	t       failer
	state   *State
	stored  map[string]proto.Message
	members map[string]*member
	now     Clock
	events  []*pb.Event
	read    int
}

type member struct {
	libc              string
	layers            []*pb.HeldLayer
	assignment        *pb.Assignment
	beats             uint64
	answeredAt, lease time.Duration
	// silent members neither beat nor hear, and their guests carry on.
	silent bool
	// exposed members cannot confine.
	exposed, enrolled bool
	owner             float64
	labels            map[string]string
	instance          string
	// cores is 64 if it is zero.
	cores    uint32
	gpus     int
	withheld string
	// uses gives the cores that the guests of each name use.
	uses map[string]float64
	// wants gives the cores that they would use. Of the rest that cannot be told.
	wants map[string]float64
	// restoring, where it is set, also makes the member somebody else's.
	restoring *pb.Restoring
	// describe changes its facts.
	describe func(*pb.Facts)
	// says changes its facts, or else its sample.
	says func(*pb.Facts, *pb.Sample)
	// meddle changes what it reports.
	meddle func(*pb.Order, *pb.Report)
}

func newWorld(t failer, members ...string) *world {
	w := &world{t: t, members: map[string]*member{}, now: Clock{Wall: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)}}
	w.stored = map[string]proto.Message{fleet.HeadKey: &pb.Head{Incarnation: "test"}}
	for _, name := range members {
		w.members[name] = &member{}
	}
	w.takeOver()
	w.pass(2 * time.Second)
	w.story()
	return w
}

// takeOver replaces the leader with one that knows only what was committed.
func (w *world) takeOver() {
	head := proto.CloneOf(w.stored[fleet.HeadKey].(*pb.Head))
	head.Epoch, head.Version, head.Leader = head.GetEpoch()+1, head.GetVersion()+1, fmt.Sprint("leader", head.GetEpoch()+1)
	doc := fleet.New(head)
	for key, record := range w.stored {
		if err := doc.Load(key, func(into proto.Message) error { proto.Merge(into, record); return nil }); err != nil {
			w.t.Fatalf("%v", err)
		}
	}
	w.state = New(doc, w.now)
	w.step()
}

func (w *world) step(inputs ...Input) (replies []Reply) {
	for more := true; more; {
		out := Step(w.state, inputs, w.now)
		if len(out.Changes) > 1000 || proto.Size(out.Outbox) > 300<<10 {
			w.t.Fatalf("a commit of %d keys and %d bytes of events would not fit a batch",
				len(out.Changes), proto.Size(out.Outbox))
		}
		for _, change := range out.Changes {
			if delete(w.stored, change.Key); change.Record != nil {
				w.stored[change.Key] = proto.Clone(change.Record)
			}
		}
		for _, delivery := range out.Deliveries {
			if m := w.members[delivery.Member]; !m.silent {
				m.assignment = delivery.Assignment
			}
		}
		w.events, replies, inputs = append(w.events, out.Outbox.GetEvents()...), append(replies, out.Replies...),
			inputs[len(out.Replies):]
		if more = out.More || len(inputs) > 0; out.Outbox != nil {
			w.state.take(Published{out.Outbox.GetVersion()})
		}
	}
	return replies
}

func (m *member) beat(name string, now time.Duration) Beat {
	m.beats++
	beat := &pb.Beat{
		Run: "r", Number: m.beats, Applied: m.assignment.GetMark(), Lease: durationpb.New(m.lease),
		Facts: &pb.Facts{Cores: cmp.Or(m.cores, 64), MemoryBytes: 16 << 30, Labels: m.labels},
	}
	beat.Facts.Address, beat.Facts.Withheld, beat.Facts.OpenFiles = name+".lab", m.withheld, 4096
	beat.Facts.Instance, beat.Facts.Architecture = m.instance, "amd64"
	beat.Facts.Libc, beat.Layers = m.libc, m.layers
	for i := range m.gpus {
		beat.Facts.Gpus = append(beat.Facts.Gpus,
			&pb.Gpu{Uuid: fmt.Sprint(name, "-", i), Index: uint32(i), MemoryBytes: testCardBytes})
	}
	beat.Facts.Owner, beat.Facts.Confinement, beat.Facts.Enrolled =
		fleet.Admin, &pb.Confinement{Uids: !m.exposed}, m.enrolled
	if beat.Facts.Restoring = m.restoring; m.restoring != nil {
		beat.Facts.Owner = "host"
	}
	if m.describe != nil {
		m.describe(beat.GetFacts())
	}
	for _, order := range m.assignment.GetOrders() {
		r := &pb.Report{
			Directory: order.GetDirectory().GetName(), Attempt: order.GetAttempt(), Goal: order.GetGoal(),
			Phase: pb.Phase_PHASE_WARM,
		}
		if order.GetGoal() == pb.Goal_GOAL_RUN {
			r.Phase, r.Proved, r.Filled, r.Whole, r.SinceUp = pb.Phase_PHASE_ALIVE, true, true, true, durationpb.New(0)
		} else if order.GetGoal() == pb.Goal_GOAL_STOP {
			r.Phase, r.Filled, r.Whole, r.SinceStop = pb.Phase_PHASE_ENDED, true, true, durationpb.New(0)
		}
		if beat.Reports = append(beat.Reports, r); m.meddle != nil {
			m.meddle(order, r)
		}
	}
	if m.says != nil {
		m.says(beat.GetFacts(), &pb.Sample{})
	}
	return Beat{name, beat, now}
}

func (m *member) sample() *pb.Sample {
	sample := &pb.Sample{CpuOwner: m.owner, OwnerPressure: new(0.0), MemoryTotalBytes: 16 << 30}
	for _, order := range m.assignment.GetOrders() {
		cores, uses := m.uses[order.GetName()]
		use := &pb.GuestUse{Directory: order.GetDirectory().GetName(), Cores: cores}
		if wanted, ok := m.wants[order.GetName()]; ok {
			use.WantedCores = &wanted
		}
		if uses || use.WantedCores != nil {
			sample.Guests = append(sample.Guests, use)
		}
	}
	if m.says != nil {
		m.says(&pb.Facts{}, sample)
	}
	return sample
}

const testCardBytes = 4 << 30

const pace = 250 * time.Millisecond

func (w *world) pass(d time.Duration) {
	for range d / pace {
		w.now = Clock{Elapsed: w.now.Elapsed + pace, Wall: w.now.Wall.Add(pace)}
		var inputs []Input
		for _, name := range slices.Sorted(maps.Keys(w.members)) {
			if m := w.members[name]; !m.silent {
				if inputs = append(inputs, m.beat(name, w.now.Elapsed)); w.now.Elapsed%time.Second == 0 {
					inputs = append(inputs, Sample{name, m.sample()})
				}
			}
		}
		for i, reply := range w.step(inputs...) {
			if answer, ok := reply.Message.(*pb.BeatReply); ok {
				m := w.members[inputs[i].(Beat).Member]
				if m.answeredAt, m.lease = w.now.Elapsed, answer.GetLease().AsDuration(); answer.GetAssignment().GetMark().
					GetVersion() > m.assignment.GetMark().GetVersion() {
					m.assignment = answer.GetAssignment()
				}
			}
		}
	}
}

func (w *world) try(req WriteRequest) Reply { return w.step(Write{fleet.Admin, req})[0] }

func (w *world) do(req WriteRequest) *pb.WriteReply {
	w.t.Helper()
	reply := w.try(req)
	if reply.Err != nil {
		w.t.Fatalf("%v", reply.Err)
	}
	return reply.Message.(*pb.WriteReply)
}

// applying builds a request from the inside of each program's YAML map.
func (w *world) applying(programs ...string) *pb.ApplyRequest {
	w.t.Helper()
	req := &pb.ApplyRequest{}
	for _, program := range programs {
		file, err := spec.Parse("test", []byte("{kind: program, keyspace: k, command: [x], "+program+"}"))
		if err != nil {
			w.t.Fatalf("%v", err)
		}
		req.Definitions = append(req.Definitions, file.Definitions[0].Definition)
	}
	return req
}

func (w *world) apply(programs ...string) { w.t.Helper(); w.do(w.applying(programs...)) }

// start applies programs, lets them come up, and forgets the events so far.
func (w *world) start(programs ...string) {
	w.t.Helper()
	w.apply(programs...)
	w.pass(time.Second)
	w.story()
}

func (w *world) move(name, to string) {
	w.t.Helper()
	w.do(&pb.MoveRequest{Keyspace: "k", Name: name, Member: to})
}

func (w *world) cordon(member string, how pb.Cordon) {
	w.do(&pb.CordonRequest{Member: member, Cordon: how})
}

// story returns the kinds of the events since it was last called.
func (w *world) story() string {
	var kinds []string
	for _, e := range w.events[w.read:] {
		if e.GetKind() != usage.ChargeEvent {
			kinds = append(kinds, e.GetKind())
		}
	}
	w.read = len(w.events)
	return strings.Join(kinds, " ")
}

func (w *world) same(got, want string) {
	w.t.Helper()
	if got != want {
		w.t.Fatalf("at %s:\n got %q\nwant %q", w.now.Elapsed, got, want)
	}
}

func (w *world) wantStory(want string) { w.t.Helper(); w.same(w.story(), want) }

// want checks every placement, written as program@member:state#attempt.
func (w *world) want(want string) {
	w.t.Helper()
	var all []string
	for _, p := range w.state.Doc.Placements.All() {
		all = append(all, fmt.Sprintf("%s@%s:%s#%d", p.GetProgram(), p.GetMember(), fleet.Word(w.state.members.ShownState(p)),
			p.GetAttempt()))
	}
	w.same(strings.Join(all, " "), want)
}

func (w *world) has(text string, parts ...string) {
	w.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			w.t.Fatalf("%q is not in %q", part, text)
		}
	}
}

func (w *world) why(name string) string {
	why, err := w.state.Views.Why(&pb.NameRequest{Keyspace: "k", Name: name})
	if err != nil {
		w.t.Fatalf("%v", err)
	}
	text := strings.Join(why.GetNotes(), "; ")
	for _, p := range why.GetPlacements() {
		text += fmt.Sprintf(" | %s | %s | %s", p.GetReason(), p.GetNow(), p.GetChange())
	}
	return text
}

func (w *world) lastEvent(kind string) *pb.Event {
	for _, e := range slices.Backward(w.events) {
		if e.GetKind() == kind {
			return e
		}
	}
	return nil
}

func (w *world) lastMove() *pb.Move {
	for _, e := range slices.Backward(w.events) {
		if e.GetMove() != nil {
			return e.GetMove()
		}
	}
	return nil
}

// crash makes every guest that a member is told to run end before it proves ok.
func crash(order *pb.Order, r *pb.Report) {
	if order.GetGoal() == pb.Goal_GOAL_RUN {
		r.Phase, r.Proved, r.Detail = pb.Phase_PHASE_ENDED, false, "exited with code 1"
	}
}

// stall makes a member never finish what orders with this goal ask.
func stall(goal pb.Goal) func(*pb.Order, *pb.Report) {
	return func(order *pb.Order, r *pb.Report) {
		if order.GetGoal() == goal {
			r.Phase, r.Proved, r.Filled, r.Whole = pb.Phase_PHASE_PREPARING, false, false, false
		}
	}
}

func (w *world) m1() *pb.MemberView {
	return w.state.Views.Members(&pb.ListRequest{Names: []string{"m1"}}).GetMembers()[0]
}

// order returns what a placement's member has been told of it.
func (w *world) order(p *pb.Placement) *pb.Order {
	orders := w.state.assigner.Of(p.GetMember()).GetOrders()
	return orders[slices.IndexFunc(orders, func(o *pb.Order) bool {
		return proto.Equal(o.GetDirectory(), p.GetDirectory())
	})]
}
