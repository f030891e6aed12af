//go:build linux

package agent

import (
	"context"
	"time"

	"github.com/sublet/sublet/services/member-agent/runtime/proc"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu/nvidia"
)

// GPUs lists this machine's cards.
func GPUs(ctx context.Context) ([]gpu.Card, error) {
	ctx, cancel := context.WithTimeout(ctx, enforce.DriverWithin)
	defer cancel()
	driver, err := nvidia.Open(ctx)
	if driver == nil {
		return nil, err
	}
	return driver.Cards(), nil
}

// openLending makes the server to which the owner gives orders, and the enforcer that carries them out.
func (a *agent) openLending(ctx context.Context, loginUID uint32) (err error) {
	lent := func(card gpu.Card) bool { return a.LendsGPU == nil || a.LendsGPU(card) }
	news := func() { a.member.WakeBlocked(); a.Tell(reconcile.AtOnce) }
	a.enforcer = enforce.New(ctx, enforce.Config{
		Member: a.name, Owner: a.Owner, Dir: a.Dir, OpenDriver: nvidia.Open, Lent: lent, Supervisor: a.supervisor,
		Standing: func() owner.Standing { return a.owner.Standing() }, Changed: news, Log: a.Log,
		Has: func(directory string) bool { return a.member.Get(directory) != nil }, Filled: a.disk.Filled,
		Found: func(cards []int) { a.owner.SetCards(cards) }, Held: func(p *pb.HeldProcess) { a.owner.RecordHeld(p) },
	})
	cfg := owner.Config{
		Dir: a.Dir, Member: a.name, Changed: func() { a.enforcer.Review(); news() },
		Cards: a.enforcer.LentCards(), DescribeCards: a.enforcer.DescribeCards, InTheWay: a.enforcer.InTheWay, Log: a.Log,
		Present: func() []owner.Guest {
			runs, _ := a.supervisor.Runs(func(*pb.Run) bool { return true })
			return a.stays(runs)
		},
	}
	if loginUID != 0 {
		cfg.UIDs = []uint32{loginUID}
	}
	a.owner, err = owner.Open(cfg)
	return err
}

// stays describes the guests among these runs for their host.
func (a *agent) stays(runs []*pb.Run) (guests []owner.Guest) {
	for _, run := range runs {
		l := run.GetLaunch()
		if l.GetKind() != pb.RunKind_RUN_KIND_GUEST || run.GetUnstarted() {
			continue
		}
		g := owner.Guest{
			Run: l.GetKey(), User: l.GetAllowance().GetUser(), Cards: a.enforcer.Indexes(l.GetAllowance().GetGpus()),
			Started: time.Unix(0, run.GetStartedUnix()), Command: l.GetTitle(),
			InTheWay: !run.GetEnded() && !run.GetParking().GetStill(),
		}
		g.Keyspace, g.Name, g.Index = fleet.SplitReplicaID(l.GetPlacement())
		switch {
		case !run.GetEnded() && run.GetParking().GetWhy() != "":
			g.State = "parked"
		case !run.GetEnded():
			g.State = "running"
		case run.GetInterrupted():
			g.State = "stopped"
		case run.GetSucceeded():
			g.State = "ok"
		default:
			g.State = "error"
		}
		if run.GetEnded() {
			g.Ended = g.Started.Add(time.Duration(max(run.GetEndedAt()-run.GetStartedAt(), 0)))
		} else if uses := a.uses.Load(); uses != nil {
			used := (*uses)[proc.Tag(run.GetTag())]
			g.Use = &pb.StayUse{Cores: used.GetCores(), MemoryBytes: used.GetMemoryBytes()}
			g.Use.Gpus, g.Use.GpuMemoryBytes = a.enforcer.GPUUse(run)
		}
		guests = append(guests, g)
	}
	return guests
}
