//go:build linux

package workdir

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
)

const fetchesAtOnce = 8

// Fill gives a directory its whole first content. This is the one place that knows which sources of files there are.
func (d *Dir) Fill(ctx context.Context, j Job) error {
	switch from := j.Order.GetDirectory(); {
	case from.GetFromHolder() != nil:
		return d.pullRest(ctx, j)
	case j.Order.GetSubtask() && j.Spec != nil && from.GetFromManifest() == j.Spec.GetShip() && from.GetFromImage() == "":
		return failed("could not be given its files", d.seed(ctx, j))
	case from.GetFromManifest() != "":
		return d.restore(ctx, j)
	}
	_, err := d.Materialize(ctx, j, Files{Manifest: content.Empty(time.Now().UnixNano()), From: content.FirstOf()})
	return failed("could not be given a directory", err)
}

// failed says what an error has prevented, if there is one.
func failed(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", what, err)
}

// restore fills a directory with shipped code, or with a snapshot and the dump that was taken with that.
func (d *Dir) restore(ctx context.Context, j Job) (err error) {
	ctx, end := d.Member.Trace(ctx, j, "fetch from the store")
	defer func() { end(err) }()
	d.Say(waitsForStore)
	store := d.Member.Store(j, j.Order.GetDirectory().GetFromManifest(), 0)
	manifest, err := fetch(ctx, store)
	carriesOn := j.Live() && j.Order.GetDirectory().GetFromImage() != ""
	if files := (Files{Manifest: manifest, From: store}); err == nil && !carriesOn && fleet.MobilityOf(j.Spec).Rewinds {
		err = d.resumeFrom(ctx, j, files)
	} else if err == nil {
		_, err = d.Materialize(ctx, j, files)
		d.uncut = uncutLogs{j.Order.GetAttempt(), resumeSizes(manifest)}
	}
	// An order to stop comes with no spec.
	if err == nil && (j.Live() || j.Spec == nil) {
		err = d.restoreDump(ctx, j, d.Member.Store(j, j.Order.GetDirectory().GetFromImage(), 0))
	}
	if errors.Is(err, content.ErrGone) {
		return fmt.Errorf("%w: its files are not in the store (%w); if they were shipped, change one and apply it again",
			reconcile.ErrLost, err)
	}
	return failed("could not be fetched from the store", err)
}

// resumeFrom is Materialize for a snapshot from which the command starts again. That repeats the steps since its last
// finished file, so their rows are taken out of its logs.
func (d *Dir) resumeFrom(ctx context.Context, j Job, files Files) error {
	later, sizes := splitLater(resumeSizes(files.Manifest))
	files.Manifest = content.KeepPrevious(files.Manifest, nil, later)
	if _, err := d.Materialize(ctx, j, files); err != nil || len(sizes) == 0 {
		return err
	}
	return d.Shorten(sizes)
}

// resumeSizes has the logs that a snapshot would have cut, with -1 for those that came later.
func resumeSizes(snapshot *pb.Manifest) map[string]int64 {
	sizes := map[string]int64{}
	for _, e := range snapshot.GetEntries() {
		if e.ResumeSize != nil && e.GetResumeSize() < e.GetSize() && e.GetKind() == pb.EntryKind_ENTRY_KIND_FILE {
			sizes[string(e.GetPath())] = e.GetResumeSize()
		}
	}
	return sizes
}

func splitLater(all map[string]int64) (later []string, sizes map[string]int64) {
	sizes = map[string]int64{}
	for name, size := range all {
		if size < 0 {
			later = append(later, name)
		} else {
			sizes[name] = size
		}
	}
	return later, sizes
}

// uncutLogs are those of a snapshot that an attempt was given whole, for the sake of its dump.
type uncutLogs struct {
	attempt uint32
	sizes   map[string]int64
}

// CutLogsWithoutDump comes before a start. If the dump of a snapshot has been given up, so that the command starts
// again, it does what resumeFrom would have.
func (d *Dir) CutLogsWithoutDump(j Job) error {
	if len(d.uncut.sizes) == 0 || d.uncut.attempt != j.Order.GetAttempt() || j.LastGuest != nil || d.Dump.Current() ||
		!fleet.MobilityOf(j.Spec).Rewinds {
		return nil
	}
	root, err := os.OpenRoot(d.Work)
	if err != nil {
		return err
	}
	defer root.Close()
	later, sizes := splitLater(d.uncut.sizes)
	d.uncut, err = uncutLogs{}, d.Shorten(sizes)
	for _, name := range later {
		err = errors.Join(err, root.Remove(name))
	}
	return failed("could not have its logs cut back", err)
}

// Shorten cuts files to the sizes that are given by name.
func (d *Dir) Shorten(sizes map[string]int64) error {
	root, err := os.OpenRoot(d.Work)
	if err != nil {
		return err
	}
	defer root.Close()
	d.Tree.Lend()
	for name, size := range sizes {
		f, err := root.OpenFile(name, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		if err == nil {
			err = errors.Join(f.Truncate(size), f.Sync(), f.Close())
		}
		if err != nil {
			return fmt.Errorf("shortening %s: %w", name, err)
		}
	}
	return nil
}

func (d *Dir) restoreDump(ctx context.Context, j Job, store remote.Client) (err error) {
	files := Files{From: store}
	if files.Manifest, err = fetch(ctx, store); files.Manifest == nil {
		return err
	}
	if criu.IsSealed(files.Manifest) {
		key, err := d.Member.DumpKey(ctx, d.Name)
		if err == nil {
			files.Manifest, files.From, err = criu.Unseal(ctx, key, files.Manifest, store)
		}
		if err != nil {
			return err
		}
	}
	_, err = d.materializeDump(ctx, j, files)
	return err
}

// seed fills the directory of a subtask that has no snapshot to resume from: with its shipped code as its setup left
// it, what its own last try made, and the outputs of earlier steps.
func (d *Dir) seed(ctx context.Context, j Job) error {
	m, from, now := d.Member, j.Order.GetDirectory(), time.Now().UnixNano()
	if j.Spec.GetShip() != "" || j.Spec.GetBatch().GetInputsBefore() > 1 {
		d.Say(waitsForStore)
	}
	want, errBase := m.Base(ctx, j)
	in, errInputs := m.inputs(ctx, j)
	last, errLast := m.lastTry(ctx, j, from.GetCarriedOver(), from.CarriedFrom, want)
	if err := errors.Join(errBase, errInputs, errLast); err != nil {
		return err
	}
	if want == nil || last != nil {
		want = content.Over(want, last, now)
	}
	if len(in.at) > 0 {
		want = content.Graft(want, in.at, now)
	}
	reuse(ctx, d, j.Spec.GetId(), content.Bytes(want))
	source := granted{m.Store(j, j.Spec.GetShip(), 0), []grants{in.grants, grants{}.add(from.GetCarriedOver(), last)}}
	_, err := d.Materialize(ctx, j, Files{Manifest: want, From: source})
	if err == nil {
		d.seededFor = j.Spec.GetId()
	}
	return err
}

// inputs are the outputs of earlier steps, by the path at which each goes.
type inputs struct {
	at     map[string]*pb.Manifest
	grants grants
}

func (m *Member) inputs(ctx context.Context, j Job) (inputs, error) {
	batch := j.Spec.GetBatch()
	switch {
	case batch.GetInputsBefore() <= 1:
		return inputs{}, nil
	case batch.GetStage() == fleet.RevertStage: // It sees a step that a retry may have changed.
		return m.fetchInputs(ctx, j)
	}
	key := fmt.Sprintln("inputs", j.Order.GetKeyspace(), j.Order.GetName(), j.Order.GetSerial(), batch.GetInputsBefore())
	return recall(ctx, m, key, func() (inputs, error) { return m.fetchInputs(ctx, j) })
}

func (m *Member) fetchInputs(ctx context.Context, j Job) (inputs, error) {
	found := inputs{map[string]*pb.Manifest{definition.InputsDir: nil}, grants{}}
	var adding sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(fetchesAtOnce)
	req := &pb.ResultsRequest{
		Keyspace: j.Order.GetKeyspace(), Name: j.Order.GetName(), BeforeStep: j.Spec.GetBatch().GetInputsBefore(),
	}
	for more := true; more; more = req.GetAfter() != "" {
		page := &pb.ResultPage{}
		if err := bus.Call(ctx, m.Control, bus.API(m.Name, bus.Results), req, page); err != nil {
			return inputs{}, errors.Join(group.Wait(), err)
		}
		for _, result := range page.GetResults() {
			group.Go(func() error {
				output, err := m.stored(ctx, j, result.GetOutput())
				adding.Lock()
				defer adding.Unlock()
				if output != nil {
					found.at[path.Join(definition.InputsDir, result.GetStep(), fmt.Sprint(result.GetIndex()))] = output
					found.grants.add(result.GetOutput(), output)
				}
				return err
			})
		}
		req.After = page.GetNext()
	}
	return found, group.Wait()
}

// Item returns a subtask's line of its task's list, or "" if there is no list.
func (d *Dir) Item(ctx context.Context, j Job) (string, error) {
	id := j.Spec.GetBatch().GetItems()
	if id == "" {
		return "", nil
	}
	items, err := recall(ctx, d.Member, path.Join("items", j.Spec.GetKeyspace(), id), func() ([]string, error) {
		d.Say(waitsForStore)
		text, err := content.Unwrap(ctx, d.Member.Store(j, id, 0), id)
		if err != nil {
			return nil, err
		}
		return definition.ParseItems(text)
	})
	if err == nil && int(j.Order.GetIndex()) >= len(items) {
		err = errors.New("the list is too short")
	}
	if err != nil {
		return "", failed("could not be given its line", err)
	}
	return items[j.Order.GetIndex()], nil
}
