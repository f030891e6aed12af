//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/blob"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/sandbox"
)

// A task's setup runs once on each member for the same code and command, in a directory of its own.
// Every subtask then starts from a copy of what it left there.
const (
	keptSetups    = 8
	keepSetupsFor = 14 * 24 * time.Hour
)

var errSetup = errors.New("failed in its setup")

// setupRun is a setup that one worker runs and others wait for. err may be read once done is closed.
type setupRun struct {
	done chan struct{}
	err  error
}

// preparation is what a setup left.
type preparation struct {
	manifest *pb.Manifest
	read     blob.Reader
}

func (a *agent) setups() string { return filepath.Join(a.Dir, "setups") }

// setupDir is named by all that could change what a setup does, and by who it runs as.
func (a *agent) setupDir(spec *pb.Spec) string {
	content, _ := proto.MarshalOptions{Deterministic: true}.Marshal(&pb.Spec{ // It came to us encoded.
		Keyspace: spec.GetKeyspace(), User: spec.GetUser(), Setup: spec.GetSetup(), Env: spec.GetEnv(), Secrets: spec.GetSecrets(), ShipDigest: spec.GetShipDigest(),
		Pool: spec.GetPool(), Demoted: spec.GetDemoted(),
	})
	if portable(spec) {
		content = append(content, sandbox.Root...)
	}
	if spec.GetShipDigest() == "" {
		content = append(content, spec.GetShip()...)
	}
	return filepath.Join(a.setups(), blob.Sum(content).String()[:24])
}

func finishedFile(dir string) string { return filepath.Join(dir, "manifest") }

// prepared returns nil for a spec whose setup has not finished here, or that has none.
func (a *agent) prepared(ctx context.Context, spec *pb.Spec) *preparation {
	if len(spec.GetSetup()) == 0 {
		return nil
	}
	dir, now := a.setupDir(spec), time.Now()
	if os.Chtimes(finishedFile(dir), now, now) != nil {
		a.memos.Remove(dir)
		return nil
	}
	made, _ := recall(ctx, a, dir, func() (*preparation, error) { // Then it is run again.
		manifest, err := readManifest(finishedFile(dir))
		if err = errors.Join(err, blob.Check(manifest)); err != nil {
			return nil, err
		}
		return &preparation{manifest, blob.ReaderOf(filepath.Join(dir, "work"), manifest)}, nil
	})
	return made
}

// setUpOnce returns once the spec's setup has finished on this member, whoever ran it.
func (w *worker) setUpOnce(ctx context.Context, v view) error {
	a, dir := w.agent, w.agent.setupDir(v.spec)
	for a.prepared(ctx, v.spec) == nil && ctx.Err() == nil {
		own := &setupRun{done: make(chan struct{})}
		theirs, waiting := a.settingUp.LoadOrStore(dir, own)
		run, _ := theirs.(*setupRun)
		if !waiting {
			own.err = w.runSetup(ctx, v, dir)
			a.settingUp.Delete(dir)
			if close(own.done); own.err != nil {
				return own.err
			}
			continue
		}
		w.say("waits for its setup, which another subtask is running")
		select {
		case <-ctx.Done():
		case <-run.done:
			if errors.Is(run.err, errSetup) {
				return run.err
			}
		}
	}
	w.update(func(s *state) { s.setUp = ctx.Err() == nil })
	return ctx.Err()
}

func (w *worker) runSetup(ctx context.Context, v view, dir string) (err error) {
	ctx, end := tracing.Start(ctx, w.agent.tracer, "setup", v.attributes()...)
	defer func() { end(err) }()
	work := filepath.Join(dir, "work")
	// One that an earlier run of the agent launched may still be going.
	if v.Setup == nil {
		if err := w.laySetup(ctx, v, work); err != nil {
			return fmt.Errorf("could not be given its files: %w", err)
		}
	}
	w.say("is running its setup")
	l, err := w.launch(ctx, v, pb.RunKind_RUN_KIND_SETUP, work, nil)
	if err != nil {
		return err
	}
	if l.StdoutToStderr = true; v.Setup == nil {
		if err := w.agent.keeper.Launch(l); err != nil {
			return fmt.Errorf("could not start its setup: %w", err)
		}
	}
	run, err := w.outcome(ctx, l.GetKey())
	if err != nil {
		return err
	}
	switch w.agent.shipper.await(ctx, w); {
	case run.GetUnstarted():
		return errors.New(run.GetDetail())
	case run.GetInterrupted():
		return errors.Join(w.agent.keeper.Forget(l.GetKey()), errAgain)
	case !run.GetSucceeded():
		return fmt.Errorf("%w, which %s", errSetup, run.GetDetail())
	}
	return w.agent.keepSetup(ctx, dir)
}

func (w *worker) laySetup(ctx context.Context, v view, work string) error {
	for w.say("waits for an earlier setup to stop"); ; w.await(ctx, lookEvery) {
		if runs, _ := w.agent.keeper.Runs(func(run *pb.Run) bool { return living(run) && run.GetLaunch().GetPath() == work }); len(runs) == 0 || ctx.Err() != nil {
			break
		}
	}
	w.say(waitsForStore)
	t, errTenant := w.agent.tenant(v.spec)
	shipped, errShipped := w.shipment(ctx, v.spec)
	if err := errors.Join(errTenant, errShipped, ctx.Err()); err != nil {
		return err
	}
	w.agent.evictSetups()
	dir := filepath.Dir(work)
	if err := errors.Join(blob.RemoveAll(dir), os.MkdirAll(w.agent.setups(), 0o711), os.Mkdir(dir, 0o700), t.takeOver(work)); err != nil {
		return err
	}
	opts := blob.SyncOptions{Local: w.held(v.order.GetKeyspace()), Room: w.room, Owner: t.owner}
	_, err := blob.NewTree(work).Sync(ctx, blob.Graft(shipped, nil, time.Now().UnixNano()), w.holder(fleet.Store, v.spec.GetShip()), opts)
	return err
}

// keepSetup flushes the whole file system, which covers what the setup put in HOME.
func (a *agent) keepSetup(ctx context.Context, dir string) error {
	tree := blob.NewTree(filepath.Join(dir, "work"))
	scanned, err := tree.Scan(ctx, blob.ScanOptions{})
	if err == nil {
		err = tree.Flush()
	}
	if err == nil {
		err = writeManifest(finishedFile(dir), scanned.Manifest)
	}
	if err != nil {
		return fmt.Errorf("could not keep what its setup made: %w", err)
	}
	return nil
}

// evictSetups keeps those in use, and the few that were used last.
func (a *agent) evictSetups() {
	inUse := fleet.Set{}
	for _, w := range a.allWorkers() {
		s := w.currentState()
		if s.order.GetSubtask() && s.spec == nil {
			return
		}
		inUse.Add(a.setupDir(s.spec))
	}
	dirs, _ := filepath.Glob(filepath.Join(a.setups(), "*")) // The pattern is sound.
	usedAt := func(dir string) (at time.Time) {
		if info, err := os.Stat(finishedFile(dir)); err == nil {
			at = info.ModTime()
		}
		return at
	}
	slices.SortFunc(dirs, func(x, y string) int { return usedAt(y).Compare(usedAt(x)) })
	for i, dir := range dirs {
		if !inUse.Has(dir) && (i >= keptSetups || time.Since(usedAt(dir)) > keepSetupsFor) {
			if err := errors.Join(os.RemoveAll(finishedFile(dir)), blob.RemoveAll(dir)); err != nil {
				a.Log.Warn("cannot remove what a setup left", "directory", dir, "error", err)
			}
		}
	}
}
