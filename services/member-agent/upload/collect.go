//go:build linux

package upload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/rewind"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

const (
	storeAgainAfter = 5 * time.Second
	planFile        = "plan"
)

// PlanFile is where a step's plan prints its lines.
func PlanFile(d *workdir.Dir) string { return filepath.Join(d.Path, planFile) }

type collector struct {
	dir   *workdir.Dir
	job   workdir.Job
	store remote.Client
	end   *pb.Outcome
	note  string
}

// Collect stores what a subtask has left, and names that in end. It returns what is to be added to the words for how
// the subtask ended. It goes on trying a store that refuses, as a full one does: nothing is lost meanwhile, and `why`
// says what is wrong.
func Collect(ctx context.Context, d *workdir.Dir, j workdir.Job, end *pb.Outcome) (note string, err error) {
	if j, err = d.Member.WithSpec(ctx, j); err != nil {
		return "", err
	}
	// Work that ended by itself waits for as long as it takes.
	c := &collector{dir: d, job: j, store: d.Member.Store(j, "", 0), end: end}
	if j.Order.GetCollect() && !end.GetSucceeded() {
		c.store.Patience = workdir.BriefPatience
	}
	if end.GetExitCode() == definition.RequeueCode {
		if _, err := os.Lstat(filepath.Join(d.Work, definition.RequeueFile)); err == nil {
			end.Exited, c.note = false, ", to be requeued"
		}
	}
	for {
		switch j.Spec.GetBatch().GetStage() {
		case fleet.WorkStage:
			end.Metrics = c.metrics(ctx)
			if err = c.storeOutput(ctx); err != nil {
				err = fmt.Errorf("its files could not be stored (%w); they stay for a day in %s", err, d.Work)
			}
		case fleet.PlanStage:
			err = c.storePlan(ctx)
		default:
		}
		if end.Unstored = err != nil; fleet.CodeOf(err) == 0 || c.store.Patience > 0 {
			return c.note, err
		}
		d.Say("has ended, and waits for the store to take its files: %v", errors.Unwrap(err))
		if !bus.Pause(ctx, storeAgainAfter) {
			return "", ctx.Err()
		}
	}
}

// scanChanges reads only the files that the patterns name, and reports whether there are others.
func (c *collector) scanChanges(ctx context.Context, patterns []string) (changes *pb.Manifest, others bool, err error) {
	scanned, err := c.dir.Scan(ctx, c.job, content.ScanOptions{Skip: func(name string, info fs.FileInfo) bool {
		other := !info.IsDir() && !definition.IsOutput(patterns, name)
		others = others || other && len(patterns) > 0
		return name == definition.InputsDir || other
	}})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false, nil
	}
	if err == nil {
		changes, err = c.dir.Output(ctx, c.job, scanned.Manifest, patterns)
	}
	return changes, others, err
}

func (c *collector) storeFiles(ctx context.Context, files *pb.Manifest) (id string, err error) {
	if files != nil {
		c.dir.Say("has ended, and is sending its files to the store")
		id, _, err = c.store.Store(ctx, files, c.dir.Tree.Read)
	}
	return id, err
}

// storeOutput keeps only what the output patterns name if the subtask has succeeded and they all name something.
// Otherwise the rest may be three days' checkpoints, or the results under another name.
func (c *collector) storeOutput(ctx context.Context) error {
	patterns := c.job.Spec.GetBatch().GetOutputs()
	if last := c.job.Record.GetInterruption(); last.GetAttempt() == c.job.Order.GetAttempt() && last.GetOutput() != "" {
		return c.storeRewound(ctx, last.GetOutput())
	}
	output, others, err := c.scanChanges(ctx, patterns)
	if err == nil {
		c.end.Output, err = c.storeFiles(ctx, output)
	}
	unmatched := definition.Unmatched(patterns, content.Names(output))
	named := c.end.GetSucceeded() && len(unmatched) == 0
	// A rank that has succeeded starts again if another is interrupted, and then needs its checkpoint.
	mayRepeat := c.end.GetSucceeded() && c.job.Order.GetRendezvous() != nil
	if mayRepeat {
		c.end.Resume = c.end.GetOutput()
	}
	if err != nil || !others || named && !mayRepeat {
		return err
	}
	if c.end.GetSucceeded() && !named {
		c.note += fmt.Sprintf(", but made nothing that output %q names", unmatched[0])
	}
	if named {
		// The other ranks have yet to store their output, and would wait for room that only their end makes.
		c.store.ForResults = content.Bytes(output)*uint64(c.job.Order.GetRendezvous().GetWorldSize()) + leastRoom
	}
	var stored string
	all, _, err := c.scanChanges(ctx, nil)
	if err == nil {
		stored, err = c.storeFiles(ctx, all)
	}
	if !named {
		c.end.Changes = stored
	}
	if mayRepeat {
		c.end.Resume = cmp.Or(stored, c.end.GetResume())
	}
	// What its user did not ask for is no reason to wait for room in the store.
	if c.end.Spared = err != nil; err != nil {
		c.note += fmt.Sprintf("; its other files could not be stored (%v), and stay for a day in %s", err, c.dir.Work)
	}
	return nil
}

// storeRewound gives the user all that the attempt wrote, which is in the store, and a retry only what it had finished.
func (c *collector) storeRewound(ctx context.Context, written string) error {
	finished, _, errScan := c.scanChanges(ctx, nil)
	all, errStored := content.ReadManifest(rewind.WrittenFile(c.dir))
	if err := cmp.Or(errScan, errStored); err != nil {
		return err
	}
	var errResume, errOutput error
	c.end.Resume, errResume = c.storeFiles(ctx, cmp.Or(finished, content.Empty(0)))
	output := content.Changes(nil, all,
		func(name string) bool { return definition.IsOutput(c.job.Spec.GetBatch().GetOutputs(), name) })
	c.end.Output, errOutput = c.storeFiles(ctx, output)
	c.end.Changes = written
	return cmp.Or(errResume, errOutput)
}

func (c *collector) storePlan(ctx context.Context) error {
	if !c.end.GetSucceeded() {
		return nil
	}
	text, errText := workdir.ReadAtMost(c.dir.Path, planFile, definition.MaxItemsBytes)
	meta, errMeta := workdir.ReadAtMost(c.dir.Work, definition.MetaFile, definition.MaxMetaBytes)
	items, errItems := definition.ParseItems(text)
	if c.end.Meta = strings.TrimSpace(string(meta)); c.end.GetMeta() != "" {
		errMeta = definition.CheckMeta(c.end.GetMeta())
	}
	if err := cmp.Or(errText, errMeta, errItems); err != nil {
		c.end.Meta = ""
		return err
	}
	if c.end.Items = uint32(len(items)); len(items) == 0 {
		return nil
	}
	manifest, read, err := content.Wrap(text)
	if err == nil {
		c.end.Output, _, err = c.store.Store(ctx, manifest, read)
	}
	if err != nil {
		return fmt.Errorf("its lines could not be stored: %w", err)
	}
	return nil
}

// metrics returns nil unless the subtask itself has written some. A file that was only shipped is another run's.
func (c *collector) metrics(ctx context.Context) *pb.Metrics {
	info, err := os.Lstat(filepath.Join(c.dir.Work, definition.MetricsFile))
	if err != nil {
		return nil
	}
	base, errBase := c.dir.Member.Base(ctx, c.job)
	if shipped := content.Files(base)[definition.MetricsFile]; shipped.GetModifiedNs() == info.ModTime().UnixNano() {
		return nil
	}
	data, err := workdir.ReadAtMost(c.dir.Work, definition.MetricsFile, definition.MaxMetricsFileBytes)
	if err = cmp.Or(errBase, err); err != nil {
		return &pb.Metrics{Problem: reconcile.Brief("could not be read: " + err.Error())}
	}
	return definition.ParseMetrics(data)
}
