package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/ignore"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// fetchesAtOnce covers the round trips with which each fetch begins.
	fetchesAtOnce = 16
	// liveTries covers a guest that rewrites a file while it is being fetched.
	liveTries = 4
	// newDir is where Get puts a file whose name is taken.
	newDir = "sublet-new"
)

// Results lists how the subtasks of every step ended.
// In a step of more than 64, only those that failed or left files are listed.
func (c *Client) Results(ctx context.Context, name string) (results []*pb.Result, err error) {
	for req := (&pb.ResultsRequest{Keyspace: c.keyspace, Name: name}); ; {
		page, err := call(ctx, c, bus.Results, req, &pb.ResultPage{})
		if results, req.After = append(results, page.GetResults()...), page.GetNext(); err != nil || req.GetAfter() == "" {
			return results, err
		}
	}
}

// Fetched is what has been written for one subtask or replica.
type Fetched struct {
	Index uint32
	// Dir is where it went.
	Dir string
	// Files were written. Those that were already right are left out.
	Files []string
	Bytes uint64
	// Names lists all that it has made, directories included.
	Names []string
	// SetAside would have replaced something that was not shipped or fetched, or has changed since. They are in AsideDir.
	SetAside []string
	AsideDir string
	// Note says if the files are not the latest.
	Note string
}

// OutDir is where a task's files go by default.
func OutDir(name string) string { return filepath.Join(ignore.OutDir, name) }

// BringBack puts the files that a task of one subtask made or changed into the directory that it was shipped from.
// It replaces only what is still as it was shipped. shipment is nil if nothing was.
func (c *Client) BringBack(ctx context.Context, name, dir string, shipment *Shipment) (Fetched, error) {
	work, err := c.Show(ctx, name)
	if err != nil {
		return Fetched{Dir: dir}, err
	}
	results, err := c.Results(ctx, name)
	if err != nil || len(results) == 0 || results[0].GetOutput() == "" {
		return Fetched{Dir: dir}, err
	}
	to := content.Delivery{
		Dir: dir, Aside: path.Join(ignore.OutDir, name, "0"), Base: cmp.Or(shipment, &Shipment{}).listing,
	}
	fetched, err := c.fetchStored(ctx, results[0].GetOutput(), to, nil)
	if err == nil && len(results) == 1 {
		c.NoteFetched(ctx, work)
	}
	return fetched, err
}

// BringBackResult is BringBack for any one subtask of a task that has been shipped from dir, by whichever process.
func (c *Client) BringBackResult(ctx context.Context, work *pb.WorkDetail, r *pb.Result, dir string) (Fetched, error) {
	if r.GetOutput() == "" {
		return Fetched{Dir: dir}, nil
	}
	to := content.Delivery{Dir: dir, Aside: path.Join(ignore.OutDir, work.GetName(), fmt.Sprint(r.GetIndex()))}
	if ship := work.GetRecipe().GetSpec().GetShip(); ship != "" {
		var err error
		if to.Base, _, err = content.Fetch(ctx, c.holder(fleet.Store, c.keyspace, ship), ship); err != nil {
			return Fetched{Dir: dir}, c.explain(ctx, fleet.Store, err)
		}
	}
	return c.fetchStored(ctx, r.GetOutput(), to, nil)
}

// NoteFetched lets a task that had ended leave history.
// If the leader does not hear of it, the task is only kept longer.
func (c *Client) NoteFetched(ctx context.Context, work *pb.WorkDetail) {
	if t := work.GetTask(); fleet.Ended(t) && !t.GetFetched() {
		_, _ = c.write(ctx, bus.Fetched,
			&pb.FetchedRequest{Keyspace: c.keyspace, Name: work.GetName(), EndedAt: t.GetEndedAt()})
	}
}

// GetOptions says which files to fetch.
type GetOptions struct {
	// Step names a task's step. The default is the last one that it has reached.
	Step string
	// All asks for a subtask's whole directory: its shipped code, and whatever has been kept of the rest.
	All bool
	// Attempt asks for what an earlier attempt had written when it was stopped without saving.
	Attempt uint32
}

// Get writes the files of NAME or NAME/INDEX to dir/INDEX. Of a subtask those are what it has made or changed,
// so far if it is still running. Of a replica they are its whole directory. It replaces only what an earlier Get has
// put there and is still as it was, and otherwise writes to dir/INDEX/sublet-new. An ended task stays until all the
// files of its last step have been fetched, and then for up to 14 days.
func (c *Client) Get(ctx context.Context, name, dir string, opts GetOptions) ([]Fetched, error) {
	work, err := c.Show(ctx, name)
	if err != nil {
		return nil, err
	}
	opts.Step = cmp.Or(opts.Step, work.GetSummary().GetStepName())
	jobs, whole, err := c.sources(ctx, name, work, opts)
	if err == nil && opts.Attempt > 0 && len(jobs) == 0 {
		err = fleet.Refuse(fleet.NotFound,
			"nothing is kept apart from attempt %d of %s; `sublet show %[2]s` lists the attempts "+
				"that were stopped without saving, and the files of any other went on to the next", opts.Attempt, name)
	}
	if err != nil {
		return nil, err
	}
	indexes, receipts := slices.Sorted(maps.Keys(jobs)), c.home.Receipts(dir)
	fetched, errs := make([]Fetched, len(indexes)), make([]error, len(indexes))
	var group errgroup.Group
	group.SetLimit(fetchesAtOnce)
	for i, index := range indexes {
		group.Go(func() error {
			number := fmt.Sprint(index)
			to := content.Delivery{Dir: filepath.Join(dir, number), Aside: newDir, Receipt: filepath.Join(receipts, number)}
			if fetched[i], errs[i] = jobs[index](ctx, to); errs[i] != nil {
				errs[i] = fmt.Errorf("%s/%d: %w", work.GetName(), index, errs[i])
			}
			// One that fails does not keep the others from their user.
			fetched[i].Index = index
			return nil
		})
	}
	err = cmp.Or(group.Wait(), ctx.Err(), cmp.Or(errs...))
	if listed := len(work.GetPlacements()); err == nil && work.GetTask() != nil && listed == definition.MaxListed {
		err = fmt.Errorf("of the subtasks that have not ended, only the first %d were fetched; name another as %s/INDEX",
			listed, work.GetName())
	}
	if err == nil && whole && len(jobs) > 0 {
		c.NoteFetched(ctx, work)
	}
	return slices.DeleteFunc(fetched, func(f Fetched) bool { return f.Dir == "" }), err
}

type fetch func(context.Context, content.Delivery) (Fetched, error)

// sources says how to fetch each index. The results are read after the placements, so a subtask that ends in between is
// not missed. whole says that no subtask's files are left out, of this step or of a later one.
func (c *Client) sources(ctx context.Context, name string, work *pb.WorkDetail, opts GetOptions,
) (jobs map[uint32]fetch, whole bool, err error) {
	jobs, whole = map[uint32]fetch{}, opts.Attempt == 0
	summary, step := work.GetSummary(), opts.Step
	_, only, _ := fleet.ParseReplica(name) // Show has taken it.
	if work.GetTask() != nil {
		var steps []string
		for _, s := range work.GetRecipe().GetSteps() {
			steps = append(steps, s.GetName())
		}
		if !slices.Contains(steps, step) {
			return nil, false, fleet.Refuse(fleet.NotFound, "%s has no step %.80q; %s",
				work.GetName(), step, suggest.Hint(step, "steps", steps))
		}
		results, err := c.Results(ctx, work.GetName())
		if err != nil {
			return nil, false, err
		}
		for _, r := range results {
			if job := c.resultSource(work, r, opts); job != nil && r.GetStep() == step &&
				(only == nil || *only == r.GetIndex()) {
				jobs[r.GetIndex()] = job
			} else if fleet.HasFiles(r) && slices.Index(steps, r.GetStep()) >= slices.Index(steps, step) {
				whole = false
			}
		}
	}
	for _, p := range work.GetPlacements() {
		current := summary == nil || step == summary.GetStepName() && summary.GetStage() == fleet.WorkStage
		switch job := c.attemptSource(p.GetInterruptions(), opts.Attempt); {
		case !current:
		case job != nil:
			jobs[p.GetIndex()] = job
		case (p.GetDirectory() != "" || p.GetSnapshot() != nil) && (opts.Attempt == 0 || opts.Attempt == p.GetAttempt()):
			jobs[p.GetIndex()] = func(ctx context.Context, to content.Delivery) (Fetched, error) {
				return c.fetchPlaced(ctx, work, p, to, opts)
			}
		}
	}
	return jobs, whole, nil
}

func (c *Client) storedSource(id string) fetch {
	if id == "" {
		return nil
	}
	return func(ctx context.Context, to content.Delivery) (Fetched, error) {
		return c.fetchStored(ctx, id, to, nil)
	}
}

func (c *Client) attemptSource(interruptions []*pb.Interruption, attempt uint32) fetch {
	for _, i := range interruptions {
		if i.GetAttempt() == attempt {
			return c.storedSource(i.GetOutput())
		}
	}
	return nil
}

// resultSource returns nil if there is nothing to fetch.
func (c *Client) resultSource(work *pb.WorkDetail, r *pb.Result, opts GetOptions) fetch {
	if opts.Attempt > 0 && opts.Attempt != r.GetAttempt() {
		return c.attemptSource(r.GetInterruptions(), opts.Attempt)
	}
	if !opts.All && opts.Attempt == 0 {
		return c.storedSource(r.GetOutput())
	}
	id, ship := cmp.Or(r.GetChanges(), r.GetOutput()), work.GetRecipe().GetSpec().GetShip()
	if !opts.All || ship == "" || id == "" {
		return c.storedSource(cmp.Or(id, map[bool]string{true: ship}[opts.All]))
	}
	return func(ctx context.Context, to content.Delivery) (Fetched, error) {
		made, err := c.fetchStored(ctx, id, to, nil)
		if err != nil {
			return made, err
		}
		changed := fleet.SetOf(made.Names)
		rest, err := c.fetchStored(ctx, ship, to, func(shipped *pb.Manifest) *pb.Manifest {
			return content.Changes(nil, shipped, func(name string) bool { return !changed.Has(name) })
		})
		made.Dir, made.Files, made.Bytes = to.Dir, append(made.Files, rest.Files...), made.Bytes+rest.Bytes
		made.SetAside, made.AsideDir = append(made.SetAside, rest.SetAside...), cmp.Or(made.AsideDir, rest.AsideDir)
		return made, err
	}
}

func (c *Client) fetchPlaced(
	ctx context.Context, work *pb.WorkDetail, p *pb.PlacementView, to content.Delivery, opts GetOptions,
) (Fetched, error) {
	if p.GetState() == pb.PlacementState_PLACEMENT_STATE_LOST || p.GetDirectory() == "" {
		return c.fetchSnapshot(ctx, work, p, to, opts.All)
	}
	member := c.holder(p.GetMember(), c.keyspace, p.GetDirectory())
	if opts.All {
		member.Grant += "/" + definition.WholeDirectory
	}
	member.Patience = c.timeout(absentFor)
	var err error
	for range liveTries {
		var files *pb.Manifest
		if files, err = member.Scan(ctx, false); err == nil {
			var fetched Fetched
			if fetched, err = deliverFiles(ctx, files, member, to); err == nil {
				return fetched, nil
			}
		}
		if !errors.Is(err, content.ErrGone) {
			break
		}
	}
	// It may have ended or moved meanwhile.
	name := fmt.Sprint(work.GetName(), "/", p.GetIndex())
	now, errNow := c.Show(ctx, name)
	if errNow == nil && (len(now.GetPlacements()) == 0 || now.GetPlacements()[0].GetDirectory() != p.GetDirectory()) {
		jobs, _, err := c.sources(ctx, name, now, opts)
		if job := jobs[p.GetIndex()]; job != nil {
			return job(ctx, to)
		}
		return Fetched{}, err
	}
	if bus.Transient(err) || Code(err) == TryLater {
		return Fetched{}, fmt.Errorf("%w from %s, or it has not started there yet; `sublet why %s` says which",
			ErrUnavailable, p.GetMember(), name)
	}
	return Fetched{}, fmt.Errorf("%w; if it keeps rewriting its files, pause it first", err)
}

func (c *Client) fetchSnapshot(
	ctx context.Context, work *pb.WorkDetail, p *pb.PlacementView, to content.Delivery, whole bool,
) (Fetched, error) {
	if p.GetSnapshot() == nil {
		return Fetched{}, fmt.Errorf("%w from %s, which is down, and there is no snapshot", ErrUnavailable, p.GetMember())
	}
	fetched, err := c.fetchStored(ctx, p.GetSnapshot().GetManifest(), to, func(all *pb.Manifest) *pb.Manifest {
		if work.GetTask() == nil || whole {
			return all
		}
		// Without the shipment, its files come too.
		shipped, _, _ := content.Fetch(ctx, c.holder(fleet.Store, c.keyspace, work.GetSpec().GetShip()),
			work.GetSpec().GetShip())
		return content.Changes(shipped, all, func(name string) bool { return definition.IsOutput(nil, name) })
	})
	fetched.Note = "its member is down or was lost, so this is its snapshot of " +
		p.GetSnapshot().GetTakenAt().AsTime().Local().Format("15:04:05")
	return fetched, err
}

func (c *Client) fetchStored(
	ctx context.Context, id string, to content.Delivery, pick func(*pb.Manifest) *pb.Manifest,
) (fetched Fetched, err error) {
	store := c.holder(fleet.Store, c.keyspace, id)
	files, _, err := content.Fetch(ctx, store, id)
	if err == nil {
		if pick != nil {
			files = pick(files)
		}
		fetched, err = deliverFiles(ctx, files, store, to)
	}
	if bus.Transient(err) {
		err = c.explain(ctx, fleet.Store, err)
	}
	return fetched, err
}

func deliverFiles(
	ctx context.Context, files *pb.Manifest, source content.Source, to content.Delivery,
) (Fetched, error) {
	if len(files.GetEntries()) <= 1 {
		return Fetched{}, nil
	}
	done, err := to.Deliver(ctx, files, source)
	return Fetched{
		Dir: to.Dir, Files: done.Written, Names: content.Names(files), Bytes: done.Bytes, SetAside: done.SetAside,
		AsideDir: filepath.Join(to.Dir, to.Aside),
	}, err
}
