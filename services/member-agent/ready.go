//go:build linux

package agent

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/tracing"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// stayUpFor is the proof of a guest that has no ready check.
	stayUpFor   = time.Second
	checkWithin = 10 * time.Second
	// Checks come quickly at first, since they end the gap, and then at a tenth of the time waited so far.
	firstPortCheck, firstCommandCheck = 2 * time.Millisecond, 20 * time.Millisecond
	slowestCheck                      = 2 * time.Second
)

var errEnded = errors.New("it ended before it proved ok")

// prove returns once the guest has proved ok or has ended.
func (w *worker) prove(ctx context.Context, v view) error {
	ctx, end := tracing.Start(ctx, w.agent.tracer, "prove", v.attributes()...)
	upAt, err := w.awaitProof(ctx, v)
	if end(err); err != nil {
		if errors.Is(err, errEnded) {
			return nil
		}
		return err
	}
	w.update(func(s *state) { s.attempt.upAt = upAt })
	if v.order.GetMove() == "" {
		return nil
	}
	// From now on it belongs here, even if this machine restarts before a leader has heard so.
	return w.amend(func(r *pb.DirectoryRecord) { r.ProvedAttempt = v.order.GetAttempt() })
}

func (w *worker) awaitProof(ctx context.Context, v view) (upAt time.Duration, err error) {
	ready := v.spec.GetReady()
	// back is when it was last seen on its way to its cards.
	var back time.Duration
	for w.ownView().facts.Alive {
		// A portable guest is launched some time before it runs.
		guest := w.ownView().Guest
		since := time.Duration(max(guest.GetStartedAt(), guest.GetUpAt()))
		waited := proc.Now() - since
		ok, pause := waited >= stayUpFor, stayUpFor-waited
		switch {
		case guest.GetParking().GetWhy() != "":
			ok, pause = false, lookEvery
		case guest.GetParking() != nil || guest.GetLaunch().GetPortable() != nil && guest.GetUpAt() == 0:
			ok, pause, back = false, firstCommandCheck, proc.Now()
		case ready == nil:
			upAt = max(since, back)
		case ready.Port != nil:
			port := v.Guest.GetLaunch().GetPorts()[ready.GetPort()]
			w.say("does not yet accept connections on port %d", port)
			ok, pause, upAt = w.accepts(ctx, guest, port), min(max(firstPortCheck, waited/10), slowestCheck), proc.Now()
		default:
			if ok, err = w.check(ctx, v); err != nil {
				return 0, err
			}
			pause, upAt = min(max(firstCommandCheck, waited/10), slowestCheck), proc.Now()
		}
		// A guest whose first process has gone proves nothing, however long the rest take to stop.
		if ending := w.ownView().Guest.GetStopAt() != 0; ending {
			pause = lookEvery
		} else if ok {
			return upAt, nil
		}
		// A check's own run wakes the worker, so a wake alone does not end the pause.
		for until := time.Now().Add(pause); time.Until(until) > 0 && w.ownView().facts.Alive; {
			if !w.await(ctx, time.Until(until)) {
				return 0, ctx.Err()
			}
		}
	}
	return 0, errEnded
}

func (w *worker) accepts(ctx context.Context, guest *pb.Run, port uint32) bool {
	for _, host := range network.Loopbacks {
		if conn := w.agent.connect(ctx, guest, netip.AddrPortFrom(host, uint16(port)), time.Second); conn != nil {
			return conn.Close() == nil
		}
	}
	return false
}

// check runs the ready command once, as a guest like any other.
func (w *worker) check(ctx context.Context, v view) (ok bool, err error) {
	l, err := w.launch(ctx, v, pb.RunKind_RUN_KIND_CHECK, w.files.Work, v.Guest.GetLaunch().GetPorts())
	if err != nil {
		return false, err
	}
	l.LogSubject, l.Stop = "", &pb.Stop{Signal: "KILL", Grace: durationpb.New(0)}
	if err := w.agent.keeper.Launch(l); err != nil {
		return false, err
	}
	limited, cancel := context.WithTimeout(ctx, checkWithin)
	defer cancel()
	run, err := w.outcome(limited, l.GetKey())
	if err != nil {
		if err := w.agent.keeper.Stop(l.GetKey(), "took too long"); err != nil {
			return false, err
		}
		if run, err = w.outcome(ctx, l.GetKey()); err != nil {
			return false, err
		}
	}
	w.say("is not yet ready: its check %s", run.GetDetail())
	return run.GetSucceeded(), w.agent.keeper.Forget(l.GetKey())
}
