package control

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/sched/queue"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// estimatedRows is how far down the queue starts are estimated.
const estimatedRows = 100

// shownStage counts a task that a limit holds as one that depends, as Flux does.
func (s *State) shownStage(t *pb.Task, running queue.Running) string {
	e := s.queue.Get(fleet.TaskID(t))
	if e == nil || e.Stage == queue.Run {
		return ""
	}
	most, _ := s.queue.Allow(&e.Ticket, running)
	if e.Stage == queue.Sched && (most < ranksOf(t) || s.overLimit(t) || s.heldBack(t)) {
		return string(queue.Depend)
	}
	return string(e.Stage)
}

// Queue lists the first tasks in line, and then those that may not compete yet. Of others' it gives no names.
func (s *State) Queue(rights fleet.Rights) *pb.QueueView {
	view, running, future := &pb.QueueView{}, s.running(), forecast{s, map[string][]span{}}
	var held []*queue.Entry
	var position uint32
	for turn := range s.queue.Walk() {
		if position++; position > pageRows/2 && !rights.Reach(turn.Work.GetKeyspace()) || len(view.Tasks) >= pageRows {
			view.Unlisted++
			continue
		}
		row := s.queueRow(turn.Entry, rights, running)
		if row.Position = position; row.GetStage() == string(queue.Sched) && position <= estimatedRows {
			row.EstimatedStart = future.book(s.doc.Tasks.Get(turn.ID), cmp.Or(row.GetPredicted().AsDuration(), unpredictable))
		}
		view.Tasks = append(view.Tasks, row)
	}
	for e := range s.queue.All() {
		if (e.Stage == queue.Depend || e.Stage == queue.Priority) && rights.Reach(e.Work.GetKeyspace()) {
			held = append(held, e)
		}
	}
	slices.SortFunc(held, func(a, b *queue.Entry) int { return cmp.Compare(a.Number, b.Number) })
	for _, e := range held[:min(len(held), pageRows/2)] {
		view.Tasks = append(view.Tasks, s.queueRow(e, rights, running))
	}
	view.Unlisted += uint32(max(len(held)-pageRows/2, 0))
	return view
}

func (s *State) queueRow(e *queue.Entry, rights fleet.Rights, running queue.Running) *pb.QueuedTask {
	t := s.doc.Tasks.Get(e.ID)
	row := &pb.QueuedTask{
		User: e.User, Account: e.Account, Stage: s.shownStage(t, running), Priority: e.Work.GetPriority(), Waiting: fleet.In(fleet.Current(t), fleet.SubPending).Len(),
		Needs: e.Needs, Factors: s.queue.Factors(e, s.now.Wall),
	}
	for _, factor := range row.GetFactors() {
		row.Precedence += factor.GetHours()
	}
	if predicted := s.runs.Predict(e.User, e.Time); predicted > 0 {
		row.Predicted = durationpb.New(predicted.Round(time.Second))
	}
	if s.reservation.task == e.Number {
		row.Reserved = s.reservation.members
	}
	if rights.Reach(e.Work.GetKeyspace()) {
		if row.Keyspace, row.Name = e.Work.GetKeyspace(), e.Work.GetName(); row.GetStage() != string(queue.Sched) {
			now, _ := s.explainHold(t)
			row.Why = clip(now)
		}
	}
	return row
}

// forecast plays the queue forward on predicted run times, one start for each task. It is a guide, and decides nothing.
type forecast struct {
	*State
	spans map[string][]span
}

// span is what some work books on a member until a time, counted from now.
type span struct {
	to     time.Duration
	booked fleet.Bookings
}

func (f forecast) of(m *pb.Member) []span {
	name := m.GetName()
	if f.spans[name] == nil {
		f.spans[name] = []span{{}}
		for _, p := range f.doc.Guests(name) {
			to := sched.Unknown
			if f.doc.Task(p) != nil {
				_, to = f.timeLeft(p)
			}
			f.spans[name] = append(f.spans[name], span{to, fleet.BookFor(f.doc.Spec(p), p.GetCpuMillis())})
		}
	}
	return f.spans[name]
}

// book returns nil if no end that can be foreseen would make room.
func (f forecast) book(t *pb.Task, lasts time.Duration) *timestamppb.Timestamp {
	if !wantsRoom(t) {
		return nil
	}
	return f.bookOn(f.reachable(t), f.nextDemand(t), ranksOf(t), lasts)
}

func (f forecast) bookOn(members []*pb.Member, demand sched.Demand, ranks int, lasts time.Duration) *timestamppb.Timestamp {
	type start struct {
		member string
		at     time.Duration
	}
	var starts []start
	for _, m := range members {
		if !sched.Open(m) {
			continue
		}
		spans := f.of(m)
		slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.to, b.to) })
		// What is left after each end, counting all that is yet to start there.
		var later fleet.Bookings
		at := sched.Unknown
		for _, s := range slices.Backward(spans) {
			if !f.view.Holds(m, later, demand.Wants) {
				break
			}
			at, later = s.to, later.Plus(s.booked)
		}
		if at != sched.Unknown {
			starts = append(starts, start{m.GetName(), at})
		}
	}
	if len(starts) < ranks {
		return nil
	}
	slices.SortStableFunc(starts, func(a, b start) int { return cmp.Compare(a.at, b.at) })
	at := starts[ranks-1].at
	for _, s := range starts[:ranks] {
		f.spans[s.member] = append(f.spans[s.member], span{at + lasts, demand.Wants})
	}
	return timestamppb.New(f.now.Wall.Add(at).Truncate(time.Second))
}
