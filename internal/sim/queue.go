package sim

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// Slowdown is bounded by counting a job as lasting at least this long.
	shortestJob = 10 * time.Second
	// maxSimCores is the most that a task may book. A larger machine's processors count as thousandths of a core.
	maxSimCores = 4096
	machineName = "machine"
)

// QueuePolicies gives the settings that make each policy.
func QueuePolicies() map[string]map[string]string {
	return map[string]map[string]string{
		"default": {}, "easy": {"plugins": "none"}, "fcfs": {"plugins": "none", "backfill": "false"},
	}
}

// QueueResult is how a log's jobs fared.
type QueueResult struct {
	Jobs                int     `json:"jobs"`
	MeanBoundedSlowdown float64 `json:"mean_bounded_slowdown"`
	MaxWaitS            float64 `json:"max_wait_s"`
	MeanWaitS           float64 `json:"mean_wait_s"`
}

// replay is the real leader, one member that stands for the whole machine, and the priority service's arithmetic.
type replay struct {
	Log
	leader     *control.State
	now        time.Duration
	unit       uint32
	facts      *pb.Facts
	beats      uint64
	assignment *pb.Assignment
	// ends holds the jobs that are running, by directory.
	ends    map[string]time.Duration
	ledger  fairshare.Ledger
	users   []string
	waiting int
	result  QueueResult
}

// Queue replays a log, with each job as a task.
func Queue(ctx context.Context, log Log, settings map[string]string) (QueueResult, error) {
	r, err := newReplay(log, settings)
	for next := 0; err == nil && ctx.Err() == nil && (next < len(log.Jobs) || len(r.ends) > 0); {
		r.now = math.MaxInt64
		if next < len(log.Jobs) {
			r.now = log.Jobs[next].Submit
		}
		for _, end := range r.ends {
			r.now = min(r.now, end)
		}
		inputs := []control.Input{r.beat()}
		for ; next < len(log.Jobs) && log.Jobs[next].Submit == r.now; next++ {
			inputs, r.waiting = append(inputs, r.submission(next)), r.waiting+1
		}
		err = r.step(inputs...)
	}
	switch {
	case err != nil:
		return QueueResult{}, err
	case ctx.Err() != nil:
		return QueueResult{}, ctx.Err()
	case r.waiting > 0:
		return QueueResult{}, fmt.Errorf("%d jobs never started, though the machine was empty; check the settings", r.waiting)
	}
	jobs := float64(r.result.Jobs)
	r.result.MeanBoundedSlowdown, r.result.MeanWaitS =
		math.Round(100*r.result.MeanBoundedSlowdown/jobs)/100, math.Round(r.result.MeanWaitS/jobs)
	return r.result, nil
}

func newReplay(log Log, settings map[string]string) (*replay, error) {
	doc, users := fleet.New(&pb.Head{Incarnation: "sim"}), fleet.Set{}
	for _, job := range log.Jobs {
		users.Add(job.User)
		doc.Identities.Put(&pb.Identity{Name: job.User, Role: pb.Role_ROLE_USER, Keys: []string{job.User}})
	}
	doc.PerMember = math.MaxInt
	doc.Flush()
	r := &replay{Log: log, unit: 1000, ends: map[string]time.Duration{}, users: users.Sorted()}
	if log.Processors > maxSimCores {
		r.unit = 1
	}
	// The reserve takes off what rounding up to whole cores has added.
	millis := float64(log.Processors) * float64(r.unit)
	r.facts = &pb.Facts{
		Cores: uint32(math.Ceil(millis / 1000)), MemoryBytes: 1 << 40, Confinement: &pb.Confinement{Uids: true},
	}
	values := map[string]string{"reserve": fmt.Sprint(1 - millis/1000/float64(r.facts.GetCores()))}
	maps.Copy(values, settings)
	r.leader = control.New(doc, r.clock())
	err := r.step(r.beat(), control.Write{Caller: fleet.Admin, Request: &pb.SetRequest{Values: values}})
	r.ledger.HalfLife = doc.Settings().Usage.HalfLife
	return r, err
}

func (r *replay) clock() control.Clock {
	return control.Clock{Elapsed: r.now, Wall: time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC).Add(r.now)}
}

func (r *replay) submission(index int) control.Input {
	job := r.Jobs[index]
	return control.Write{Caller: job.User, Request: &pb.ApplyRequest{Definitions: []*pb.Definition{{
		Program: &pb.Program{Keyspace: job.User, Name: strconv.Itoa(index)},
		Recipe:  &pb.Recipe{Time: durationpb.New(job.Asked)},
		Spec:    &pb.Spec{Command: []string{"job"}, Needs: &pb.Needs{CpuMillis: uint32(job.Processors) * r.unit}},
	}}}}
}

// beat reports the jobs that have ended. The leader needs no word of the rest.
func (r *replay) beat() control.Input {
	r.beats++
	beat := &pb.Beat{Number: r.beats, Applied: r.assignment.GetMark(), Facts: r.facts}
	for _, order := range r.assignment.GetOrders() {
		if name := order.GetDirectory().GetName(); r.ends[name] <= r.now {
			delete(r.ends, name)
			beat.Reports = append(beat.Reports, &pb.Report{
				Directory: name, Attempt: order.GetAttempt(), Goal: order.GetGoal(), Phase: pb.Phase_PHASE_ENDED,
				Outcome: &pb.Outcome{Succeeded: true, Exited: true},
			})
		}
	}
	return control.Beat{Member: machineName, Beat: beat, At: r.now}
}

func (r *replay) step(inputs ...control.Input) error {
	for more, charged := true, false; more; {
		out := control.Step(r.leader, inputs, r.clock())
		for _, reply := range out.Replies {
			if reply.Err != nil {
				return reply.Err
			}
		}
		for _, delivery := range out.Deliveries {
			r.accept(delivery.Assignment)
		}
		if inputs = inputs[len(out.Replies):]; out.Outbox != nil {
			charged = r.charge(out.Outbox.GetEvents()) || charged
			inputs = append(inputs, control.Published{Version: out.Outbox.GetVersion()})
		}
		if charged && r.waiting > 0 {
			push, err := r.shares()
			if inputs, charged = append(inputs, push), false; err != nil {
				return err
			}
		}
		more = out.More || len(inputs) > 0
	}
	return nil
}

func (r *replay) accept(a *pb.Assignment) {
	r.assignment = a
	for _, order := range a.GetOrders() {
		name := order.GetDirectory().GetName()
		if _, running := r.ends[name]; running || order.GetGoal() != pb.Goal_GOAL_RUN {
			continue
		}
		index, _ := strconv.Atoi(order.GetName()) // The replay named it.
		job := r.Jobs[index]
		wait := (r.now - job.Submit).Seconds()
		r.ends[name], r.waiting = r.now+job.Run, r.waiting-1
		r.result.Jobs++
		r.result.MeanWaitS, r.result.MaxWaitS = r.result.MeanWaitS+wait, max(r.result.MaxWaitS, wait)
		r.result.MeanBoundedSlowdown += max(1, (wait+job.Run.Seconds())/max(job.Run, shortestJob).Seconds())
	}
}

func (r *replay) charge(events []*pb.Event) (some bool) {
	if !slices.Contains(r.leader.Document().Settings().Queue.PluginNames(), "fairshare") {
		return false
	}
	for _, e := range events {
		for _, c := range e.GetCharges() {
			r.ledger.Charge(e.GetAt().AsTime(), fairshare.Charge{
				Association: fairshare.Association{User: c.GetUser()},
				Resources:   fairshare.Resources{CoreSeconds: c.GetCoreSeconds()},
			})
			some = true
		}
	}
	return some
}

func (r *replay) shares() (control.Input, error) {
	var tree fairshare.Tree
	for _, user := range r.users {
		a := fairshare.Association{User: user}
		tree.Leaves = append(tree.Leaves, fairshare.Leaf{Association: a, Shares: 1, Usage: r.ledger.Used(a).CoreSeconds})
	}
	values, err := tree.Values()
	table := &pb.FairShares{}
	for a, value := range values {
		table.Values = append(table.Values, &pb.FairShare{User: a.User, Value: value})
	}
	return control.Write{Caller: fleet.Priority, Request: table}, err
}
