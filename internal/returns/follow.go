package returns

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A program that submits a job may write its inputs only once it knows the job's id, as submitit does. So a held task
// is released when its submitter has been gone, and its folder has been left alone, for stillFor.
const stillFor, stillWithin = time.Second, 20 * time.Second

// follower carries out one order.
type follower struct {
	*Order
	server *server
	client *client.Client
	output func(context.Context) (more bool, err error)
	// since is when it began, and submitterSeen when it last found that process.
	since, submitterSeen time.Time
	failures             int
	// changed says that the order has to be saved.
	changed bool
}

func (f *follower) look(ctx context.Context) (done bool, err error) {
	work, err := f.client.Show(ctx, f.Name)
	if client.Code(err) == client.NotFound || err == nil && work.GetProgram().GetSerial() != f.Serial {
		return true, nil
	} else if err != nil {
		return false, err
	}
	t := work.GetTask()
	if t.GetHeld() && !fleet.Ended(t) {
		return false, f.release(ctx, work)
	}
	// Nobody wants files in a directory that they have removed.
	if _, err := os.Stat(f.Dir); errors.Is(err, fs.ErrNotExist) {
		return true, nil
	}
	subtasks := t.GetSubtasks()
	ended := fleet.In(subtasks, fleet.SubSucceed).With(subtasks.GetFailed()).With(subtasks.GetCanceled())
	// A rank that has succeeded may yet start again with its group.
	if work.GetProgram().GetLockstep() && !fleet.Ended(t) {
		ended = nil
	}
	for _, p := range work.GetPlacements() {
		// One that was cancelled has a placement until its files have been collected.
		if !fleet.Ended(t) {
			ended = ended.Without(fleet.One(p.GetIndex()))
		}
	}
	// What has been retried since it came back is to come back again.
	f.Back = f.Back.Without(f.Back.Without(ended))
	// A subtask ends only once its output is stored, so this reads all of it.
	if err := f.copyOutput(ctx, work); err != nil {
		return false, err
	}
	if err := f.bringBack(ctx, work, ended.Without(f.Back)); err != nil || !fleet.Ended(t) {
		return false, err
	}
	if problem := t.GetError(); problem.GetUnrunnable() && t.GetStartedAt() == nil && len(ended) > 0 {
		err = f.remark(ended[0], "", "%s", problem.GetText())
	}
	f.client.NoteFetched(ctx, work)
	return true, err
}

func (f *follower) copyOutput(ctx context.Context, work *pb.WorkDetail) (err error) {
	if work.GetTask().GetStartedAt() == nil {
		return nil
	}
	for _, p := range work.GetPlacements() {
		if p.GetState() == pb.PlacementState_PLACEMENT_STATE_RUNNING {
			err = cmp.Or(err, f.begin(p.GetIndex(), p.GetMember()))
		}
	}
	if f.output == nil {
		f.output = f.client.LogPages(work, nil, f.take)
	}
	for more := true; more && err == nil; {
		more, err = f.output(ctx)
	}
	if err != nil {
		// The reader has counted the piece that could not be written.
		f.output = nil
	} else if fleet.Ended(work.GetTask()) {
		// Only a reader that knows of the end gives up on gaps.
		err = f.client.Logs(ctx, f.Name, client.LogOptions{}, f.take)
	}
	return err
}

func (f *follower) bringBack(ctx context.Context, work *pb.WorkDetail, indexes fleet.Ranges) error {
	if len(indexes) == 0 {
		return nil
	}
	results, err := f.client.Results(ctx, f.Name)
	if err != nil {
		return err
	}
	var logs []string
	for _, r := range results {
		if index := r.GetIndex(); indexes.Has(index) {
			if err := f.deliver(ctx, work, r); err != nil {
				return errors.Join(err, f.noteLogs(logs))
			}
			f.Back, f.changed = f.Back.With(fleet.One(index)), true
			logs = append(logs, f.Logs.within(f.Dir, index, r.GetMember())...)
		}
	}
	if err := f.noteLogs(logs); err != nil {
		return err
	}
	f.Back, f.changed = f.Back.With(indexes), true
	maps.DeleteFunc(f.Written, func(index uint32, _ map[string]uint64) bool { return indexes.Has(index) })
	return nil
}

// noteLogs lets the jobs that have waited for this one read its logs, like its other files.
func (f *follower) noteLogs(names []string) error {
	if f.Apart {
		return nil
	}
	f.server.moving.Lock()
	defer f.server.moving.Unlock()
	return f.server.noteMade(f.Dir, names)
}

func (f *follower) deliver(ctx context.Context, work *pb.WorkDetail, r *pb.Result) error {
	index, member := r.GetIndex(), r.GetMember()
	if member == "" {
		return nil
	}
	err := f.begin(index, member)
	if failed := r.GetState() != fleet.SubSucceed; failed && !strings.HasPrefix(r.GetDetail(), "exited with") {
		err = cmp.Or(err, f.remark(index, member, "on %s, %s %s", member, f.Name, r.GetDetail()))
	}
	if err != nil {
		return err
	}
	if f.Apart {
		dir := filepath.Join(f.Dir, client.OutDir(f.Name))
		fetched, err := f.client.Get(ctx, fmt.Sprint(f.Name, "/", index), dir, client.GetOptions{})
		if err == nil && len(fetched) > 0 && len(fetched[0].SetAside) > 0 {
			err = f.remark(index, member, "%s", cli.SetAside(fetched[0]))
		}
		return err
	}
	f.server.moving.Lock()
	defer f.server.moving.Unlock()
	back, err := f.client.BringBackResult(ctx, work, r, f.Dir)
	if err == nil && len(back.SetAside) > 0 {
		err = f.remark(index, member, "%s", cli.SetAside(back))
	}
	return cmp.Or(err, f.server.noteMade(f.Dir, back.Files))
}

// release adds to what was shipped at submission the files that could not have been there yet.
func (f *follower) release(ctx context.Context, work *pb.WorkDetail) error {
	waits := slices.ContainsFunc(f.After, func(name string) bool { return f.server.Get(f.Keyspace, name) != nil })
	if waits || len(work.GetTask().GetAfter()) > 0 || !f.still() {
		return nil
	}
	f.server.moving.Lock()
	made := f.server.Made(f.Dir)
	shipment, err := f.client.Ship(ctx, f.Dir, client.ShipOptions{
		Layers: work.GetSpec().GetLayers(), Also: append(made, f.Folder),
		Over: work.GetRecipe().GetSpec().GetShip(), Only: f.comesLate(made),
	})
	f.server.moving.Unlock()
	if err == nil {
		code := &pb.Code{Ship: shipment.Manifest, ShipDigest: shipment.Digest, Revision: work.GetProgram().GetRevision()}
		_, err = f.client.Modify(ctx, f.Name, &pb.Modification{Release: true, Code: code})
	} else if f.failures+1 >= triesBeforeTrouble && !errors.Is(err, client.ErrUnavailable) {
		// To run it on older files could give a wrong result.
		if pending := work.GetTask().GetSubtasks().GetPending(); len(pending) > 0 {
			// A log that cannot be written is no reason to keep the task.
			_ = f.remark(pending[0], "", "%s is cancelled, as %s cannot be shipped: %v", f.Name, f.Dir, err)
		}
		_, err = f.client.Cancel(ctx, f.Name)
	}
	return err
}

// comesLate picks new folders and the files that jobs have made, if this one has waited for any, and the pickles that
// submitit names after its id. Any other change may be meant for the next job.
func (f *follower) comesLate(made []string) func(name string) bool {
	awaited := fleet.Set{}
	if len(f.After) > 0 {
		for _, name := range made {
			awaited.Add(name)
		}
	}
	pickle := regexp.MustCompile(fmt.Sprintf(`(^|/)%d(_\d+)?_submitted\.pkl$`, f.Logs.Job))
	return func(name string) bool {
		if named := awaited.Has(name) || pickle.MatchString(name); named || len(f.After) == 0 {
			return named
		}
		info, err := os.Lstat(filepath.Join(f.Dir, name))
		return err == nil && info.IsDir()
	}
}

func (f *follower) still() bool {
	if f.submitterSeen.IsZero() || f.Submitter != 0 && syscall.Kill(f.Submitter, 0) == nil {
		f.submitterSeen = time.Now()
	}
	info, err := os.Stat(filepath.Join(f.Dir, f.Folder))
	touched := f.Folder != "" && err == nil && time.Since(info.ModTime()).Abs() < stillFor
	return !touched && time.Since(f.submitterSeen) > stillFor || time.Since(f.since) > stillWithin
}
