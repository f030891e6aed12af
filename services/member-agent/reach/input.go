//go:build linux

package reach

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/tunnel"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The supervisor is asked often while bytes are flowing, and otherwise only enough to learn that the guest has gone.
const quickestFeed, slowestFeed = 200 * time.Microsecond, 200 * time.Millisecond

// input passes a user's bytes on to the guest's own pipe or terminal, until either has gone.
func (s *server) input(v visit, req *pb.InputRequest) error {
	kind := v.Guest.GetLaunch().GetInput()
	if kind == pb.Input_INPUT_UNSPECIFIED {
		return fleet.Refuse(fleet.Invalid, "%s was started without input; use `sublet exec -it`", v.label())
	}
	if err := s.mayCommand(v); err != nil {
		return err
	}
	feed := &pb.Feed{Key: v.Guest.GetLaunch().GetKey(), Source: fmt.Sprintf("%.64s", req.GetSource())}
	feed.Rows, feed.Columns = req.GetWindow().GetRows(), req.GetWindow().GetColumns()
	frames := receiveInput(v.Conn, kind == pb.Input_INPUT_TERMINAL)
	var told *pb.InputState
	for pause := quickestFeed; ; pause = min(2*pause, slowestFeed) {
		state, err := s.Supervisor.Feed(feed)
		switch {
		case errors.Is(err, syscall.EBUSY):
			return fleet.Refuse(fleet.Invalid, "%s already has its input from another command", v.label())
		case errors.Is(err, syscall.ESRCH) || err == nil && state == nil:
			return v.notRunning()
		case err != nil:
			return fleet.Refuse(fleet.TryLater, "%s cannot be given its input just now: %v", v.label(), err)
		case told == nil || told.GetRead() == 0 && state.GetRead() > 0:
			if err := tellInput(v.Conn, state, told == nil); err != nil {
				return err
			}
			told = state
		}
		if taken := min(state.GetGiven()-feed.GetOffset(), uint64(len(feed.GetData()))); taken > 0 {
			feed.Data, pause = feed.GetData()[taken:], quickestFeed
		}
		feed.Offset, feed.Rows = state.GetGiven(), 0
		next := frames
		if len(feed.GetData()) > 0 || feed.GetEnd() {
			next = nil
		}
		select {
		case data := <-next:
			feed.Data, feed.End, pause = data, data == nil, quickestFeed
		case note := <-v.Notes():
			if size := (&pb.WindowSize{}); bus.Decode(note, size) == nil {
				feed.Rows, feed.Columns = size.GetRows(), size.GetColumns()
			}
		case <-time.After(pause):
		case <-v.Context().Done():
			return nil
		}
	}
}

func tellInput(c *tunnel.Conn, state *pb.InputState, first bool) error {
	if first {
		_ = c.Accept() // Sending finds a tunnel that has ended.
	}
	data, err := bus.Encode(state)
	if err != nil {
		return err
	}
	return c.Send(tunnel.Result, data)
}

// receiveInput gives the user's bytes, and nil for the end of a pipe's. A tunnel that breaks gives nothing more.
func receiveInput(c *tunnel.Conn, terminal bool) <-chan []byte {
	frames := make(chan []byte)
	go func() {
		for midLine := false; ; {
			channel, data, err := c.Receive()
			switch {
			case err != nil:
				return
			case channel == tunnel.End && terminal:
				data = endOfKeys(midLine)
			case channel == tunnel.End:
				data = nil
			case len(data) == 0:
				continue
			default:
				midLine = data[len(data)-1] != '\n'
			}
			select {
			case frames <- data:
			case <-c.Context().Done():
				return
			}
		}
	}()
	return frames
}
