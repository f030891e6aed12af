//go:build linux

package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/tracing"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/rewind"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// host gives reconcilers this machine.
func (a *agent) host(tracer trace.Tracer) reconcile.Host {
	return reconcile.Host{
		Name: a.name, BootID: proc.BootID(), OwnerName: a.Owner, OwnerPrivilege: a.runtime.Users.OwnerPrivilege(),
		Scheduler: a, Fleet: a, Disk: a, Supervisor: a.supervisor, Owner: a.enforcer,
		Open: func(r *reconcile.Reconciler) (reconcile.Runtime, reconcile.Store, reconcile.Dumps) {
			guest := a.runtime.Open(r, a.files)
			return guest, &store{Dir: guest.Dir, Tracker: rewind.New(guest.Dir), agent: a, guest: guest}, guest.Dir.Dump
		},
		Restores: func() bool { return a.runtime.CRIU.Facts().GetOthers() },
		Removed:  a.logs.Wake, Passing: bus.Transient, Within: tracing.Within, Log: a.Log,
		DiskFull: func(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) },
		Span: func(ctx context.Context, name string, order *pb.Order) (context.Context, reconcile.EndSpan) {
			return tracing.Start(ctx, tracer, name, attribute.String("program", order.GetName()))
		},
	}
}

func (*agent) Now() time.Duration { return proc.Now() }

func (*agent) Wall() time.Time { return time.Now() }

func (*agent) Wait(ctx context.Context, signal wake.Signal, most time.Duration) bool {
	select {
	case <-signal:
	case <-time.After(most):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func (a *agent) Go(do func()) { a.running.Go(do) }

func (a *agent) AwaitOutput(ctx context.Context, directory string) { a.logs.Await(ctx, directory) }

func (a *agent) Directories() ([]string, error) {
	return fs.Glob(os.DirFS(filepath.Join(a.Dir, disk.Directories)), "*")
}

func (a *agent) RecordNewest(newest *pb.Mark) error {
	return home.WriteRecord(a.memberFile(), &pb.MemberRecord{Format: home.Format, Newest: newest})
}

func (a *agent) BelowFloor() bool { return a.disk.BelowFloor() }
