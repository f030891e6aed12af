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

	"github.com/sublet/sublet/internal/blob"
	"github.com/sublet/sublet/internal/blob/remote"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/plan"
	pb "github.com/sublet/sublet/proto/sublet/v1"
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
	end := &ending{plan.Outcome(v.Runs, v.facts), cmp.Or(v.Guest.GetDetail(), "was stopped")}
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
		var unmatched []string
		switch spec.GetBatch().GetStage() {
		case fleet.WorkStage:
			if end.Output, unmatched, err = w.storeOutput(ctx, spec, store); err != nil {
				err = fmt.Errorf("its files could not be stored (%w); they stay for a day in %s", err, w.work)
			} else if len(unmatched) > 0 && end.GetSucceeded() {
				// A misspelt pattern must not cost three days' work.
				end.Spared = true
				end.detail += fmt.Sprintf(", but made nothing that output %q names; its directory stays for a day in %s", unmatched[0], w.work)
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

// changes returns nil if a subtask has made or changed nothing that counts as output.
func (w *worker) changes(ctx context.Context, spec *pb.Spec, now *pb.Manifest) (*pb.Manifest, error) {
	if len(now.GetEntries()) <= 1 {
		return nil, nil
	}
	base, _, err := w.base(ctx, spec)
	return blob.Changes(base, now, func(name string) bool { return fleet.IsOutput(spec.GetBatch().GetOutputs(), name) }), err
}

func (w *worker) storeOutput(ctx context.Context, spec *pb.Spec, store remote.Client) (id string, unmatched []string, err error) {
	patterns, filtered := spec.GetBatch().GetOutputs(), false
	scanned, err := w.tree.Scan(ctx, blob.ScanOptions{Skip: func(name string, info fs.FileInfo) bool {
		other := !info.IsDir() && !fleet.IsOutput(patterns, name)
		filtered = filtered || other
		return name == fleet.InputsDir || other
	}})
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil, nil
	}
	if err != nil {
		return "", nil, err
	}
	output, err := w.changes(ctx, spec, scanned.Manifest)
	if filtered {
		unmatched = fleet.Unmatched(patterns, blob.Names(output))
	}
	if output == nil || err != nil {
		return "", unmatched, err
	}
	w.say("has ended, and is sending its files to the store, which the metrics service keeps")
	if id, _, err = store.Store(ctx, output, w.tree.Read); err != nil {
		return "", nil, err
	}
	return id, unmatched, nil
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
	manifest, read, err := blob.Wrap(text)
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
