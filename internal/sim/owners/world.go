package owners

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxRounds is far more than the beats that a few moves take, one after another.
const maxRounds = 1000

// world joins the real leader to modelled members, and keeps the figures.
type world struct {
	now     time.Duration
	leader  *control.State
	members []*member
	byName  map[string]*member
	// runs has the tasks that have arrived, and unfinished those of them that have time to go.
	runs       map[string]*run
	unfinished []*run
	outcome    Outcome
}

func (sc *scenario) play(ctx context.Context, learning bool) (Outcome, error) {
	w := &world{byName: map[string]*member{}, runs: map[string]*run{}}
	w.leader = control.New(fleet.New(&pb.Head{Incarnation: "sim", Epoch: 1, Version: 1, Leader: "sim"}), w.clock())
	for i, load := range sc.loads {
		m := &member{name: "m" + strconv.Itoa(i+1), load: load, world: w}
		w.members, w.byName[m.name] = append(w.members, m), m
	}
	writes := []control.WriteRequest{&pb.SetRequest{Values: map[string]string{"free_hours": fmt.Sprint(learning)}}}
	for waiting := sc.tasks; w.now < sc.end; w.now, writes = w.now+tick, nil {
		if err := ctx.Err(); err != nil {
			return Outcome{}, err
		}
		for ; len(waiting) > 0 && waiting[0].arrives <= w.now; waiting = waiting[1:] {
			file, err := spec.Parse(waiting[0].name, waiting[0].file())
			if err != nil {
				return Outcome{}, err
			}
			r := &run{task: waiting[0]}
			w.runs[r.name], w.unfinished = r, append(w.unfinished, r)
			writes = append(writes, &pb.ApplyRequest{Definitions: []*pb.Definition{file.Definitions[0].Definition}})
		}
		if err := w.tick(writes); err != nil {
			return Outcome{}, err
		}
		w.spend()
	}
	o := w.outcome
	o.LostHours, o.HeldHours = tenths(o.LostHours), tenths(o.HeldHours)
	o.MeanWaitS = tenths(o.MeanWaitS / float64(max(len(sc.tasks), 1)))
	return o, nil
}

// clock begins on a Monday.
func (w *world) clock() control.Clock {
	return control.Clock{Elapsed: w.now, Wall: time.Date(2030, 1, 7, 0, 0, 0, 0, time.UTC).Add(w.now)}
}

// tick has every member speak, and then those with new orders, until there are none. While no task is under way, a
// minute in which no owner does anything new is passed over.
func (w *world) tick(writes []control.WriteRequest) error {
	changed := w.now == 0
	for _, m := range w.members {
		changed = m.follow() || changed
	}
	if !changed && len(w.runs) == 0 {
		return nil
	}
	var inputs []control.Input
	for _, m := range w.members {
		inputs = append(inputs, m.beat(), m.sample())
	}
	for _, write := range writes {
		inputs = append(inputs, control.Write{Caller: fleet.Admin, Request: write})
	}
	for range maxRounds {
		out := control.Step(w.leader, inputs, w.clock())
		for i, reply := range out.Replies {
			if reply.Err != nil {
				return fmt.Errorf("the simulated leader refused a %T: %w", inputs[i], reply.Err)
			}
			if answer, ok := reply.Message.(*pb.BeatReply); ok && answer.GetAssignment() != nil {
				w.byName[inputs[i].(control.Beat).Member].accept(answer.GetAssignment())
			}
		}
		for _, delivery := range out.Deliveries {
			w.byName[delivery.Member].accept(delivery.Assignment)
		}
		if inputs = inputs[len(out.Replies):]; out.Outbox != nil {
			w.count(out.Outbox.GetEvents())
			inputs = append(inputs, control.Published{Version: out.Outbox.GetVersion()})
		}
		for _, m := range w.members {
			if m.ordered {
				inputs = append(inputs, m.beat())
			}
		}
		if len(inputs) == 0 && !out.More {
			return nil
		}
	}
	return fmt.Errorf("the simulated leader was still giving orders after %d steps, which is a bug in sublet", maxRounds)
}

func (w *world) count(events []*pb.Event) {
	for _, e := range events {
		if e.GetKind() == "move.started" && e.GetMove().GetForced() {
			w.outcome.ForcedMoves++
		}
	}
}

// spend lets a tick go by for each task.
func (w *world) spend() {
	w.unfinished = slices.DeleteFunc(w.unfinished, func(r *run) bool {
		switch {
		case r.directory == "":
			w.outcome.MeanWaitS += tick.Seconds()
		case r.on == nil || r.on.taken:
			w.outcome.HeldHours += tick.Hours()
		default:
			r.done += tick
		}
		if r.done >= r.length {
			w.outcome.Finished++
		}
		return r.done >= r.length
	})
}
