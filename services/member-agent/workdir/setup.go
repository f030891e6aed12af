//go:build linux

package workdir

import (
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	"cmp"
	"context"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/setups"
)

// shipmentWithin keeps a store that is away from holding up a restart, or a look at the disk.
const shipmentWithin = 2 * time.Second

// Setup returns what a job's setup has left on this member, or nil.
func (m *Member) Setup(ctx context.Context, j Job) (*setups.Result, error) {
	return m.setups.Find(j.Spec, func() (*pb.Manifest, error) { return m.shipment(ctx, j) })
}

// SetUpOnce returns once a subtask's setup has finished on this member. If it falls to this subtask, run is to run it
// in dir. Unless that is already going, run calls prepare first, which puts the shipped code there.
func (d *Dir) SetUpOnce(ctx context.Context, j Job, run reconcile.RunSetup) error {
	return d.Member.setups.Once(ctx, j.Spec,
		func() (*pb.Manifest, error) { return d.Member.shipment(ctx, j) },
		func(r *setups.Run) error {
			return run(r.Work, func(ctx context.Context) error {
				return failed("could not be given its files", prepareSetup(ctx, d, j, r))
			})
		},
		func() { d.Say("waits for its setup, which another subtask is running") })
}

func prepareSetup(ctx context.Context, d *Dir, j Job, r *setups.Run) error {
	d.Say(waitsForStore)
	shipped, err := d.Member.shipment(ctx, j)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	setups.Evict(d.Member.Setups(ctx))
	return r.Begin(shipped, func() error {
		owner, err := d.Member.TakeOver(j.Spec, r.Work)
		if err == nil {
			want := content.Over(shipped, nil, time.Now().UnixNano())
			files := Files{Manifest: want, From: d.Member.Store(j, j.Spec.GetShip(), 0)}
			_, err = d.fill(ctx, j, content.NewTree(r.Work), files, owner)
		}
		return err
	})
}

// Setups lists the member's setups, with the directories that need each.
func (m *Member) Setups(ctx context.Context) []setups.Kept {
	ctx, cancel := context.WithTimeout(ctx, shipmentWithin)
	defer cancel()
	return m.setups.List(func() (map[string][]string, bool) {
		users, sure := map[string][]string{}, true
		for _, found := range m.dirs.Range {
			d, _ := found.(*Dir)
			j := d.Job()
			if !j.Order.GetSubtask() {
				continue
			}
			made, err := m.Setup(ctx, j)
			unused := j.Record.GetFormat() == 0 && j.LastGuest == nil && j.Setup == nil
			sure = sure && err == nil && (j.Spec != nil || unused)
			dir := cmp.Or(made, &setups.Result{Dir: m.setups.DirFor(j.Spec)}).Dir
			users[dir] = append(users[dir], d.Name)
		}
		return users, sure
	})
}
