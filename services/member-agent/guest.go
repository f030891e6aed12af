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
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/script"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
	"github.com/sublet/sublet/services/member-agent/upload"
)

// passedOn are the only variables of the agent's own that a guest sees.
var passedOn = []string{"PATH", "LANG", "TZ", "USER"}

// threadVariables tell numerical libraries how many threads to start. Left unset, each starts one for every core.
var threadVariables = []string{
	"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS",
	"NUMBA_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "JULIA_NUM_THREADS",
}

const defaultPath = "/usr/local/bin:/usr/bin:/bin"

// house makes the working directory the tenant's, as it must be before anything is written to it or run in it.
func (w *worker) house(v view) (tenant, error) {
	t, err := w.agent.tenant(v.spec)
	if err != nil {
		return t, err
	}
	if err := errors.Join(os.MkdirAll(w.files.Path, 0o700), t.takeOver(w.files.Work)); err != nil {
		return t, fmt.Errorf("could not be given its directory: %w", err)
	}
	return t, nil
}

func environment(t tenant, spec *pb.Spec, work, tmp string, vars map[string]string, secrets map[string][]byte) []string {
	// Writing to a pipe, Python would hold back its output for hours, and lose it when it is stopped.
	env := map[string]string{"PATH": defaultPath, "HOME": t.home, "PWD": work, "PYTHONUNBUFFERED": "1"}
	for _, name := range passedOn {
		if value := os.Getenv(name); value != "" {
			env[name] = value
		}
	}
	if t.login != "" {
		env["USER"] = t.login
	}
	if t.confinement != nil {
		if env["USER"] = t.user; !t.confinement.GetNamespaces() {
			env["TMPDIR"] = tmp
		}
	}
	for name, dir := range downloads {
		if t.userHome != "" {
			env[name] = filepath.Join(t.userHome, dir)
		}
	}
	// Several libraries prefer their own variable to OpenMP's, and would overrule a user who has set only that.
	if _, chosen := spec.GetEnv()[threadVariables[0]]; !chosen && fleet.NamesCores(spec) {
		for _, name := range threadVariables {
			env[name] = vars["SUBLET_SLOTS"]
		}
	}
	for name, value := range spec.GetEnv() {
		env[name] = fleet.Expand(value, vars)
	}
	for name, value := range secrets {
		env[fleet.SecretVariable(name)] = string(value)
	}
	maps.Copy(env, vars)
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(env)) {
		pairs = append(pairs, name+"="+env[name])
	}
	return pairs
}

func commandOf(spec *pb.Spec, kind pb.RunKind) []string {
	switch kind {
	case pb.RunKind_RUN_KIND_SETUP:
		return spec.GetSetup()
	case pb.RunKind_RUN_KIND_CHECK:
		return spec.GetReady().GetCommand()
	default:
		return spec.GetCommand()
	}
}

// launch describes one of the spec's commands, to be run in dir.
func (w *worker) launch(ctx context.Context, v view, kind pb.RunKind, dir string, ports []uint32) (*pb.Launch, error) {
	a, order, batch := w.agent, v.order, v.spec.GetBatch()
	t, err := w.house(v)
	if err != nil {
		return nil, err
	}
	if t, err = w.withSetupHome(ctx, t, v, kind, dir); err != nil {
		return nil, err
	}
	secrets, err := w.secrets(ctx, v)
	if err != nil {
		return nil, err
	}
	item, err := w.files.Item(ctx, v.job())
	if err != nil {
		return nil, err
	}
	name := runName(kind)
	vars, tmp := fleet.GuestVariables(order, v.spec, fleet.Local{Member: a.name, Ports: ports, Item: item}), filepath.Join(w.files.Path, "tmp."+name)
	l := &pb.Launch{
		Key: fmt.Sprintf("%s.%d.%s", w.name, order.GetAttempt(), name), Kind: kind, Directory: w.name,
		Placement: placementID(order), Attempt: order.GetAttempt(), Path: dir, Ports: ports, Stop: v.spec.GetStop(),
		Paths: batch.GetPaths(), Patient: batch != nil, Step: batch.GetStep(), Allowance: v.allowance(), Serial: order.GetSerial(), Spec: order.GetSpec(),
		Rewinds:    kind == pb.RunKind_RUN_KIND_GUEST && fleet.Rewinds(v.spec),
		LogSubject: bus.Log(a.name, order.GetKeyspace(), order.GetName(), order.GetSerial(), strconv.Itoa(int(order.GetIndex()))),
	}
	if l.Network, err = w.networkFor(ctx, v, t, kind); err != nil {
		return nil, err
	}
	if l.GetNetwork().GetLocalGroup() != "" {
		vars["MASTER_ADDR"] = l.GetNetwork().GetRankAddress()
	}
	if l.Command, err = script.Expand(commandOf(v.spec, kind), vars); err != nil {
		// The fault is in one line of the list, and a launch that failed would count against the member or the whole task.
		l.Command = []string{"/bin/sh", "-c", `printf 'sublet: %s\n' "$0" >&2; exit 2`, err.Error()}
	}
	vars["CUDA_VISIBLE_DEVICES"] = strings.Join(order.GetGpus(), ",")
	if err := w.addView(ctx, l, v, t); err != nil {
		return nil, fmt.Errorf("could not be given its directory: %w", err)
	}
	seen, seenDir := t, dir
	if l.GetView().GetUserHome() != "" {
		seen.userHome = sandbox.UserHomePath
	} else if t.confinement != nil || portable(v.spec) {
		seen.userHome = ""
	}
	if l.GetView() != nil || portable(v.spec) {
		seen.home, seenDir = sandbox.HomePath, cmp.Or(l.GetView().GetWorkdir(), sandbox.WorkPath)
	}
	if portable(v.spec) {
		vars["TMPDIR"] = sandbox.TmpPath
	}
	if t.confinement == nil {
		// A container engine, or any other service of the member's, does not share the guest's view.
		vars["SUBLET_HOST_DIR"] = dir
	}
	l.Env, l.Masked = environment(seen, v.spec, seenDir, tmp, vars, secrets), slices.Collect(maps.Values(secrets))
	for _, cpu := range a.CPUs {
		l.Cpus = append(l.Cpus, uint32(cpu))
	}
	launched := slices.ContainsFunc(w.runs(), func(run *pb.Run) bool { return run.GetLaunch().GetKey() == l.GetKey() })
	if err := t.enclose(l, tmp, !launched, a.Private); err != nil {
		return nil, fmt.Errorf("could not be given a directory for temporary files: %w", err)
	}
	if l.GetSandbox() != nil {
		l.Sandbox.Devices = a.warden.Devices(order.GetGpus())
	}
	if portable(v.spec) {
		return l, w.makePortable(l, v, t, tmp, !launched)
	}
	return l, nil
}

func (w *worker) start(ctx context.Context, v view) (err error) {
	ctx, end := tracing.Start(ctx, w.agent.tracer, "start", v.attributes()...)
	defer func() { end(err) }()
	// This may wait for a leader, which must not be done while other guests wait for ports.
	if _, err := w.secrets(ctx, v); err != nil {
		return err
	}
	if _, err := w.files.Item(ctx, v.job()); err != nil {
		return err
	}
	// The leader chose by a sample that is a second old.
	if err := w.agent.warden.Refresh(ctx, v.order.GetGpus()); err != nil {
		return errors.Join(errAgain, err)
	}
	if w.hold(v).Why != "" {
		return nil
	}
	if v.Kept != nil {
		return w.thaw(v)
	}
	if found, err := w.carryOn(ctx, v); found || err != nil {
		return err
	}
	_, err = w.launchGuest(ctx, v, nil)
	return err
}

// launchGuest starts the command, or restores an image. It returns no launch if there is no lease for one.
func (w *worker) launchGuest(ctx context.Context, v view, image *pb.Image) (*pb.Launch, error) {
	config, err := w.jitConfig(ctx, v)
	if err != nil {
		return nil, err
	}
	before := v.LastGuest.GetLaunch().GetPorts()
	if image != nil {
		before = image.GetPorts()
	}
	ports, release, err := w.agent.reservePorts(ctx, v.spec.GetNeeds().GetPorts(), before)
	if err != nil {
		return nil, err
	}
	defer release()
	l, err := w.launch(ctx, v, pb.RunKind_RUN_KIND_GUEST, w.files.Work, ports)
	if err != nil {
		return nil, err
	}
	if config != "" {
		l.Env, l.Masked = append(l.Env, jitVariable+"="+config), append(l.Masked, []byte(config))
	}
	if v.spec.GetExclusive() {
		if l.LeaseUntil = int64(w.agent.leaseFor(w, v.order.GetAttempt())); l.GetLeaseUntil() == 0 {
			return nil, nil
		}
	}
	if v.spec.GetBatch().GetStage() == fleet.PlanStage {
		l.StdoutFile = upload.PlanFile(w.files)
	}
	// The keeper's own record does not outlast a power cut.
	if v.spec.GetBatch().GetOnce() {
		if err := w.amend(func(r *pb.DirectoryRecord) { r.BegunAttempt = v.order.GetAttempt() }); err != nil {
			return nil, err
		}
	}
	if image != nil {
		if err := w.dress(l, image); err != nil {
			return nil, err
		}
	}
	if err := w.handOver(l); err != nil {
		return nil, fmt.Errorf("could not start: %w", err)
	}
	return l, nil
}

// handOver launches what may be the first process to write to the directory since it was filled.
func (w *worker) handOver(l *pb.Launch) error {
	w.files.Tree.Lend()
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
	l, err := w.launch(ctx, v, pb.RunKind_RUN_KIND_SETUP, w.files.Work, nil)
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
	return w.amend(func(r *pb.DirectoryRecord) { r.SetUpFor, r.SetupHome = v.spec.GetId(), setupHome })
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
	for begun := false; !begun; {
		if begun, err = w.tryStop(why); !begun && !w.await(ctx, lookEvery) {
			return ctx.Err()
		}
	}
	for err == nil && len(w.ownView().Alive) > 0 {
		if !w.await(ctx, lookEvery) {
			return ctx.Err()
		}
	}
	killed = w.ownView().LastGuest.GetKilled()
	return err
}

// age is how long a run has been going.
func age(run *pb.Run, now time.Duration) time.Duration {
	return now - time.Duration(run.GetStartedAt())
}
