package dispatch

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched"
	"github.com/sublet/sublet/internal/core/sched/queue"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// EstimatedStart returns nil if a task's start cannot be foreseen.
func (s *Dispatcher) EstimatedStart(t *pb.Task) *timestamppb.Timestamp {
	// What had to stop is not in the queue, and goes to the first room there is.
	if replicas := s.Doc.Replicas(fleet.TaskID(t)); s.work.Records.Stranded(t) > 0 {
		unit := fleet.Unit{replicas[slices.IndexFunc(replicas, fleet.Stranded)]}
		if s.Doc.Rooted(unit) != "" {
			return nil
		}
		demand := s.view.Demand(unit)
		return forecast{s, map[string][]span{}}.bookOn(s.planner.Promising(demand), demand, fleet.RanksOf(t), 0)
	}
	if s.queue.ShownStage(t, s.queue.Running()) != string(queue.Sched) {
		return nil
	}
	for _, row := range s.List(s.Doc.Rights(fleet.Admin)).GetTasks() {
		if row.GetKeyspace() == t.GetWork().GetKeyspace() && row.GetName() == t.GetWork().GetName() {
			return row.GetEstimatedStart()
		}
	}
	return nil
}

// estimatedRows is how far down the queue starts are estimated.
const estimatedRows = 100

// List lists the first tasks in line, and then those that may not compete yet. Of others' it gives no names.
func (s *Dispatcher) List(rights fleet.Rights) *pb.QueueView {
	view, running, future := &pb.QueueView{}, s.queue.Running(), forecast{s, map[string][]span{}}
	if view.Warnings = s.queue.Site.Warnings(); s.queue.Shares.Stale() != "" {
		view.Warnings = append(view.Warnings, s.queue.Shares.Stale())
	}
	var held []*queue.Entry
	var position uint32
	for turn := range s.queue.Walk() {
		if position++; position > fleet.PageRows/2 && !rights.Reach(turn.Work.GetKeyspace()) ||
			len(view.Tasks) >= fleet.PageRows {
			view.Unlisted++
			continue
		}
		row := s.queueRow(turn.Entry, rights, running)
		if row.Position = position; row.GetStage() == string(queue.Sched) && position <= estimatedRows {
			row.EstimatedStart = future.book(s.Doc.Tasks.Get(turn.ID), cmp.Or(row.GetPredicted().AsDuration(), unpredictable))
		}
		view.Tasks = append(view.Tasks, row)
	}
	for e := range s.queue.All() {
		if (e.Stage == queue.Depend || e.Stage == queue.Priority) && rights.Reach(e.Work.GetKeyspace()) {
			held = append(held, e)
		}
	}
	slices.SortFunc(held, func(a, b *queue.Entry) int { return cmp.Compare(a.Number, b.Number) })
	for _, e := range held[:min(len(held), fleet.PageRows/2)] {
		view.Tasks = append(view.Tasks, s.queueRow(e, rights, running))
	}
	view.Unlisted += uint32(max(len(held)-fleet.PageRows/2, 0))
	return view
}

func (s *Dispatcher) queueRow(e *queue.Entry, rights fleet.Rights, running queue.Running) *pb.QueuedTask {
	t := s.Doc.Tasks.Get(e.ID)
	row := &pb.QueuedTask{
		User: e.User, Account: e.Account, Stage: s.queue.ShownStage(t, running), Priority: e.Work.GetPriority(),
		Waiting: fleet.In(fleet.Current(t), fleet.SubPending).Len(),
		Needs:   e.Needs, Factors: s.queue.Factors(e, s.Now.Wall),
	}
	for _, factor := range row.GetFactors() {
		row.Precedence += factor.GetHours()
		factor.Stale = factor.GetPlugin() == queue.FairShareName && s.queue.Shares.Stale() != ""
	}
	if predicted := s.work.Runs.Predict(e.User, e.Time); predicted > 0 {
		row.Predicted = durationpb.New(predicted.Round(time.Second))
	}
	if s.view.Reservation.Task == e.Number {
		row.Reserved = s.view.Reservation.Members
	}
	if rights.Reach(e.Work.GetKeyspace()) {
		if row.Keyspace, row.Name = e.Work.GetKeyspace(), e.Work.GetName(); row.GetStage() != string(queue.Sched) {
			now, _ := s.queue.ExplainHold(t)
			row.Why = commit.Clip(now)
		}
	}
	return row
}

// forecast plays the queue forward on predicted run times, one start for each task. It is a guide, and decides nothing.
type forecast struct {
	*Dispatcher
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
		for _, p := range f.Doc.Ledger.Guests(name) {
			to := sched.Unknown
			if f.Doc.Task(p) != nil {
				_, to = f.timeLeft(p)
			}
			f.spans[name] = append(f.spans[name], span{to, fleet.BookFor(f.Doc.Spec(p), p.GetCpuMillis())})
		}
	}
	return f.spans[name]
}

// book returns nil if no end that can be foreseen would make room.
func (f forecast) book(t *pb.Task, lasts time.Duration) *timestamppb.Timestamp {
	if !fleet.WantsRoom(t) {
		return nil
	}
	return f.bookOn(f.reachable(t), f.nextDemand(t), fleet.RanksOf(t), lasts)
}

func (f forecast) bookOn(
	members []*pb.Member, demand sched.Demand, ranks int, lasts time.Duration,
) *timestamppb.Timestamp {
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
			if !f.view.On(demand, m).FitsBeside(later) {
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
	return timestamppb.New(f.Now.Wall.Add(at).Truncate(time.Second))
}
