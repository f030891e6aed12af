package history

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/histogram"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// longestGap is the most time that one sample stands for, besides those that were left out before it. After a longer
// silence nothing is known of the time between.
const longestGap = 3 * fleet.BeatEvery

// counted are the kinds of event that are worth decoding.
var counted = []string{"task.succeed", "task.failed", "task.reverted", "move.done", "move.reverted", "leader.elected"}

// NewTotals returns the totals of a fleet in which nothing has happened.
func NewTotals() *pb.Totals {
	return &pb.Totals{
		Gained: &pb.Gained{CoreHours: &pb.Hours{}, GpuHours: &pb.Hours{}}, Gaps: histogram.Brief(),
		MoveTimes: histogram.Long(),
		Handbacks: map[string]*pb.Histogram{handbackKey(false): histogram.Brief(), handbackKey(true): histogram.Brief()},
	}
}

func handbackKey(stopped bool) string {
	if stopped {
		return "stopped"
	}
	return "parked"
}

// count returns the time that a sample stands for.
// That is the time since the member's last, so sending more of them gains nothing.
func (s *state) count(member string, at time.Time, sample *pb.Sample) time.Duration {
	over, last := fleet.BeatEvery, s.heardAt[member]
	omitted := time.Duration(min(sample.GetOmitted(), fleet.QuietBeats)) * fleet.BeatEvery
	if gap := at.Sub(last); gap.Abs() <= longestGap+omitted {
		over = max(gap, 0)
	}
	if !last.IsZero() || len(s.heardAt) < maxMembers {
		s.heardAt[member] = at
	}
	u, totals := useOf(sample, over), s.head.GetTotals()
	s.open[0].add(whole, &use{amounts: u.amounts})
	s.open[0].add(member, u)

	totals.Samples++
	if totals.GetGained().GetSince() == nil {
		totals.Gained.Since = timestamppb.New(at)
	}
	addHours(totals.GetGained().GetCoreHours(), u.amounts[cores:])
	addHours(totals.GetGained().GetGpuHours(), u.amounts[gpus:])
	for _, handback := range sample.GetHandbacks() {
		histogram.Observe(totals.GetHandbacks()[handbackKey(handback.GetStopped())], handback.GetTook().AsDuration())
	}
	return over
}

func addHours(sum *pb.Hours, seconds []float64) {
	sum.Capacity += inHours(seconds[0])
	sum.Owner += inHours(seconds[1])
	sum.Guests += inHours(seconds[2])
}

func (b *Book) takeEvent(ctx context.Context, msg *jetstream.RawStreamMsg) error {
	e := &pb.Event{}
	if !slices.Contains(counted, strings.TrimPrefix(msg.Subject, bus.Event(""))) || bus.Decode(msg.Data, e) != nil {
		return nil //nolint:nilerr // What is no event must not hold up those after it.
	}
	if b.state.waiting() >= maxWaitingBytes {
		if err := b.save(ctx); err != nil {
			return err
		}
	}
	s, totals := b.state, b.state.head.GetTotals()
	switch move, task := e.GetMove(), e.GetFinished(); {
	case move != nil:
		tick(&totals.Moves, fleet.Word(move.GetCause()), fleet.Word(move.GetState()))
		totals.MovedBytes += move.GetBytes()
		histogram.Observe(totals.GetMoveTimes(), move.GetEndedAt().AsTime().Sub(move.GetStartedAt().AsTime()))
		// A move of work that was stopped already has no gap.
		if move.GetState() == pb.MoveState_MOVE_STATE_DONE && move.GetGapMs() > 0 {
			histogram.Observe(totals.GetGaps(), time.Duration(move.GetGapMs()*float64(time.Millisecond)))
		}
		s.keep(movesPart, &pb.HistoryPiece{Moves: []*pb.Move{move}}, move.GetEndedAt())
	case task != nil:
		tick(&totals.Tasks, task.GetKind(), task.GetResult())
		s.keep(tasksPart, &pb.HistoryPiece{Tasks: []*pb.FinishedTask{task}}, cmp.Or(task.GetEndedAt(), e.GetAt()))
	case e.GetKind() == "leader.elected" && e.GetNumber() > 1:
		totals.Takeovers++
	}
	return nil
}

func tick(counts *map[string]uint64, labels ...string) {
	if *counts == nil {
		*counts = map[string]uint64{}
	}
	(*counts)[strings.Join(labels, "/")]++
}
