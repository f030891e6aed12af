package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

// files is what a working directory holds.
type files struct {
	state state
	// code is its shipment, and setUpFor the spec whose setup has run to its end in it.
	code, setUpFor string
	// halfUpdated says that newly shipped code is on its way in.
	halfUpdated bool
}

// directory is what is on a member's disk under one name.
type directory struct {
	files
	member *member
	name   string
	record *pb.DirectoryRecord
	dump   dump
	// staged is the shipment that has been fetched to be applied.
	staged string
	// torn is a rough copy, or one that a power cut has caught before it was durable.
	made, torn bool
	// source is the directory that a move has filled it from.
	source       *directory
	filledInBoot int
}

// dump is a live process on disk, and the state of its directory that it goes with.
type dump struct {
	description      *pb.Image
	at               state
	current, durable bool
}

func (d *dump) Describe() (*pb.Image, error) { return d.description, nil }
func (d *dump) Current() bool                { return d.current }
func (d *dump) MarkCurrent() error           { d.current = d.description != nil; return nil }
func (d *dump) Settle() error                { d.current, d.durable = false, false; return nil }
func (d *dump) Persist() error               { d.durable = d.current; return nil }
func (d *dump) Clear() error                 { *d = dump{}; return nil }

// kept is what the store has under a manifest.
type kept struct {
	files
	dump dump
}

// keep puts something into the store.
func (w *world) keep(k kept) string {
	id := manifest(len(w.kept))
	w.kept[id] = k
	return id
}

func (m *member) writable() error {
	if m.full > 0 {
		return reconcile.ErrNoRoom
	}
	return nil
}

// disk is the model of a reconcile.Store.
type disk struct {
	agent    *agent
	dir      *directory
	progress uint64
}

// after lets some time pass, and then waits for what the work needs.
func (s *disk) after(ctx context.Context, available func() bool) error {
	s.progress++
	return cmp.Or(s.agent.work(ctx), s.agent.until(ctx, available))
}

func (s *disk) ReadRecord() (*pb.DirectoryRecord, error) { return s.dir.record, nil }

func (s *disk) WriteRecord(record *pb.DirectoryRecord) error {
	if s.agent.full == 0 {
		s.dir.record = record
	}
	return s.agent.writable()
}

func (s *disk) Missing() bool { return !s.dir.made }

func (s *disk) Remove(context.Context) error {
	s.agent.checkRemoval(s.dir)
	s.agent.directories = slices.DeleteFunc(s.agent.directories, func(d *directory) bool { return d == s.dir })
	return nil
}

func (s *disk) CopyAhead(ctx context.Context, v reconcile.View, fits func() error) error {
	return cmp.Or(s.pull(ctx, v, false), fits())
}

func (s *disk) FollowDump(ctx context.Context, _ reconcile.View) {
	_ = s.agent.until(ctx, func() bool { return false }) // It lasts until then.
}

func (s *disk) Fill(ctx context.Context, v reconcile.View) error {
	from := v.Order.GetDirectory()
	if from.GetFromHolder() != nil {
		return s.pull(ctx, v, true)
	}
	stored := func() bool { return from.GetFromManifest()+from.GetCarriedOver() == "" || s.agent.connected() }
	if err := cmp.Or(s.after(ctx, stored), s.agent.writable()); err != nil {
		return err
	}
	d, store := s.dir, s.agent.kept
	d.files, d.dump, d.made, d.torn = store[from.GetFromManifest()].files, store[from.GetFromImage()].dump, true, false
	if last := from.GetCarriedOver(); last != "" {
		d.state = store[last].state
	}
	return d.dump.MarkCurrent()
}

func (s *disk) pull(ctx context.Context, v reconcile.View, final bool) error {
	var source *directory
	holder := v.Order.GetDirectory().GetFromHolder()
	err := s.after(ctx, func() bool {
		source = s.agent.byName[holder.GetMember()].serve(holder.GetDirectory(), s.agent.name, final)
		return source != nil && s.agent.connected()
	})
	if err = cmp.Or(err, s.agent.writable()); err != nil {
		return err
	}
	d := s.dir
	d.files, d.source, d.made, d.torn, d.dump = source.files, source, true, !final || source.torn, dump{}
	if d.filledInBoot = s.agent.boots; !v.Order.GetNoDump() && (!final || source.dump.current) {
		d.dump = dump{description: source.dump.description, at: source.dump.at, current: final}
	}
	return nil
}

// serve returns a directory that this reader may copy now, or nil.
func (m *member) serve(name, reader string, final bool) *directory {
	if !m.connected() || m.agent.real.Get(name).Order().GetReader() != reader {
		return nil
	}
	v := m.agent.real.Get(name).View()
	if f := v.Facts; !f.Filled || f.DumpDue || final && (f.Alive || v.Order.GetGoal() != pb.Goal_GOAL_STOP) {
		return nil
	}
	return m.directory(name)
}

func (s *disk) Persist() error {
	return cmp.Or(s.agent.work(context.Background()), s.dir.dump.Persist())
}

func (s *disk) Stage(ctx context.Context, v reconcile.View) error {
	err := cmp.Or(s.after(ctx, s.agent.connected), s.agent.writable())
	if err == nil {
		s.dir.staged = v.Spec.GetShip()
	}
	return err
}

func (s *disk) Apply(ctx context.Context) ([]string, error) {
	s.dir.halfUpdated = true
	if err := cmp.Or(s.agent.work(context.WithoutCancel(ctx)), s.agent.writable()); err != nil {
		return nil, err
	}
	s.dir.code, s.dir.setUpFor, s.dir.halfUpdated = s.dir.staged, "", false
	return nil, nil
}

func (s *disk) Unstage() error {
	s.dir.staged = ""
	return nil
}

// setupFolder is where a task's setup runs.
func setupFolder(spec *pb.Spec) string { return fmt.Sprint("setups/", spec.GetSetup(), spec.GetShip()) }

func (s *disk) SetUpOnce(ctx context.Context, v reconcile.View, run reconcile.RunSetup) error {
	a, folder := s.agent, setupFolder(v.Spec)
	if err := a.until(ctx, func() bool { return !a.settingUp.Has(folder) }); err != nil || a.setups.Has(folder) {
		return err
	}
	a.settingUp.Add(folder)
	defer delete(a.settingUp, folder)
	return run(folder, func(ctx context.Context) error { return cmp.Or(s.after(ctx, a.connected), a.writable()) })
}

func (s *disk) Snapshot(
	ctx context.Context, v reconcile.View, live bool, hold reconcile.HoldStill,
) (*pb.Snapshot, error) {
	if err := s.agent.work(ctx); err != nil || !s.agent.connected() {
		return nil, cmp.Or(err, errors.New("the store is out of reach"))
	}
	release, err := hold()
	if err != nil {
		return nil, err
	}
	taken := kept{s.dir.files, dump{description: s.dir.dump.description, at: s.dir.dump.at}}
	if err := release(); err != nil {
		return nil, err
	}
	snapshot := &pb.Snapshot{Manifest: s.agent.keep(taken), Attempt: v.Order.GetAttempt(), Shipped: v.Shipped()}
	if live {
		snapshot.Image = snapshot.GetManifest()
	}
	return snapshot, nil
}

func (s *disk) Collect(ctx context.Context, v reconcile.View, outcome *pb.Outcome) (string, error) {
	// After a restart, an agent that was told to stop has had no need of the spec until now.
	spec, err := s.agent.Spec(ctx, v.Order)
	if err = cmp.Or(err, s.after(ctx, s.agent.connected)); err != nil {
		return "", err
	}
	addLines(outcome, spec)
	// Only a retry, or a group that starts again, has a use for a subtask's files.
	mayRepeat := !outcome.GetSucceeded() || v.Order.GetRendezvous() != nil
	if spec.GetBatch().GetStage() == fleet.WorkStage && outcome.GetExited() && mayRepeat {
		outcome.Output = s.agent.keep(kept{files: s.dir.files})
	}
	return "", nil
}

func (s *disk) Describe(_ reconcile.View, report *pb.Report) { report.Progress = s.progress }

// A simulated guest finishes every file that it writes, so there is nothing to take back.

func (*disk) BeforeStart(context.Context, reconcile.View) error                { return nil }
func (*disk) BeforeStop(context.Context, reconcile.View)                       {}
func (*disk) Rewind(context.Context, reconcile.View) (*pb.Interruption, error) { return nil, nil }
func (*disk) Repeats() bool                                                    { return false }
func (*disk) LastWritten() time.Time                                           { return time.Time{} }
func (*disk) Tidy(reconcile.View)                                              {}
func (*disk) Close()                                                           {}
