package client

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (c *Client) ask(
	ctx context.Context, name string, action pb.TaskAction, change *pb.Modification,
) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Task,
		&pb.TaskRequest{Key: newKey(), Keyspace: c.keyspace, Name: name, Action: action, Modification: change})
}

// Cancel has a task's subtasks stopped and their files collected. Like those below, it returns once that is decided,
// and is refused with Conflict in a state that does not allow it. All but Modify also take NAME/INDEX and NAME/3-7,
// for those subtasks of the current step alone.
func (c *Client) Cancel(ctx context.Context, name string) (*pb.WriteReply, error) {
	return c.ask(ctx, name, pb.TaskAction_TASK_ACTION_CANCEL, nil)
}

// Pause has a task's subtasks save and stop. Their directories are kept.
func (c *Client) Pause(ctx context.Context, name string) (*pb.WriteReply, error) {
	return c.ask(ctx, name, pb.TaskAction_TASK_ACTION_PAUSE, nil)
}

// Resume has a paused task carry on.
func (c *Client) Resume(ctx context.Context, name string) (*pb.WriteReply, error) {
	return c.ask(ctx, name, pb.TaskAction_TASK_ACTION_RESUME, nil)
}

// Retry runs again what did not succeed in a task's current step, and then the steps after it.
func (c *Client) Retry(ctx context.Context, name string) (*pb.WriteReply, error) {
	return c.ask(ctx, name, pb.TaskAction_TASK_ACTION_RETRY, nil)
}

// RetryWith is a Retry that first makes a modification, such as more time or memory.
func (c *Client) RetryWith(ctx context.Context, name string, change *pb.Modification) (*pb.WriteReply, error) {
	return c.ask(ctx, name, pb.TaskAction_TASK_ACTION_RETRY, change)
}

// Modify changes a task that is pending, running or paused.
func (c *Client) Modify(ctx context.Context, name string, change *pb.Modification) (*pb.WriteReply, error) {
	return c.ask(ctx, name, pb.TaskAction_TASK_ACTION_MODIFY, change)
}

// AwaitStopped waits until none of the subtasks of NAME/INDEX or NAME/3-7 runs in the task's current step.
func (c *Client) AwaitStopped(ctx context.Context, selection string) error {
	name, indexes, err := fleet.ParseSelection(selection)
	if err != nil {
		return err
	}
	var step uint32
	return poll(ctx, pollEvery/2, func() (bool, error) {
		work, err := c.Show(ctx, name)
		t := work.GetTask()
		// One that was paused is cancelled at once, but its files have yet to be collected.
		collecting := slices.ContainsFunc(work.GetPlacements(), func(p *pb.PlacementView) bool {
			cancelled := fleet.StateOf(t.GetSubtasks(), p.GetIndex()) == fleet.SubCanceled
			return cancelled && indexes.Has(p.GetIndex()) && !fleet.Ended(t)
		})
		step = cmp.Or(step, t.GetStep())
		return t.GetStep() != step || len(indexes.Within(t.GetSubtasks().GetRunning())) == 0 && !collecting, err
	})
}

// Progress says how a task stands.
func (c *Client) Progress(ctx context.Context, name string) (*pb.WorkView, error) {
	return call(ctx, c, bus.Progress, &pb.NameRequest{Keyspace: c.keyspace, Name: name}, &pb.WorkView{})
}

// WatchOptions says what to do while a task is watched.
type WatchOptions struct {
	// Output is given each piece of output, in order and once. An error from it ends the watch.
	Output func(*pb.LogPiece) error
	// Until is given each sight of the task, and ends the watch early by returning true.
	Until func(*pb.WorkView) bool
	// Wake says that output is to be expected at once, as after a key.
	Wake <-chan struct{}

	index *uint32
}

// Questions come quickly while things are happening, and then at a share of the time for which nothing has.
const (
	quickestPoll = 4 * time.Millisecond
	pollShare    = 4
)

// Watch waits for a task to end, across moves and any outage, and returns it as it is then.
// All its output has been passed on by then.
func (c *Client) Watch(ctx context.Context, name string, opts WatchOptions) (task *pb.WorkView, err error) {
	var logs *logReader
	for quietSince := time.Now(); ; {
		seen, err := c.Progress(ctx, name)
		if err == nil {
			if task = seen; logs == nil && opts.Output != nil {
				logs = c.newLogReader(name, task.GetSummary().GetSerial(), opts.index, opts.Output)
			}
			if opts.Until != nil && opts.Until(task) {
				return task, nil
			}
		}
		// A subtask ends only once its output is stored, so what is read after the end is all there is.
		ended, more := err == nil && task.GetSummary().GetEnded(), false
		if logs != nil && (err == nil || errors.Is(err, ErrUnavailable)) {
			for more, err = logs.next(ctx, ended); more && ended && err == nil; {
				more, err = logs.next(ctx, true)
			}
		}
		if ended || err != nil && (task == nil || !errors.Is(err, ErrUnavailable)) {
			return task, err
		}
		if more {
			quietSince = time.Now()
			continue
		}
		select {
		case <-time.After(min(max(time.Since(quietSince)/pollShare, quickestPoll), pollEvery)):
		case <-opts.Wake:
			quietSince = time.Now()
		case <-ctx.Done():
			return task, ctx.Err()
		}
	}
}

// Queue lists the first waiting tasks in order, the caller's own further down,
// and then the caller's that may not compete yet.
func (c *Client) Queue(ctx context.Context) (*pb.QueueView, error) {
	return call(ctx, c, bus.Queue, &emptypb.Empty{}, &pb.QueueView{})
}
