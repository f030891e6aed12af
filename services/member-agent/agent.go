//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content/remote"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/tracing"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/disk"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/criu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
	"github.com/sublet/sublet/services/member-agent/runtime/supervisor"
	"github.com/sublet/sublet/services/member-agent/workdir"
)

const ballastBytes = 8 << 20

var errNoDesk = errors.New("a machine is not lent unless its owner can reclaim it")

type agent struct {
	Config
	name string
	// Chunks have a connection of their own, so that a beat never waits behind one.
	control, chunks                      *nats.Conn
	tracer                               trace.Tracer
	keeper                               *supervisor.Client
	desk                                 *owner.Server
	warden                               *enforce.Enforcer
	shipper                              *shipper
	finder                               proc.Finder
	disk                                 disk.Meter
	files                                *workdir.Member
	trimmer                              *proc.Trimmer
	bootID                               string
	instance                             instance
	specs                                *lru.Cache[string, *pb.Spec]
	visitors                             *lru.Cache[[2]string, time.Time]
	beatNow, beatInTurn, known, applyNow wake.Signal
	running                              sync.WaitGroup

	// These are settled before anything runs. ownersOwn is nil if the owner's work is confined too.
	facts       *pb.Facts
	confinement *pb.Confinement
	ownersOwn   *tenant
	support     *criu.Support
	loginUID    uint32
	// expel ends the agent.
	expel   context.CancelCauseFunc
	beatDue atomic.Bool

	// housing is held while a user is given a uid and a HOME.
	housing sync.Mutex
	// waking is held from the look at a parked guest's room until its stop has begun.
	waking sync.Mutex
	// launching is held from the choice of ports until the keeper has the run that shows them as taken.
	launching sync.Mutex
	// newest belongs to the goroutine that applies assignments.
	newest  *pb.Mark
	lineage lineage
	// reachedFrom belongs to the one that beats.
	reachedFrom string

	beats     atomic.Uint64
	repeating sync.Mutex
	repeater  reconcile.Repeater

	mu      sync.Mutex
	offered *pb.Assignment
	applied *pb.Mark
	workers map[string]*worker
	lease   reconcile.Lease
}

// Run lends the member until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	a := &agent{Config: cfg, name: cfg.Identity.Name, bootID: proc.BootID(), beatNow: wake.New(), beatInTurn: wake.New(), known: wake.New(), applyNow: wake.New(), workers: map[string]*worker{}}
	lock, err := home.Lock(cfg.Dir, "agent")
	if errors.Is(err, home.ErrLocked) {
		return fmt.Errorf("member %s already has an agent on this machine; give this one another --name", a.name)
	}
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := a.findInstance(); err != nil {
		return err
	}
	if err := a.open(ctx); err != nil {
		return err
	}
	ctx, a.expel = context.WithCancelCause(ctx)
	defer a.expel(nil)
	if a.control, err = bus.ConnectService(cfg.Identity, cfg.Log); err != nil {
		return err
	}
	defer a.control.Close()
	if a.chunks, err = bus.Connect(cfg.Identity, nats.RetryOnFailedConnect(true), nats.ErrorHandler(a.busError)); err != nil {
		return err
	}
	defer a.chunks.Close()
	bus.Follow(a.chunks, a.control)
	a.tracer = tracing.NewTracer(a.control, a.name, "sublet-agent-"+a.name, a.name)
	a.keeper = &supervisor.Client{Dir: keeperDir(cfg.Dir), Command: cfg.KeeperCommand, Changed: a.runsChanged}
	a.keeper.UserNamespace = a.confinement.GetNamespaces() && os.Geteuid() != 0
	a.shipper, a.trimmer = newShipper(a), proc.NewTrimmer(ballastBytes)
	defer a.trimmer.Stop()
	if err := a.openLending(ctx); err != nil {
		return err
	}

	a.openFiles()
	// These are needed after ctx has ended, to stop guests and to wake those that are parked.
	keeping, release := context.WithCancel(context.WithoutCancel(ctx))
	var kept sync.WaitGroup
	defer kept.Wait()
	defer release()
	kept.Go(func() { a.keeper.Keep(keeping) })
	kept.Go(func() { a.warden.Run(keeping) })
	kept.Go(func() {
		if err := a.desk.Run(keeping); err != nil {
			a.expel(fmt.Errorf("%w: %w", errNoDesk, err))
		}
	})
	err = a.serve(ctx)
	if cause := context.Cause(ctx); errors.Is(cause, ErrExpelled) || errors.Is(cause, errNoDesk) {
		err = cause
	}
	ousted := errors.Is(err, ErrExpelled)
	if errors.Is(context.Cause(ctx), errCopy) {
		err, ousted = a.refuseCopy(""), true
	}
	if cfg.StopGuests && !ousted {
		a.shelveGuests(keeping)
	}
	if cfg.StopGuests || ousted {
		a.stopGuests()
	}
	if a.isAccepted() {
		a.shipper.finish()
	}
	return err
}

// busError acts only on the bus's own word that the key is revoked. A refusal to connect might have another cause, and costs no guest its run.
func (a *agent) busError(_ *nats.Conn, _ *nats.Subscription, err error) {
	if errors.Is(err, nats.ErrAuthRevoked) {
		a.expel(fmt.Errorf("%w: %s has been revoked", ErrExpelled, a.name))
	}
}

func (a *agent) open(ctx context.Context) (err error) {
	if err := errors.Join(os.MkdirAll(a.directories(), 0o700), os.MkdirAll(a.homes(), 0o700)); err != nil {
		return err
	}
	// A sandbox shows each directory at its real path.
	if a.Dir, err = filepath.EvalSymlinks(a.Dir); err != nil {
		return err
	}
	if err := a.findConfinement(ctx); err != nil {
		return err
	}
	a.facts, a.support = a.findFacts(), criu.Probe(ctx, a.confinement, a.ownersOwn.privilege())
	if a.specs, err = lru.New[string, *pb.Spec](2 * fleet.MaxPerMember); err != nil {
		return err
	}
	if a.visitors, err = lru.New[[2]string, time.Time](rememberedVisitors); err != nil {
		return err
	}
	record := &pb.MemberRecord{}
	err = a.readRecord(a.memberFile(), record)
	a.newest, a.lineage.obeyed = record.GetNewest(), record.GetNewest().GetIncarnation()
	return err
}

func (a *agent) serve(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	sub, err := a.control.Subscribe(bus.Assign(a.name), func(msg *nats.Msg) {
		// Until a leader has accepted this agent, the name may be another machine's. The answer to a beat brings the assignment too.
		if assignment := (&pb.Assignment{}); reconcile.TakesUnasked(a.appliedMark()) && bus.DecodeCompact(msg.Header, msg.Data, assignment) == nil {
			a.offer(assignment)
		}
	})
	if err != nil {
		return err
	}
	// The shipper still needs this after ctx has ended.
	if _, err := a.control.Subscribe(bus.StoredLogs(a.name), a.shipper.noteStored); err != nil {
		return err
	}
	group.Go(a.onceAccepted(ctx, func() error { return remote.Serve(ctx, a.chunks, a.name, a.files.Serve) }))
	group.Go(a.onceAccepted(ctx, func() error { return a.serveTunnels(ctx) }))
	group.Go(a.onceAccepted(ctx, func() error { return a.desk.Hear(ctx, a.control, a.Owner) }))
	group.Go(a.onceAccepted(ctx, func() error { a.shipper.run(ctx); return nil }))
	group.Go(func() error { return a.keepSampling(ctx) })
	for _, loop := range []func(context.Context){a.keepApplying, a.keepBeating, a.disk.Run} {
		group.Go(func() error { loop(ctx); return nil })
	}
	err = errors.Join(group.Wait(), sub.Unsubscribe())
	a.running.Wait()
	return err
}

func keeperDir(memberDir string) string { return filepath.Join(memberDir, "keeper") }

func (a *agent) directories() string { return filepath.Join(a.Dir, "directories") }

func (a *agent) memberFile() string { return filepath.Join(a.Dir, "member.json") }

func (a *agent) allWorkers() []*worker {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.workers))
}

// worker returns nil for a directory that the agent does not have.
func (a *agent) worker(directory string) *worker {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.workers[directory]
}

// rouse has the workers that are waiting for something outside their own directory look again.
func (a *agent) rouse() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, w := range a.workers {
		if w.blocked.Load() {
			w.wake.Raise()
		}
	}
}

// runsChanged leaves it to a subtask's worker to tell the leader, since it has more to do first.
func (a *agent) runsChanged(directories []string, connection bool) {
	a.trimmer.Postpone()
	a.shipper.wake.Raise()
	a.warden.RunsChanged()
	workers := a.allWorkers
	if !connection {
		workers = func() (named []*worker) {
			for _, name := range directories {
				if w := a.worker(name); w != nil {
					named = append(named, w)
				}
			}
			return named
		}
	}
	for _, w := range workers() {
		if w.wake.Raise(); !w.currentOrder().GetSubtask() {
			a.beatNow.Raise()
		}
	}
	if a.rouse(); connection {
		a.beatNow.Raise()
	}
}

func living(run *pb.Run) bool { return !run.GetEnded() }

// stopGuests has every guest save and stop, producers first. The leader starts them again when the member is back.
func (a *agent) stopGuests() {
	for {
		runs, _ := a.keeper.Runs(living)
		if len(runs) == 0 || a.keeper.Fault() != nil {
			return
		}
		fed := fleet.Set{}
		for _, run := range runs {
			if order := a.worker(run.GetLaunch().GetDirectory()).currentOrder(); order.GetGoal() == pb.Goal_GOAL_RUN {
				for _, consumer := range order.GetAfter() {
					fed.Add(consumer)
				}
			}
		}
		for _, run := range runs {
			if !fed.Has(run.GetLaunch().GetDirectory()) && run.GetStopAt() == 0 {
				_ = a.keeper.Stop(run.GetLaunch().GetKey(), "was stopped, as its member was shut down") // The next round tries again.
			}
		}
		time.Sleep(10 * time.Millisecond)
	}
}
