//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/attribute"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// passedOn are the only variables of the agent's own that a guest sees.
var passedOn = []string{"PATH", "LANG", "TZ", "USER"}

const defaultPath = "/usr/local/bin:/usr/bin:/bin"

// launch describes one command in the working directory.
func (w *worker) launch(v view, kind pb.RunKind, command []string, ports []uint32) (*pb.Launch, error) {
	a, order := w.agent, v.order
	cache := filepath.Join(a.Dir, "homes", order.GetKeyspace())
	if err := os.MkdirAll(cache, 0o700); err != nil {
		return nil, fmt.Errorf("could not be given a HOME: %w", err)
	}
	vars := fleet.GuestVariables(order, v.spec, a.name, ports)
	env := map[string]string{"PATH": defaultPath, "HOME": cache, "PWD": w.work, "CUDA_VISIBLE_DEVICES": ""}
	// Writing to a pipe, Python would hold back its output for hours, and lose it when it is stopped.
	env["PYTHONUNBUFFERED"] = "1"
	for _, name := range passedOn {
		if value := os.Getenv(name); value != "" {
			env[name] = value
		}
	}
	for name, value := range v.spec.GetEnv() {
		env[name] = fleet.Expand(value, vars)
	}
	maps.Copy(env, vars)

	l := &pb.Launch{
		Key: fmt.Sprintf("%s.%d.%s", w.name, order.GetAttempt(), fleet.Word(kind)), Kind: kind, Directory: w.name,
		Placement: placementID(order), Attempt: order.GetAttempt(), Path: w.work, Ports: ports, Stop: v.spec.GetStop(),
		LogSubject: bus.Log(a.name, order.GetKeyspace(), order.GetName(), order.GetSerial(), strconv.Itoa(int(order.GetIndex()))),
	}
	for _, arg := range command {
		l.Command = append(l.Command, fleet.Expand(arg, vars))
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		l.Env = append(l.Env, name+"="+env[name])
	}
	for _, cpu := range a.CPUs {
		l.Cpus = append(l.Cpus, uint32(cpu))
	}
	return l, nil
}

func (w *worker) start(ctx context.Context, v view) (err error) {
	_, end := tracing.Start(ctx, w.agent.tracer, "start", v.attributes()...)
	defer func() { end(err) }()
	ports, release, err := w.agent.reservePorts(ctx, v.spec.GetNeeds().GetPorts(), v.lastGuest.GetLaunch().GetPorts())
	if err != nil {
		return err
	}
	defer release()
	l, err := w.launch(v, pb.RunKind_RUN_KIND_GUEST, v.spec.GetCommand(), ports)
	if err != nil {
		return err
	}
	if v.spec.GetExclusive() {
		if l.LeaseUntil = int64(w.agent.leaseFor(w, v.order.GetAttempt())); l.GetLeaseUntil() == 0 {
			return nil
		}
	}
	if err := w.handOver(l); err != nil {
		return fmt.Errorf("could not start: %w", err)
	}
	return nil
}

// handOver launches what may be the first process to write to the directory since it was filled.
func (w *worker) handOver(l *pb.Launch) error {
	w.tree.Lend()
	return w.agent.keeper.Launch(l)
}

// outcome waits for a run to end.
func (w *worker) outcome(ctx context.Context, key string) (*pb.Run, error) {
	for {
		for _, run := range w.runs() {
			if run.GetLaunch().GetKey() == key && run.GetEnded() {
				return run, nil
			}
		}
		if !w.await(ctx, lookEvery) {
			return nil, ctx.Err()
		}
	}
}

// setUp also takes up a setup that an earlier run of the agent launched, since launching it again changes nothing.
func (w *worker) setUp(ctx context.Context, v view) (err error) {
	ctx, end := tracing.Start(ctx, w.agent.tracer, "setup", v.attributes()...)
	defer func() { end(err) }()
	w.say("is running its setup")
	// Once this one has begun, an earlier one's work can no longer be counted on.
	if err := w.forgetSetup(v); err != nil {
		return err
	}
	l, err := w.launch(v, pb.RunKind_RUN_KIND_SETUP, v.spec.GetSetup(), nil)
	if err != nil {
		return err
	}
	if err := w.handOver(l); err != nil {
		return fmt.Errorf("could not start its setup: %w", err)
	}
	run, err := w.outcome(ctx, l.GetKey())
	if err != nil {
		return err
	}
	if !run.GetSucceeded() {
		return errors.New("failed in its setup, which " + run.GetDetail())
	}
	// What the setup wrote in the directory is squared with the source's before the gap, not in it.
	w.update(func(s *state) { s.attempt.copied = false })
	return w.amend(func(r *pb.DirectoryRecord) { r.SetUpFor = v.spec.GetId() })
}

func (w *worker) forgetSetup(v view) error {
	if v.record.GetSetUpFor() == "" {
		return nil
	}
	return w.amend(func(r *pb.DirectoryRecord) { r.SetUpFor = "" })
}

// stop ends the processes that should not be there, and returns once they are gone.
func (w *worker) stop(ctx context.Context, v view) (err error) {
	ctx, end := tracing.Start(ctx, w.agent.tracer, "save and exit", v.attributes()...)
	var killed bool
	defer func() { end(err, attribute.Bool("killed", killed)) }()
	why := "was stopped"
	if move := v.order.GetMove(); move != "" {
		why += " for " + move
	}
	for _, run := range v.alive {
		err = cmp.Or(err, w.agent.keeper.Stop(run.GetLaunch().GetKey(), why))
	}
	for err == nil && len(w.ownView().alive) > 0 {
		if !w.await(ctx, lookEvery) {
			return ctx.Err()
		}
	}
	killed = w.ownView().lastGuest.GetKilled()
	return err
}

// age is how long a run has been going.
func age(run *pb.Run, now time.Duration) time.Duration {
	return now - time.Duration(run.GetStartedAt())
}
