//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
)

// A task's setup runs in a directory and a HOME of its own, once on each member for the same command and inputs.
// Every subtask then starts from a copy of that directory, and shares that HOME, so no other setup can undo this one.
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

// preparation is what a setup left in dir, with the edits that have been shipped since and that it does not depend on.
type preparation struct {
	dir      string
	manifest *pb.Manifest
	read     content.Reader
}

func (a *agent) setups() string { return filepath.Join(a.Dir, "setups") }

// setupPrefix is named by all but the shipped files that could change what a setup does, and by who it runs as.
func (a *agent) setupPrefix(spec *pb.Spec) string {
	key := &pb.Spec{
		Keyspace: spec.GetKeyspace(), User: spec.GetUser(), Pool: spec.GetPool(), Demoted: spec.GetDemoted(),
		Setup: spec.GetSetup(), Env: spec.GetEnv(), Secrets: spec.GetSecrets(),
	}
	if a.fixedPaths() {
		key.Workdir = sandbox.Workdir(spec.GetWorkdir())
	} else if portable(spec) {
		key.Workdir = sandbox.WorkPath
	}
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(key) // It came to us encoded.
	return filepath.Join(a.setups(), content.Sum(encoded).String()[:24]+"-")
}

// setupDir is where a spec's setup runs, if no earlier one will do.
func (a *agent) setupDir(spec *pb.Spec) string {
	return a.setupPrefix(spec) + content.Sum([]byte(cmp.Or(spec.GetShipDigest(), spec.GetShip()))).String()[:24]
}

// Beside a setup's directory and HOME lie what it was given, the names of that which it used, and last what it left.
func shippedFile(dir string) string  { return filepath.Join(dir, "shipped") }
func inputsFile(dir string) string   { return filepath.Join(dir, "inputs") }
func finishedFile(dir string) string { return filepath.Join(dir, "manifest") }

var errUnprepared = errors.New("its setup has not finished here")

// prepared returns nil for a spec whose setup has not finished here, or that has none.
func (w *worker) prepared(ctx context.Context, spec *pb.Spec) (*preparation, error) {
	if len(spec.GetSetup()) == 0 {
		return nil, nil
	}
	key := w.agent.setupDir(spec)
	made, err := recall(ctx, w.agent, key, func() (*preparation, error) { return w.findSetup(ctx, spec) })
	if errors.Is(err, errUnprepared) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if err := os.Chtimes(finishedFile(made.dir), time.Now(), time.Now()); errors.Is(err, fs.ErrNotExist) {
		w.agent.memos.Remove(key)
		return w.prepared(ctx, spec)
	}
	return made, nil
}

// findSetup takes the oldest that will do, so that a subtask is given the same one for as long as it runs.
func (w *worker) findSetup(ctx context.Context, spec *pb.Spec) (*preparation, error) {
	own, prefix := w.agent.setupDir(spec), w.agent.setupPrefix(spec)
	if result, err := readResult(own); err == nil {
		return &preparation{own, result, content.ReaderOf(filepath.Join(own, "work"), result)}, nil
	}
	dirs := slices.DeleteFunc(w.agent.setupDirs(), func(dir string) bool { return !strings.HasPrefix(dir, prefix) })
	slices.SortFunc(dirs, func(x, y string) int { return modified(inputsFile(x)).Compare(modified(inputsFile(y))) })
	for _, dir := range dirs {
		result, errResult := readResult(dir)
		before, errBefore := readManifest(shippedFile(dir))
		used, errUsed := os.ReadFile(inputsFile(dir))
		if errors.Join(errResult, errBefore, errUsed) != nil {
			continue
		}
		after, err := w.shipment(ctx, spec)
		if err != nil {
			return nil, err
		}
		if edited := withEdits(result, before, after, strings.Split(string(used), "\x00")); edited != nil {
			return &preparation{dir, edited, content.ReaderOf(filepath.Join(dir, "work"), result)}, nil
		}
	}
	return nil, errUnprepared
}

func readResult(dir string) (*pb.Manifest, error) {
	manifest, err := readManifest(finishedFile(dir))
	return manifest, errors.Join(err, content.Check(manifest))
}

func (a *agent) setupDirs() (dirs []string) {
	entries, _ := os.ReadDir(a.setups()) // No setup has run yet.
	for _, entry := range entries {
		dirs = append(dirs, filepath.Join(a.setups(), entry.Name()))
	}
	return dirs
}

func modified(path string) (at time.Time) {
	if info, err := os.Stat(path); err == nil {
		at = info.ModTime()
	}
	return at
}

// setUpOnce returns once the spec's setup has finished on this member, whoever ran it.
func (w *worker) setUpOnce(ctx context.Context, v view) error {
	a, dir := w.agent, w.agent.setupDir(v.spec)
	for ctx.Err() == nil {
		if made, err := w.prepared(ctx, v.spec); err != nil {
			return fmt.Errorf("could not be given its files: %w", err)
		} else if made != nil {
			break
		}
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
	var watch *inputWatch
	if v.Setup == nil {
		if !v.attempt.starvedAt.IsZero() && w.agent.belowFloor() {
			return errNoRoom
		}
		shipped, err := w.laySetup(ctx, v, work)
		if err != nil {
			return fmt.Errorf("could not be given its files: %w", err)
		}
		watch = watchInputs(work, shipped)
		defer watch.close()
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
	case !run.GetSucceeded() && w.agent.belowFloor():
		// It may well have met a full disk, and its failure would end the whole task.
		return errors.Join(w.agent.keeper.Forget(l.GetKey()), errNoRoom)
	case !run.GetSucceeded():
		return fmt.Errorf("%w, which %s", errSetup, run.GetDetail())
	}
	return keepSetup(ctx, dir, watch.used())
}

func (w *worker) laySetup(ctx context.Context, v view, work string) (*pb.Manifest, error) {
	for w.say("waits for an earlier setup to stop"); ; w.await(ctx, lookEvery) {
		if runs, _ := w.agent.keeper.Runs(func(run *pb.Run) bool { return living(run) && run.GetLaunch().GetPath() == work }); len(runs) == 0 || ctx.Err() != nil {
			break
		}
	}
	w.say(waitsForStore)
	t, errTenant := w.agent.tenant(v.spec)
	shipped, errShipped := w.shipment(ctx, v.spec)
	if err := errors.Join(errTenant, errShipped, ctx.Err()); err != nil {
		return nil, err
	}
	w.agent.evictSetups(ctx)
	dir := filepath.Dir(work)
	if err := errors.Join(content.RemoveAll(dir), os.MkdirAll(w.agent.setups(), 0o711), os.Mkdir(dir, 0o700), t.takeOver(work)); err != nil {
		return nil, err
	}
	opts := content.SyncOptions{Local: w.held(v.order.GetKeyspace()), Room: w.room, Owner: t.owner}
	_, err := content.NewTree(work).Sync(ctx, content.Graft(shipped, nil, time.Now().UnixNano()), w.holder(fleet.Store, v.spec.GetShip()), opts)
	return shipped, errors.Join(err, writeManifest(shippedFile(dir), shipped))
}

// keepSetup flushes the whole file system, which covers what the setup put in HOME.
func keepSetup(ctx context.Context, dir string, used []string) error {
	tree := content.NewTree(filepath.Join(dir, "work"))
	scanned, err := tree.Scan(ctx, content.ScanOptions{})
	if err == nil {
		err = errors.Join(tree.Flush(), home.WriteFile(inputsFile(dir), []byte(strings.Join(used, "\x00"))))
	}
	if err == nil {
		err = writeManifest(finishedFile(dir), scanned.Manifest)
	}
	if err != nil {
		return fmt.Errorf("could not keep what its setup made: %w", err)
	}
	return nil
}

// keptSetup is a setup's directory, and the workers that use it.
type keptSetup struct {
	dir    string
	usedAt time.Time
	users  []*worker
	// remove is nil unless it is surely unused. It reports whether it has gone.
	remove func() bool
}

// keptSetups puts those first that were used last.
func (a *agent) keptSetups(ctx context.Context) (setups []keptSetup) {
	for _, dir := range a.setupDirs() {
		setups = append(setups, keptSetup{dir: dir, usedAt: modified(finishedFile(dir))})
	}
	if len(setups) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, shipmentWithin)
	defer cancel()
	users, sure := map[string][]*worker{}, true
	for _, w := range a.allWorkers() {
		s := w.currentState()
		if !s.order.GetSubtask() {
			continue
		}
		made, err := w.prepared(ctx, s.spec)
		sure = sure && err == nil && (s.spec != nil || s.record.GetFormat() == 0 && len(w.runs()) == 0)
		dir := a.setupDir(s.spec)
		if made != nil {
			dir = made.dir
		}
		users[dir] = append(users[dir], w)
	}
	for i, setup := range setups {
		if setups[i].users = users[setup.dir]; sure && setups[i].users == nil {
			setups[i].remove = func() bool { return a.removeSetup(setup) }
		}
	}
	slices.SortFunc(setups, func(x, y keptSetup) int { return y.usedAt.Compare(x.usedAt) })
	return setups
}

// removeSetup spares one that has been taken up since it was listed. A subtask that wants it meanwhile waits, and runs it again.
func (a *agent) removeSetup(setup keptSetup) bool {
	own := &setupRun{done: make(chan struct{})}
	if _, running := a.settingUp.LoadOrStore(setup.dir, own); running {
		return false
	}
	defer close(own.done)
	defer a.settingUp.Delete(setup.dir)
	if !modified(finishedFile(setup.dir)).Equal(setup.usedAt) {
		return false
	}
	err := errors.Join(os.RemoveAll(finishedFile(setup.dir)), content.RemoveAll(setup.dir))
	if err != nil {
		a.Log.Warn("cannot remove what a setup left", "directory", setup.dir, "error", err)
	}
	return err == nil
}

// evictSetups keeps those in use, and the few that were used last.
func (a *agent) evictSetups(ctx context.Context) {
	for i, setup := range a.keptSetups(ctx) {
		if setup.remove != nil && (i >= keptSetups || time.Since(setup.usedAt) > keepSetupsFor) {
			setup.remove()
		}
	}
}
