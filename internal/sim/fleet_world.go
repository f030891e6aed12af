package sim

import (
	"context"
	"fmt"
	"time"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// tick is the grain of virtual time.
	tick = control.SweepEvery
	// warmUp comes before time zero, so that the programs meet a fleet whose owners are known.
	warmUp = 10 * time.Second
)

// world joins the real leader's mind to modelled members. Every message between them passes through exchange.
type world struct {
	// now is zero when the programs are applied.
	now     time.Duration
	leader  *control.State
	members []*member
	byName  map[string]*member
	checker *checker
	tally   *tally
}

func newWorld(sc *scenario, changes map[string]string) (*world, error) {
	settings, err := fleet.DefaultSettings().With(changes)
	if err != nil {
		return nil, err
	}
	w := &world{now: -warmUp, byName: map[string]*member{}, checker: newChecker(settings), tally: newTally(sc)}
	w.leader = control.New(fleet.New(&pb.Head{Incarnation: "sim", Epoch: 1, Version: 1, Leader: "sim"}), w.clock())
	programs := map[string]program{}
	for _, p := range sc.programs {
		programs[p.name] = p
	}
	for i, machine := range sc.machines {
		// Agents do not beat in step.
		m := newMember(machine, programs, w.now+time.Duration(i)*tick%fleet.BeatEvery)
		w.members, w.byName[m.name] = append(w.members, m), m
	}
	if len(changes) > 0 {
		if err := w.write(&pb.SetRequest{Values: changes}); err != nil {
			return nil, err
		}
	}
	for w.now < 0 {
		if err := w.tick(); err != nil {
			return nil, err
		}
	}
	return w, w.apply(sc.programs)
}

func (w *world) clock() control.Clock {
	return control.Clock{Elapsed: warmUp + w.now, Wall: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC).Add(w.now)}
}

func (w *world) apply(programs []program) error {
	for _, p := range programs {
		file, err := spec.Parse(p.name, p.file())
		if err != nil {
			return err
		}
		if err := w.write(&pb.ApplyRequest{Definitions: []*pb.Definition{file.Definitions[0].Definition}}); err != nil {
			return err
		}
	}
	return nil
}

func (w *world) write(req control.WriteRequest) error {
	return w.exchange([]control.Input{control.Write{Caller: fleet.Admin, Request: req}})
}

func (w *world) pass(ctx context.Context, length time.Duration) error {
	for end := w.now + length; w.now < end; {
		if err := ctx.Err(); err != nil {
			return err
		}
		w.tally.spend(w.members, w.now, tick)
		if err := w.tick(); err != nil {
			return err
		}
	}
	return nil
}

func (w *world) tick() error {
	w.now += tick
	for _, m := range w.members {
		m.work(w.now)
	}
	w.checker.inspect(w.members, w.now)
	var inputs []control.Input
	for _, m := range w.members {
		inputs = append(inputs, m.speak(w.now)...)
	}
	return w.exchange(inputs)
}

// exchange does the leader service's part: it steps until everything is taken, and hands out what comes back.
func (w *world) exchange(inputs []control.Input) error {
	clock := w.clock()
	for i, in := range inputs {
		if beat, ok := in.(control.Beat); ok {
			beat.At = clock.Elapsed
			inputs[i] = beat
		}
	}
	for more := true; more; {
		out := control.Step(w.leader, inputs, clock)
		for i, reply := range out.Replies {
			if reply.Err != nil {
				return fmt.Errorf("the simulated leader refused a %T: %w", inputs[i], reply.Err)
			}
			if beat, ok := inputs[i].(control.Beat); ok {
				answer, _ := reply.Message.(*pb.BeatReply)
				w.byName[beat.Member].hear(answer)
			}
		}
		for _, delivery := range out.Deliveries {
			w.byName[delivery.Member].accept(delivery.Assignment)
		}
		w.checker.inspect(w.members, w.now)
		inputs = inputs[len(out.Replies):]
		if out.Outbox != nil {
			w.publish(out.Outbox)
			inputs = append(inputs, control.Published{Version: out.Outbox.GetVersion()})
		}
		more = out.More || len(inputs) > 0
	}
	return nil
}

func (w *world) publish(outbox *pb.Outbox) {
	for _, e := range outbox.GetEvents() {
		w.checker.event(e, w.now)
		w.tally.event(e, w.now)
	}
}

func (w *world) outcome() FleetOutcome {
	o := w.tally.outcome(w.leader.Document())
	o.Violations, o.FirstViolations = w.checker.count, w.checker.first
	return o
}
