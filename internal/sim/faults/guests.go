package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/reconcile"
)

// criuFails is the share of dumps that fail while faults go on, and of restores.
const criuFails = 0.08

var errNotRunning = errors.New("its guest is not running")

// guests is the model of a reconcile.Runtime.
type guests struct {
	*agent
	dir *directory
}

func (guests) Prepare(context.Context, reconcile.View) error { return nil }

func (g guests) Start(_ context.Context, v reconcile.View, c reconcile.Command) (string, error) {
	return g.launch(v, c, nil)
}

func (g guests) Restore(_ context.Context, v reconcile.View, from *pb.Image, permit reconcile.Permit) (string, error) {
	return g.launch(v, reconcile.Command{Kind: pb.RunKind_RUN_KIND_GUEST, Permit: permit}, from)
}

func (g guests) launch(v reconcile.View, c reconcile.Command, from *pb.Image) (key string, err error) {
	order := v.Order
	l := &pb.Launch{
		Key: fmt.Sprint(g.dir.name, ".", order.GetAttempt(), ".", c.Kind), Kind: c.Kind, Directory: g.dir.name, Path: c.Dir,
		Placement: reconcile.PlacementOf(order), Attempt: order.GetAttempt(), Allowance: v.Allowance(),
	}
	r := &run{dir: g.dir, spec: v.Spec, Run: &pb.Run{Launch: l, BootId: g.bootID(), StartedAt: int64(g.clock())}}
	// Every run has printed, so that its end waits for the bus.
	r.OutputBytes = 1
	if c.Permit != nil {
		r.leaseUntil, err = c.Permit()
		l.LeaseUntil = int64(r.leaseUntil)
	}
	if err = cmp.Or(err, g.writable()); err != nil || g.find(l.GetKey()) != nil {
		return l.GetKey(), err
	}
	g.runs = append(g.runs, r)
	switch c.Kind {
	case pb.RunKind_RUN_KIND_GUEST:
		g.startGuest(r, v, from)
	case pb.RunKind_RUN_KIND_SETUP:
		if r.endsAt = g.clock() + g.upTo(3*time.Second); c.Dir == "" {
			g.dir.setUpFor = ""
		}
		g.Setups++
	default:
	}
	g.real.RunsChanged([]string{g.dir.name}, false)
	return l.GetKey(), nil
}

func (g guests) startGuest(r *run, v reconcile.View, from *pb.Image) {
	r.duty, r.saves =
		dutyOf(fleet.Qualify(v.Order.GetKeyspace(), v.Order.GetName()), v.Order.GetIndex(), v.Spec), math.MaxInt
	if v.Order.GetSubtask() {
		r.saves, _ = strconv.Atoi(v.Spec.GetCommand()[0]) // The users write it.
	}
	if v.Live() {
		r.Launch.Portable = &pb.Portable{
			Digest: reconcile.Digest(v.Spec), Image: from,
			Platform: g.facts.GetRestoring().GetPlatform(), Privilege: pb.Privilege_PRIVILEGE_CONFINED,
		}
		r.UpAt = r.GetStartedAt()
	}
	if from != nil {
		_ = g.dir.dump.Settle()
		if !g.calm && g.chance(criuFails) {
			r.UpAt, r.Unstarted, r.Detail = 0, true, "could not start: CRIU failed"
			g.end(r)
			return
		}
		g.Restores++
	}
	g.checkFiles(r, from != nil)
	g.begin(r, "starts")
	g.dir.state.line = &line{from: g.dir.state}
}

// begin notes that a guest runs as an attempt, whether it was started, restored or thawed.
func (g guests) begin(r *run, how string) {
	g.say("%s: attempt %d in %s %s, at save %d", g.name, r.GetLaunch().GetAttempt(), g.dir.name, how, g.dir.state.saves)
	g.checkStart(r, g.real.Applied())
	g.Placements++
}

func (g guests) Stop(stop *pb.StopRun) error {
	if r := g.find(stop.GetKey()); r != nil {
		g.stop(r, stop.GetWhy(), g.clock())
	}
	return nil
}

// Pause has nothing to do, since nothing else moves while a thread runs.
func (g guests) Pause(*pb.Run) (func() error, error) { return func() error { return nil }, nil }

func (g guests) Park(_ context.Context, run *pb.Run) error {
	return g.Hold(&pb.HoldRun{Key: reconcile.KeyOf(run), Hold: &pb.Hold{}})
}

func (g guests) Hold(req *pb.HoldRun) error {
	r := g.find(req.GetKey())
	if r == nil || r.GetEnded() || r.GetStopAt() != 0 {
		return errNotRunning
	}
	thawed := req.GetHold() == nil && req.GetAttempt() != r.GetLaunch().GetAttempt()
	g.change(r, func() {
		if r.Hold = req.GetHold(); thawed {
			r.Launch.Attempt = req.GetAttempt()
		}
	})
	if r.leaseUntil != 0 {
		r.leaseUntil = max(r.leaseUntil, time.Duration(req.GetLeaseUntil()))
	}
	if thawed {
		g.begin(r, "is thawed")
	}
	return nil
}

func (g guests) PreDump(ctx context.Context, v reconcile.View) error {
	g.dir.dump = dump{}
	if err := cmp.Or(g.work(ctx), g.writable()); err != nil {
		return err
	}
	if !g.calm && g.chance(criuFails) {
		return errors.New("it has too much outside its own memory")
	}
	g.dir.dump = dump{description: &pb.Image{Work: v.LastGuest.GetLaunch().GetPortable().GetDigest()}}
	return nil
}

func (g guests) Dump(ctx context.Context, v reconcile.View) error {
	g.dir.dump = dump{}
	at := g.dir.state
	if err := cmp.Or(g.work(ctx), g.writable()); err != nil {
		return err
	}
	if r := g.find(reconcile.KeyOf(v.LastGuest)); r == nil || r.GetEnded() || !g.calm && g.chance(criuFails) {
		return errors.New("CRIU failed")
	}
	g.dir.dump = dump{description: &pb.Image{Work: v.LastGuest.GetLaunch().GetPortable().GetDigest()}, at: at}
	return nil
}

func (guests) Misfit(reconcile.View, *pb.Image) (*pb.Misfit, error) { return nil, nil }

func (guests) Accepts(context.Context, *pb.Run, uint32) bool { return true }
