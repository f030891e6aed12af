//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

const (
	// cancelledPatience keeps a store that is away from holding up a cancel. Work that ended by itself waits for as long as it takes.
	cancelledPatience = 10 * time.Second
	storeAgainAfter   = 5 * time.Second
)

// ending is how a subtask's attempt ended.
type ending struct {
	*pb.Outcome
	detail string
}

func (w *worker) planFile() string { return filepath.Join(w.dir, "plan") }

// collect stores what a subtask has left, and waits for its output to be stored. Only then is the leader told that it has ended.
func (w *worker) collect(ctx context.Context, v view) error {
	end := &ending{reconcile.Outcome(v.Runs, v.facts), cmp.Or(v.Guest.GetDetail(), "was stopped")}
	if v.Guest == nil && v.facts.Started {
		end.detail = "may have been started, but its member has lost track of it"
	}
	if v.facts.Filled && v.spec.GetPool() == "" && (!end.GetUnstarted() || v.facts.Whole) {
		if err := w.keep(ctx, v, end); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			end.detail += ", but " + err.Error()
			end.Succeeded, end.ExitCode, end.Exited = false, max(end.GetExitCode(), 1), end.GetExitCode() != 0 && end.GetExited()
		}
	}
	w.agent.shipper.await(ctx, w)
	if ctx.Err() == nil {
		w.update(func(s *state) { s.attempt.ending = end })
	}
	return ctx.Err()
}

// keep goes on trying a store that refuses, as a full one does. Nothing is lost meanwhile, and `why` says what is wrong.
func (w *worker) keep(ctx context.Context, v view, end *ending) error {
	spec, err := w.agent.spec(ctx, v.order)
	if err != nil {
		return err
	}
	store := w.holder(fleet.Store, "")
	if v.order.GetCollect() && !end.GetSucceeded() {
		store.Patience = cancelledPatience
	}
	for {
		switch spec.GetBatch().GetStage() {
		case fleet.WorkStage:
			if err = w.storeOutput(ctx, v, spec, store, end); err != nil {
				err = fmt.Errorf("its files could not be stored (%w); they stay for a day in %s", err, w.work)
			}
		case fleet.PlanStage:
			err = w.storePlan(ctx, store, end)
		default:
		}
		if end.Unstored = err != nil; fleet.CodeOf(err) == 0 || store.Patience > 0 {
			return err
		}
		if w.say("has ended, and waits for the store to take its files: %v", errors.Unwrap(err)); !bus.Pause(ctx, storeAgainAfter) {
			return ctx.Err()
		}
	}
}

// changes returns nil if a subtask has made or changed nothing that these patterns name.
func (w *worker) changes(ctx context.Context, spec *pb.Spec, now *pb.Manifest, patterns []string) (*pb.Manifest, error) {
	if len(now.GetEntries()) <= 1 {
		return nil, nil
	}
	base, _, err := w.base(ctx, spec)
	own := w.ownChanges(now)
	return content.Changes(base, now, func(name string) bool { return own(name) && fleet.IsOutput(patterns, name) }), err
}

// scanChanges reads only the files that the patterns name, and reports whether there are others.
func (w *worker) scanChanges(ctx context.Context, spec *pb.Spec, patterns []string) (changes *pb.Manifest, others bool, err error) {
	scanned, err := w.tree.Scan(ctx, content.ScanOptions{Skip: func(name string, info fs.FileInfo) bool {
		other := !info.IsDir() && !fleet.IsOutput(patterns, name)
		others = others || other && len(patterns) > 0
		return name == fleet.InputsDir || other
	}})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false, nil
	}
	if err == nil {
		changes, err = w.changes(ctx, spec, scanned.Manifest, patterns)
	}
	return changes, others, err
}

func (w *worker) storeFiles(ctx context.Context, store remote.Client, files *pb.Manifest) (id string, err error) {
	if files != nil {
		w.say("has ended, and is sending its files to the store, which the metrics service keeps")
		id, _, err = store.Store(ctx, files, w.tree.Read)
	}
	return id, err
}

// storeOutput keeps only what the output patterns name if the subtask has succeeded and they all name something.
// Otherwise the rest may be three days' checkpoints, or the results under another name.
func (w *worker) storeOutput(ctx context.Context, v view, spec *pb.Spec, store remote.Client, end *ending) error {
	patterns := spec.GetBatch().GetOutputs()
	if last := v.record.GetInterruption(); last.GetAttempt() == v.order.GetAttempt() && last.GetOutput() != "" {
		return w.storeRewound(ctx, spec, store, last.GetOutput(), end)
	}
	output, others, err := w.scanChanges(ctx, spec, patterns)
	if err == nil {
		end.Output, err = w.storeFiles(ctx, store, output)
	}
	unmatched := fleet.Unmatched(patterns, content.Names(output))
	if err != nil || !others || end.GetSucceeded() && len(unmatched) == 0 {
		return err
	}
	if end.GetSucceeded() {
		end.detail += fmt.Sprintf(", but made nothing that output %q names", unmatched[0])
	}
	all, _, err := w.scanChanges(ctx, spec, nil)
	if err == nil {
		end.Changes, err = w.storeFiles(ctx, store, all)
	}
	// What its user did not ask for is no reason to wait for room in the store.
	if end.Spared = err != nil; err != nil {
		end.detail += fmt.Sprintf("; its other files could not be stored (%v), and stay for a day in %s", err, w.work)
	}
	return nil
}

// storeRewound gives the user all that the attempt wrote, which is in the store, and a retry only what it had finished.
func (w *worker) storeRewound(ctx context.Context, spec *pb.Spec, store remote.Client, written string, end *ending) error {
	finished, _, errScan := w.scanChanges(ctx, spec, nil)
	all, errStored := readManifest(w.writtenFile())
	if err := cmp.Or(errScan, errStored); err != nil {
		return err
	}
	var errResume, errOutput error
	end.Resume, errResume = w.storeFiles(ctx, store, cmp.Or(finished, content.Empty(0)))
	output := content.Changes(nil, all, func(name string) bool { return fleet.IsOutput(spec.GetBatch().GetOutputs(), name) })
	end.Output, errOutput = w.storeFiles(ctx, store, output)
	end.Changes = written
	return cmp.Or(errResume, errOutput)
}

func (w *worker) storePlan(ctx context.Context, store remote.Client, end *ending) error {
	if !end.GetSucceeded() {
		return nil
	}
	text, errText := readAtMost(w.dir, filepath.Base(w.planFile()), fleet.MaxItemsBytes)
	meta, errMeta := readAtMost(w.work, fleet.MetaFile, fleet.MaxMetaBytes)
	items, errItems := fleet.ParseItems(text)
	if end.Meta = strings.TrimSpace(string(meta)); end.GetMeta() != "" {
		errMeta = fleet.CheckMeta(end.GetMeta())
	}
	if err := cmp.Or(errText, errMeta, errItems); err != nil {
		end.Meta = ""
		return err
	}
	if end.Items = uint32(len(items)); len(items) == 0 {
		return nil
	}
	manifest, read, err := content.Wrap(text)
	if err == nil {
		end.Output, _, err = store.Store(ctx, manifest, read)
	}
	if err != nil {
		return fmt.Errorf("its lines could not be stored: %w", err)
	}
	return nil
}

// readAtMost reads one byte more than most, so that too much shows. A file that is missing is empty, and no link leads out of dir.
func readAtMost(dir, name string, most int64) ([]byte, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	f, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, most+1))
}
