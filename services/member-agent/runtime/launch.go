//go:build linux

package runtime

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/words"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/script"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// titleRunes is as much of a command line as its owner is shown.
const titleRunes = 100

// TmpDir is where the run with this key keeps its temporary files, in the folder of its directory.
func TmpDir(folder, key string) string { return filepath.Join(folder, "tmp"+filepath.Ext(key)) }

// Describe says all that one of a spec's commands sees and may do. Every launch, of any kind, is described here.
func (g *Guest) Describe(
	ctx context.Context, v reconcile.View, c reconcile.Command, ports []uint32,
) (*pb.Launch, error) {
	l := g.newLaunch(v, c, ports)
	u, err := g.userFor(ctx, v, l)
	if err != nil {
		return nil, err
	}
	if l.Network, err = g.networkFor(ctx, v, u, c.Kind); err != nil {
		return nil, err
	}
	if err := g.addView(ctx, l, v, u); err != nil {
		return nil, directoryError(err)
	}
	runs, _ := g.Supervisor.RunsOf(g.Dir.Name, "")
	launched := slices.ContainsFunc(runs, func(run *pb.Run) bool { return reconcile.KeyOf(run) == l.GetKey() })
	if err := g.addLayers(ctx, l, v, u, launched); err != nil {
		return nil, err
	}
	tmp := TmpDir(g.Dir.Path, l.GetKey())
	hidden, err := g.hiddenFrom(ctx, u)
	if err != nil {
		return nil, err
	}
	if u.enclose(l, tmp, hidden); l.GetSandbox() != nil {
		l.Sandbox.Devices = g.Enforcer.Devices(v.Order.GetGpus())
	}
	if fleet.MobilityOf(v.Spec).Insists || v.Live() && c.Kind == pb.RunKind_RUN_KIND_GUEST {
		if err := g.addPortable(l, v, u, tmp); err != nil {
			return nil, err
		}
	}
	if err := g.addCommand(ctx, l, v, u, tmp); err != nil {
		return nil, err
	}
	if !launched && (l.GetSandbox() != nil || l.GetPortable() != nil) {
		if err := u.makeTmp(tmp); err != nil {
			return nil, fmt.Errorf("could not be given a directory for temporary files: %w", err)
		}
	}
	return l, nil
}

// newLaunch fills in what follows from the order and the spec alone.
func (g *Guest) newLaunch(v reconcile.View, c reconcile.Command, ports []uint32) *pb.Launch {
	order, batch := v.Order, v.Spec.GetBatch()
	key := fmt.Sprintf("%s.%d.%s", g.Dir.Name, order.GetAttempt(), fleet.Word(c.Kind))
	// Only execs come several to an attempt.
	if c.Kind == pb.RunKind_RUN_KIND_EXEC {
		key += "-" + rand.Text()
	}
	l := &pb.Launch{
		Key: key, Kind: c.Kind, Directory: g.Dir.Name, Path: cmp.Or(c.Dir, g.Dir.Work), Ports: ports,
		Placement: reconcile.PlacementOf(order), Attempt: order.GetAttempt(), Serial: order.GetSerial(),
		Spec: order.GetSpec(),
		Stop: v.Spec.GetStop(), Paths: batch.GetPaths(), Patient: batch != nil, Step: batch.GetStep(),
		Allowance:  v.Allowance(),
		Rewinds:    c.Kind == pb.RunKind_RUN_KIND_GUEST && fleet.MobilityOf(v.Spec).Rewinds,
		LogSubject: bus.Log(g.Name, order.GetKeyspace(), order.GetName(), order.GetSerial(), fmt.Sprint(order.GetIndex())),
	}
	if c.Kind == pb.RunKind_RUN_KIND_GUEST && batch.GetStage() == fleet.WorkStage {
		l.Input, l.Window = v.Spec.GetInput(), v.Spec.GetWindow()
	}
	l.Allowance.Processes = enforce.ThreadsLimit()
	for _, cpu := range g.CPUs {
		l.Cpus = append(l.Cpus, uint32(cpu))
	}
	return l
}

// userFor makes the directory its user's, and returns them with the HOME of the work's setup, if it has one.
func (g *Guest) userFor(ctx context.Context, v reconcile.View, l *pb.Launch) (user, error) {
	u, err := g.Users.of(v.Spec)
	if err == nil {
		err = directoryError(errors.Join(os.MkdirAll(g.Dir.Path, 0o700), u.takeOver(g.Dir.Work)))
	}
	beside := filepath.Dir(l.GetPath())
	switch {
	case err == nil && v.Spec.GetPool() != "" && l.GetKind() != pb.RunKind_RUN_KIND_SETUP:
		return g.withOwnHome(ctx, v, u)
	case err != nil || len(v.Spec.GetSetup()) == 0:
		return u, err
	case l.GetKind() == pb.RunKind_RUN_KIND_SETUP:
	case v.Facts.Subtask:
		made, err := g.Dir.Member.Setup(ctx, v)
		if made == nil {
			return u, err
		}
		beside = made.Dir
	case v.Record.GetSetupHome() == "":
		return u, nil
	}
	u.home, u.userHome = filepath.Join(beside, reconcile.SetupHome), u.home
	if err := u.makeDir(u.home); err != nil {
		return u, fmt.Errorf("could not be given a HOME: %w", err)
	}
	return u, nil
}

// addView says where a launch sees its directories.
func (g *Guest) addView(ctx context.Context, l *pb.Launch, v reconcile.View, u user) error {
	if !g.FixedPaths() {
		return nil
	}
	seenAt := sandbox.Workdir(v.Spec.GetWorkdir())
	l.View = &pb.View{Workdir: seenAt, Home: u.home, UserHome: u.userHome, InPlace: v.Spec.GetInPlace()}
	// What a setup leaves must be whole wherever it is taken, so it may not build on, say, a local virtual environment.
	if l.GetKind() == pb.RunKind_RUN_KIND_SETUP {
		// It is shown the directories that the work needs, but a file beside its own is left to the command to ask for.
		l.Paths = slices.DeleteFunc(slices.Clone(l.GetPaths()), func(needed string) bool {
			info, err := os.Stat(needed)
			return err == nil && !info.IsDir() && filepath.Dir(needed) == seenAt
		})
		return nil
	}
	if u.confinement != nil || seenAt == sandbox.WorkPath || imageOf(v.Spec) != nil {
		return nil
	}
	original, err := os.OpenRoot(seenAt)
	if err != nil {
		return nil // It is on another machine.
	}
	defer original.Close()
	file := filepath.Join(g.Dir.Path, "covered")
	if l.GetKind() != pb.RunKind_RUN_KIND_GUEST {
		// It joins its guest's overlay.
		l.View.CoveredFile = file
		return nil
	}
	covered, shows := g.Dir.Member.Cover(ctx, v, original, g.Users.Private)
	if !shows {
		return nil
	}
	l.View.CoveredFile = file
	return os.WriteFile(file, []byte(strings.Join(covered, "\x00")), 0o600)
}

// addCommand comes last, since the command's variables name what it sees.
func (g *Guest) addCommand(ctx context.Context, l *pb.Launch, v reconcile.View, u user, tmp string) error {
	secrets, err := g.secrets(ctx, v)
	if err != nil {
		return err
	}
	item, err := g.Dir.Item(ctx, v)
	if err != nil {
		return err
	}
	vars := definition.GuestVariables(v.Order, v.Spec, definition.Local{Member: g.Name, Ports: l.GetPorts(), Item: item})
	if l.GetNetwork().GetRankAddress() == network.LocalGroupAddress {
		vars["MASTER_ADDR"] = l.GetNetwork().GetRankAddress()
	}
	// A setup serves every trial.
	if l.GetKind() != pb.RunKind_RUN_KIND_SETUP {
		maps.Copy(vars, definition.GridVariables(v.Spec.GetBatch().GetGrid(), v.Order.GetIndex()))
	}
	command := v.Spec.GetCommand()
	switch l.GetKind() {
	case pb.RunKind_RUN_KIND_SETUP:
		command = v.Spec.GetSetup()
	case pb.RunKind_RUN_KIND_CHECK:
		command = v.Spec.GetReady().GetCommand()
	case pb.RunKind_RUN_KIND_EXEC:
	default:
		command = slices.Concat(v.Spec.GetEntryPoint(), command)
	}
	if l.Command, err = script.Expand(command, vars); err != nil {
		// The fault is in one line of the list, and a launch that failed would count against the member or the task.
		l.Command = []string{"/bin/sh", "-c", `printf 'sublet: %s\n' "$0" >&2; exit 2`, err.Error()}
	}
	l.Title = fmt.Sprintf("%.*s", titleRunes, strings.ToValidUTF8(words.Command(l.GetCommand()), "?"))
	vars["CUDA_VISIBLE_DEVICES"] = strings.Join(v.Order.GetGpus(), ",")
	seenDir, live := l.GetPath(), l.GetPortable() != nil
	if l.GetView().GetUserHome() != "" {
		u.userHome = sandbox.UserHomePath
	} else if u.confinement != nil || live {
		u.userHome = ""
	}
	if l.GetView() != nil || live {
		u.home, seenDir = sandbox.HomePath, cmp.Or(v.Spec.GetInPlace(), g.SeenAt(v.Spec))
	}
	if fleet.MobilityOf(v.Spec).Insists {
		vars["TMPDIR"] = sandbox.TmpPath
	}
	if u.confinement == nil {
		// A container engine, or any other service of the member's, does not share the guest's view.
		vars["SUBLET_HOST_DIR"] = l.GetPath()
	}
	env := environment(u, v.Spec, seenDir, tmp, vars, secrets)
	addLayerPaths(env, v.Spec, l.GetView())
	for _, name := range slices.Sorted(maps.Keys(env)) {
		l.Env = append(l.Env, name+"="+env[name])
	}
	l.Masked = slices.Collect(maps.Values(secrets))
	return nil
}
