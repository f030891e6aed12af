package client

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/input"
	"github.com/sublet/sublet/internal/tunnel"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// settlesWithin covers a member and the leader not yet agreeing on what runs.
	settlesWithin = 3 * time.Second
	listedAtMost  = 8
	flushWithin   = time.Second
)

// guest finds the one replica or subtask that a name stands for, and returns its full name. It may not be running.
func (c *Client) guest(ctx context.Context, name string) (string, *pb.PlacementView, error) {
	work, err := c.Show(ctx, name)
	if err != nil {
		return "", nil, err
	}
	placements := work.GetPlacements()
	switch {
	case work.GetSummary().GetEnded():
		return "", nil, notRunning(fleet.Conflict, name, "it has ended")
	case len(placements) == 0 && len(work.GetResults()) > 0 && strings.Contains(name, "/"):
		return "", nil, notRunning(fleet.Conflict, name, "it has ended")
	case len(placements) == 0 && work.GetState() == "running":
		return "", nil, notRunning(fleet.TryLater, name, "it is pending")
	case len(placements) == 0:
		return "", nil, notRunning(fleet.TryLater, name, "it is "+work.GetState())
	case len(placements) == 1:
		return fmt.Sprintf("%s/%d", work.GetName(), placements[0].GetIndex()), placements[0], nil
	}
	var choices []string
	for _, p := range placements[:min(len(placements), listedAtMost)] {
		where := fleet.Word(p.GetState())
		if p.GetMember() != "" {
			where += " on " + p.GetMember()
		}
		choices = append(choices, fmt.Sprintf("%s/%d (%s)", work.GetName(), p.GetIndex(), where))
	}
	if len(placements) > listedAtMost {
		choices = append(choices, fmt.Sprintf("or another that `sublet show %s` lists", name))
	}
	return "", nil, fleet.Refuse(fleet.Invalid, "%s has several placements; name one: %s",
		name, strings.Join(choices, ", "))
}

func notRunning(code uint32, name, state string) error {
	return fleet.Refuse(code, "%s is not running: %s; `sublet why %[1]s` says why", name, state)
}

// reach opens a tunnel to wherever a guest is now.
// For as long as it has patience, it waits for one that is starting or moving.
func (c *Client) reach(
	ctx context.Context, name string, patience time.Duration, req *pb.ReachRequest,
) (*tunnel.Conn, error) {
	for deadline := time.Now().Add(patience); ; {
		conn, err := c.dial(ctx, name, req)
		if Code(err) != TryLater || time.Now().After(deadline) {
			return conn, err
		}
		if !bus.Pause(ctx, pollEvery) {
			return nil, ctx.Err()
		}
	}
}

func (c *Client) dial(ctx context.Context, name string, req *pb.ReachRequest) (*tunnel.Conn, error) {
	_, p, err := c.guest(ctx, name)
	if err != nil {
		return nil, err
	}
	// A guest that never becomes ready is one that people most want to look into.
	if state := p.GetState(); state != pb.PlacementState_PLACEMENT_STATE_RUNNING &&
		state != pb.PlacementState_PLACEMENT_STATE_STARTING {
		return nil, notRunning(fleet.TryLater, name, "it is "+fleet.Word(state))
	}
	request, err := bus.Encode(&pb.ReachRequest{Directory: p.GetDirectory(), Purpose: req.GetPurpose()})
	if err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "the command is not valid UTF-8; put it in a script")
	}
	conn, err := tunnel.Dial(ctx, c.conn, c.caller, p.GetMember(), request)
	switch {
	case err == nil:
		return conn, nil
	case errors.Is(err, nats.ErrNoResponders):
		return nil, fleet.Refuse(fleet.TryLater, "the agent of %s, where %s runs, is away; see `sublet members`",
			p.GetMember(), name)
	}
	return nil, c.explain(ctx, "agent", err)
}

// flush lets a tunnel's last word out before the process ends, which spares the member a wait.
func (c *Client) flush() {
	_ = c.conn.FlushTimeout(flushWithin)
}

// Input is what Feed gives a task.
type Input = input.Source

// ErrInterrupted means that Ctrl-C was pressed on a terminal while its task was not running.
var ErrInterrupted = input.ErrInterrupted

// Feed gives a task that has a pipe or a terminal its input, wherever it goes, until ctx or the task ends.
// A command that starts again is given a pipe's bytes again from the first. After an error it cannot get them all,
// and should be cancelled.
func (c *Client) Feed(ctx context.Context, name string, source Input) error {
	feeder := input.NewFeeder(source)
	defer feeder.Close()
	for pause := quickestPoll; ; pause = min(2*pause, pollEvery) {
		conn, err := c.dial(ctx, name, &pb.ReachRequest{Purpose: &pb.ReachRequest_Input{Input: feeder.Request()}})
		switch {
		case ctx.Err() != nil || Code(err) == Conflict || Code(err) == NotFound:
			return nil
		case Code(err) == Invalid || Code(err) == Forbidden:
			return err
		case err == nil:
			err, pause = feeder.Serve(conn), quickestPoll
		default:
			err = feeder.Pause(ctx, pause)
		}
		if err != nil {
			return err
		}
	}
}
