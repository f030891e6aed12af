//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/sublet/sublet/internal/core/fleet"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/tracing"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/logs"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/reach"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/sandbox"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

const shutDown = "was stopped, as its member was shut down"

var errNoOwner = errors.New("a machine is not lent unless its owner can reclaim it")

// agent ties a member's parts together, and is the reconcile.Host of a real machine.
type agent struct {
	Config
	*leader
	name string
	// Chunks have a connection of their own, so that a beat never waits behind one.
	control, chunks *nats.Conn

	member     *reconcile.Member
	runtime    *runtime.Machine
	supervisor *supervisor.Client
	files      *workdir.Member
	disk       disk.Meter
	owner      *owner.Server
	enforcer   *enforce.Enforcer
	logs       *logs.Shipper
	trimmer    *proc.Trimmer
	instance   instance
	beats      beats
	driver     driverCheck

	running sync.WaitGroup
	// speed waits for the cores to have been measured.
	speed func() *pb.SpeedRecord
	// uses is from the last sample, and nil before the first.
	uses atomic.Pointer[map[proc.Tag]*pb.GuestUse]
	// expel ends the agent.
	expel context.CancelCauseFunc
}

// Run lends the member until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	a := &agent{Config: cfg, name: cfg.Identity.Name}
	a.beats.atOnce, a.beats.inTurn, a.beats.leased = wake.New(), wake.New(), wake.New()
	lock, err := home.Lock(cfg.Dir, "agent")
	if errors.Is(err, home.ErrLocked) {
		return fmt.Errorf("member %s already has an agent on this machine; give this one another --name", a.name)
	}
	if err != nil {
		return err
	}
	defer lock.Close()
	record := &pb.MemberRecord{}
	if err := a.findInstance(); err != nil {
		return err
	}
	if err := a.readRecord(a.memberFile(), record); err != nil {
		return err
	}
	a.speed = sync.OnceValue(a.findSpeed)
	go a.speed()
	defer a.speed()
	ctx, a.expel = context.WithCancelCause(ctx)
	defer a.expel(nil)
	if a.control, err = bus.ConnectService(cfg.Identity, cfg.Log); err != nil {
		return err
	}
	defer a.control.Close()
	a.chunks, err = bus.Connect(cfg.Identity, nats.RetryOnFailedConnect(true), nats.ErrorHandler(a.busError))
	if err != nil {
		return err
	}
	defer a.chunks.Close()
	bus.Follow(a.chunks, a.control)
	a.trimmer = proc.NewTrimmer()
	defer a.trimmer.Stop()
	if err := a.assemble(ctx, record.GetNewest()); err != nil {
		return err
	}
	return a.lend(ctx)
}

// busError acts only on the bus's own word that the key is revoked. A refusal to connect might have another cause, and
// costs no guest its run.
func (a *agent) busError(_ *nats.Conn, _ *nats.Subscription, err error) {
	if errors.Is(err, nats.ErrAuthRevoked) {
		a.expel(fmt.Errorf("%w: %s has been revoked", ErrExpelled, a.name))
	}
}

// assemble finds out what the machine can do, and makes the agent's parts. None of them runs yet.
func (a *agent) assemble(ctx context.Context, newest *pb.Mark) (err error) {
	for _, folder := range []string{disk.Directories, disk.Homes} {
		if err := os.MkdirAll(filepath.Join(a.Dir, folder), 0o700); err != nil {
			return err
		}
	}
	// A sandbox shows each directory at its real path.
	if a.Dir, err = filepath.EvalSymlinks(a.Dir); err != nil {
		return err
	}
	users := &runtime.Users{Dir: a.Dir, Private: a.Private, Owner: a.Owner, Login: a.Login, Log: a.Log}
	users.UnixAccounts = a.UnixAccounts
	if err := users.Probe(ctx,
		sandbox.Open{Shares: a.Shares, Ports: a.SharedPorts, AllPorts: a.SharesAllPorts}); err != nil {
		return err
	}
	a.leader = newLeader(a.control, a.name)
	a.supervisor = &supervisor.Client{
		Dir: supervisorDir(a.Dir), Command: a.SupervisorCommand, Changed: a.runsChanged,
		UserNamespace: users.Confinement.GetNamespaces() && os.Geteuid() != 0,
	}
	if err := a.openLending(ctx, users.LoginUID); err != nil {
		return err
	}
	a.runtime = &runtime.Machine{
		PortRange: fleet.GuestPorts(a.PortRange),
		Name:      a.name, CPUs: a.CPUs, Users: users, Supervisor: a.supervisor, Enforcer: a.enforcer, Leader: a.leader,
		CRIU:        criu.Probe(ctx, users.Confinement, users.OwnerPrivilege(), a.Release),
		Incarnation: func() string { return a.member.Applied().GetIncarnation() },
	}
	tracer := tracing.NewTracer(a.control, a.name, "sublet-agent-"+a.name, a.name)
	a.files = workdir.New(workdir.Config{
		Name: a.name, Dir: a.Dir, Control: a.control, Chunks: a.chunks, Tracer: tracer, Log: a.Log, Disk: &a.disk,
		Spec: a.Spec, Admits: a.admits, DumpKey: a.dumpKey, TakeOver: users.TakeOver, SeenAt: a.runtime.SeenAt,
		Restores: func() bool { return a.runtime.CRIU.Facts().GetOwners() },
	})
	a.disk.Config = disk.Config{
		Dir: a.Dir, Supervisor: a.supervisor, Finder: &a.runtime.Finder, Homes: users, Log: a.Log,
		Spare: a.enforcer.Shortages.SpareDisk, Relieve: a.enforcer.Shortages.RelieveDisk,
		Directories: a.describeDirectories,
		Limit:       func() uint64 { return a.owner.Standing().DiskBytes }, Setups: a.files.Setups,
		Layers: a.runtime.DescribeLayers, LayerBytes: func() (uint64, uint64) { return a.runtime.Layers.Cache.Bytes() },
	}
	if err := a.openLayers(); err != nil {
		return err
	}
	a.logs = logs.New(logs.Config{
		Conn: a.control, Supervisor: a.supervisor, Needs: func(run *pb.Run) bool { return a.member.Needs(run) },
		Forgotten: func(runs []*pb.Run) { a.owner.Record(a.stays(runs)...) },
	})
	a.member = reconcile.NewMember(a.host(tracer), newest)
	return nil
}

// lend serves until ctx ends, and then stops the guests if they are not to outlive the agent.
func (a *agent) lend(ctx context.Context) error {
	// These are needed after ctx has ended, to stop guests and to wake those that are parked.
	keeping, release := context.WithCancel(context.WithoutCancel(ctx))
	var kept sync.WaitGroup
	defer a.runtime.Layers.Cache.Close()
	defer kept.Wait()
	defer release()
	kept.Go(func() { a.supervisor.Keep(keeping) })
	kept.Go(func() { a.enforcer.Run(keeping) })
	kept.Go(func() { a.runtime.KeepLayers(keeping) })
	kept.Go(func() { a.runtime.TryCRIU(keeping) })
	kept.Go(func() {
		if err := a.owner.Run(keeping); err != nil {
			a.expel(fmt.Errorf("%w: %w", errNoOwner, err))
		}
	})
	err, cause := a.serve(ctx), context.Cause(ctx)
	if errors.Is(cause, ErrExpelled) || errors.Is(cause, errNoOwner) {
		err = cause
	} else if errors.Is(cause, errCopy) {
		err = a.refuseCopy("")
	}
	ousted := errors.Is(err, ErrExpelled) || errors.Is(err, errCopy)
	if a.StopGuests && !ousted {
		a.member.DumpAll(keeping, shutDown)
	}
	if a.StopGuests || ousted {
		// The leader starts them again when the member is back. A supervisor that cannot be started has none.
		_ = a.supervisor.StopAll(keeping, shutDown, a.member.Unfed)
	}
	if a.isAccepted() {
		a.logs.Finish()
	}
	return err
}

func (a *agent) serve(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	sub, err := a.control.Subscribe(bus.Assign(a.name), func(msg *nats.Msg) {
		if assignment := (&pb.Assignment{}); bus.DecodeCompact(msg.Header, msg.Data, assignment) == nil {
			a.member.Push(assignment)
		}
	})
	if err != nil {
		return err
	}
	prompts, err := bus.HearQuietly(a.control, a.name, a.prompted)
	if err != nil {
		return err
	}
	// The shipper still needs this after ctx has ended.
	if _, err := a.control.Subscribe(bus.StoredLogs(a.name), a.logs.NoteStored); err != nil {
		return err
	}
	guests := reach.Config{Machine: a.runtime, Member: a.member, Admits: a.admits}
	group.Go(a.onceAccepted(ctx, func() error { return remote.Serve(ctx, a.chunks, a.name, a.serveChunks) }))
	group.Go(a.onceAccepted(ctx, func() error { return reach.Serve(ctx, a.chunks, guests, a.Log) }))
	group.Go(a.onceAccepted(ctx, func() error { return a.owner.Hear(ctx, a.control, a.Owner) }))
	group.Go(a.onceAccepted(ctx, func() error { a.logs.Run(ctx); return nil }))
	group.Go(func() error { return a.keepSampling(ctx) })
	for _, loop := range []func(context.Context){a.member.Run, a.keepBeating, a.disk.Run} {
		group.Go(func() error { loop(ctx); return nil })
	}
	err = errors.Join(group.Wait(), sub.Unsubscribe(), prompts.Unsubscribe())
	a.running.Wait()
	return err
}

// supervisorDir has the name that members' directories have always had for it.
func supervisorDir(memberDir string) string { return filepath.Join(memberDir, "keeper") }

func (a *agent) memberFile() string { return filepath.Join(a.Dir, "member.json") }

func (a *agent) runsChanged(directories []string, connection bool) {
	a.trimmer.Postpone()
	a.logs.Wake()
	a.enforcer.RunsChanged()
	a.member.RunsChanged(directories, connection)
}
