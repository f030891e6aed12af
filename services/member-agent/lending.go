//go:build linux

package agent

import (
	"context"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/services/member-agent/reconcile"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/enforce"
	"github.com/sublet/sublet/services/member-agent/owner"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu/nvidia"
)

// driverWithin allows for many cards that have gone to sleep.
const driverWithin = 20 * time.Second

func openDriver(ctx context.Context) (gpu.Driver, error) {
	ctx, cancel := context.WithTimeout(ctx, driverWithin)
	defer cancel()
	return nvidia.Open(ctx)
}

// GPUs lists this machine's cards.
func GPUs(ctx context.Context) ([]gpu.Card, error) {
	driver, err := openDriver(ctx)
	if driver == nil {
		return nil, err
	}
	return driver.Cards(), nil
}

// openLending makes the server to which the owner gives orders, and the enforcer that carries them out.
func (a *agent) openLending(ctx context.Context, loginUID uint32) error {
	driver, err := openDriver(ctx)
	if err != nil {
		a.Log.Warn("this member lends no GPU until its driver works and its agent is restarted", "error", err)
	}
	lent := func(card gpu.Card) bool { return a.LendsGPU == nil || a.LendsGPU(card) }
	news := func() { a.member.WakeBlocked(); a.Tell(reconcile.AtOnce) }
	a.enforcer = enforce.New(enforce.Config{
		Member: a.name, Owner: a.Owner, Dir: a.Dir, Driver: driver, Lent: lent, Supervisor: a.supervisor,
		Standing: func() owner.Standing { return a.owner.Standing() }, Changed: news, Log: a.Log,
		Has: func(directory string) bool { return a.member.Get(directory) != nil }, Filled: a.disk.Filled,
	})
	cfg := owner.Config{
		Dir: a.Dir, Member: a.name, Changed: func() { a.enforcer.Review(); news() },
		InTheWay: a.enforcer.InTheWay, Log: a.Log,
		Present: func() []owner.Guest {
			runs, _ := a.supervisor.Runs(func(*pb.Run) bool { return true })
			return a.stays(runs)
		},
	}
	if loginUID != 0 {
		cfg.UIDs = []uint32{loginUID}
	}
	if driver != nil {
		for _, card := range slices.DeleteFunc(slices.Clone(driver.Cards()),
			func(card gpu.Card) bool { return !lent(card) }) {
			cfg.Cards = append(cfg.Cards, card.Index)
		}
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
			Started: time.Unix(0, run.GetStartedUnix()),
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
		}
		guests = append(guests, g)
	}
	return guests
}
