package client

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/tunnel"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ExecOptions says what to run beside a guest, and what it is joined to.
type ExecOptions struct {
	Command []string
	// Subsystem runs sublet's own server of "ssh" or "sftp" on the input and output, in place of a command.
	Subsystem string
	// Without Stdin the command has no input. Exec may return while a read of it is still under way.
	Stdin io.Reader
	// Output that has no writer is dropped.
	Stdout, Stderr io.Writer
	// With a Terminal, all output goes to Stdout.
	Terminal *Terminal
}

// Terminal describes the one that a command is to have.
type Terminal struct {
	// Term is the value of TERM.
	Term string
	// Size defaults to 24 rows of 80 columns, and Resized gives later ones.
	Size    *pb.WindowSize
	Resized <-chan *pb.WindowSize
}

// Exec runs a command beside NAME or NAME/INDEX, in its directory and as it runs, and returns how that ended.
// If ctx ends, so does the command.
func (c *Client) Exec(ctx context.Context, name string, opts ExecOptions) (*pb.ExecResult, error) {
	req := &pb.ExecRequest{Command: opts.Command, Subsystem: opts.Subsystem, Input: opts.Stdin != nil}
	if t := opts.Terminal; t != nil {
		req.Term, req.Window = t.Term, cmp.Or(t.Size, &pb.WindowSize{})
	}
	defer c.flush()
	conn, err := c.reach(ctx, name, settlesWithin, &pb.ReachRequest{Purpose: &pb.ReachRequest_Exec{Exec: req}})
	if err != nil {
		return nil, err
	}
	defer conn.Close(nil)
	if opts.Stdin != nil {
		go sendInput(conn, opts.Stdin)
	}
	if opts.Terminal != nil {
		go sendSizes(conn, opts.Terminal.Resized)
	}
	writers := map[tunnel.Channel]io.Writer{tunnel.Data: opts.Stdout, tunnel.Stderr: opts.Stderr}
	for {
		channel, data, err := conn.Receive()
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case err != nil:
			return nil, fmt.Errorf("lost the command in %s, which is stopped if it had not ended: %w; see `sublet why %[1]s`",
				name, err)
		case channel == tunnel.Result:
			result := &pb.ExecResult{}
			return result, bus.Decode(data, result)
		case writers[channel] != nil:
			if _, err := writers[channel].Write(data); err != nil {
				return nil, fmt.Errorf("writing the command's output: %w", err)
			}
		}
	}
}

func sendInput(conn *tunnel.Conn, stdin io.Reader) {
	if err := conn.SendAll(tunnel.Data, stdin); err != nil {
		conn.Close(fmt.Errorf("reading its input: %w", err))
	}
	_ = conn.Send(tunnel.End, nil) // The receiver reports a tunnel that has ended.
}

func sendSizes(conn *tunnel.Conn, sizes <-chan *pb.WindowSize) {
	for {
		select {
		case size, open := <-sizes:
			if !open {
				return
			}
			if note, err := bus.Encode(size); err == nil {
				conn.Note(note)
			}
		case <-conn.Context().Done():
			return
		}
	}
}
