//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/rewind"
	"github.com/sublet/sublet/services/member-agent/runtime"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/upload"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

// store is the reconcile.Store of a real directory. Most of it is the directory itself, and the tracker of its writes.
type store struct {
	*workdir.Dir
	*rewind.Tracker
	agent *agent
	guest *runtime.Guest
	// mirroredFor is the attempt for which a rank has been given rank 0's files.
	mirroredFor uint32
}

func (s *store) recordFile() string { return filepath.Join(s.Path, "directory.json") }

func (s *store) ReadRecord() (*pb.DirectoryRecord, error) {
	record := &pb.DirectoryRecord{}
	return record, s.agent.readRecord(s.recordFile(), record)
}

func (s *store) WriteRecord(record *pb.DirectoryRecord) error {
	record.Format = home.Format
	return errors.Join(os.MkdirAll(s.Path, 0o700), home.WriteRecord(s.recordFile(), record))
}

func (s *store) Missing() bool {
	_, err := os.Lstat(s.Work)
	return errors.Is(err, fs.ErrNotExist)
}

// Remove deletes the record first.
func (s *store) Remove(ctx context.Context) error {
	s.Close()
	if err := os.RemoveAll(s.recordFile()); err != nil {
		return err
	}
	return s.Dir.Remove(ctx)
}

// CopyAhead and Fill leave a move's target ready to start, so that its layers are not fetched in the gap.
func (s *store) CopyAhead(ctx context.Context, v reconcile.View, fits func() error) error {
	if _, err := s.guest.AwaitLayers(ctx, v); err != nil {
		return err
	}
	return s.Dir.CopyAhead(ctx, v, fits)
}

func (s *store) Fill(ctx context.Context, v reconcile.View) error {
	if v.Order.GetGoal() == pb.Goal_GOAL_RECEIVE {
		if _, err := s.guest.AwaitLayers(ctx, v); err != nil {
			return err
		}
	}
	return s.Dir.Fill(ctx, v)
}

func (s *store) BeforeStart(ctx context.Context, v reconcile.View) error {
	attempt := v.Order.GetAttempt()
	if s.mirroredFor != attempt {
		if err := s.TakeCheckpoint(ctx, v); err != nil {
			return err
		}
		s.mirroredFor = attempt
	}
	if err := s.CutLogsWithoutDump(v); err != nil {
		return err
	}
	s.Watch(ctx, v, s.clock(attempt))
	return nil
}

// clock tells how long the process of an attempt has run.
func (s *store) clock(attempt uint32) func() time.Duration {
	return func() time.Duration {
		if run := s.Job().LastGuest; run.GetLaunch().GetAttempt() >= attempt {
			return reconcile.Age(run, proc.Now())
		}
		return 0
	}
}

func (s *store) Rewind(ctx context.Context, v reconcile.View) (*pb.Interruption, error) {
	interruption, err := s.Tracker.Rewind(ctx, v)
	// One that is to be tried again still needs the history of writes.
	if ctx.Err() == nil && !errors.Is(err, reconcile.ErrAgain) {
		s.Close()
	}
	return interruption, err
}

func (s *store) LastWritten() (last time.Time) {
	_ = filepath.WalkDir(s.Work, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil && info.ModTime().After(last) {
				last = info.ModTime()
			}
		}
		return nil // What cannot be read is left out.
	})
	return last
}

func (s *store) Snapshot(
	ctx context.Context, v reconcile.View, live bool, hold reconcile.HoldStill,
) (*pb.Snapshot, error) {
	// The reconciler does nothing else meanwhile, and it alone ends a subtask that is out of time.
	ctx, cancel := context.WithTimeout(ctx, v.TimeLeft)
	defer cancel()
	if live {
		return upload.ProcessSnapshot(ctx, s.Dir, s.Tracker, v, hold)
	}
	return upload.Snapshot(ctx, s.Dir, s.Tracker, v, hold)
}

func (s *store) Collect(ctx context.Context, v reconcile.View, end *pb.Outcome) (note string, err error) {
	return upload.Collect(ctx, s.Dir, v, end)
}

func (s *store) Tidy(v reconcile.View) {
	if s.Adopt(v, s.clock(v.LastGuest.GetLaunch().GetAttempt())); !v.Current {
		return
	}
	if v.Facts.Alive && v.Guest != nil && v.Guest.GetStopAt() == 0 {
		s.KeepMarks(context.Background())
	}
	// A move's source is left alone, since its directory is about to go anyway.
	if v.Order.GetMove() == "" && (!v.Facts.Alive || v.Guest != nil && v.Guest.GetStopAt() == 0) {
		s.DropCopies()
	}
	// The next start of a guest that has given way would not find its temporary files anyway.
	if v.Evicted() && v.LastGuest != nil && len(v.Alive) == 0 && v.Kept == nil {
		_ = content.RemoveAll(runtime.TmpDir(s.Path, reconcile.KeyOf(v.LastGuest))) // The next look tries again.
	}
}

func (s *store) Describe(v reconcile.View, report *pb.Report) {
	if report.Progress, report.ReceivedBytes = s.Progress(), s.Received(); v.Facts.Alive {
		report.AtRisk = s.AtRisk(v)
	}
}

// describeDirectories tells the meter whose each directory is, and what could be done to free it.
func (a *agent) describeDirectories() (all []disk.Directory, known bool) {
	known = a.member.Applied() != nil
	for _, r := range a.member.All() {
		v := r.View()
		d := disk.Directory{
			Name: r.Name, Use: runtime.GuestOf(r).Dir.Use, Needs: v.Spec.GetNeeds(), UsesHome: r.Busy(),
			User:     cmp.Or(v.User, v.Record.GetUser(), cmp.Or(v.LastGuest, v.Setup).GetLaunch().GetAllowance().GetUser()),
			Released: v.Order == nil && v.Facts.Released,
		}
		if v.Order == nil && !v.Facts.Alive && v.Record.GetOrphanedAt() != 0 {
			d.Release = r.ReleaseOrphan
		}
		all = append(all, d)
	}
	return all, known
}
