package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/tunnel"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// returnsWithin is how long a new connection waits for a guest that is moving or restarting.
	returnsWithin = time.Minute
	// maxForwarded bounds the connections being served. More wait in the listener's queue.
	maxForwarded = 256
)

// Port is one of a guest's ports, wherever that guest goes.
type Port struct {
	// Guest is NAME/INDEX. Member and Number are where the port was when it was found.
	Guest, Member string
	Number        uint16
	// Admit, if set, may refuse a connection to the listener of Forward.
	Admit func(net.Conn) error

	client  *Client
	request *pb.ForwardRequest
}

// FindPort finds a port of NAME or NAME/INDEX, and checks that it may be reached. A port is an index among the guest's
// allotted ports, the present number of one of those, or the number of any other that the guest listens on.
func (c *Client) FindPort(ctx context.Context, name string, port uint16) (*Port, error) {
	trial := &pb.ForwardRequest{Port: &pb.ForwardRequest_Number{Number: uint32(port)}, Trial: true}
	if port < definition.MaxPorts {
		trial.Port = &pb.ForwardRequest_Index{Index: uint32(port)}
	}
	conn, err := c.reach(ctx, name, settlesWithin, &pb.ReachRequest{Purpose: &pb.ReachRequest_Forward{Forward: trial}})
	if err != nil {
		return nil, err
	}
	conn.Close(nil)
	guest, placement, err := c.guest(ctx, name)
	if err != nil {
		return nil, err
	}
	p := &Port{
		Guest: guest, Member: placement.GetMember(), Number: port, client: c,
		request: &pb.ForwardRequest{Port: trial.GetPort()},
	}
	allotted := placement.GetPorts()
	if index := slices.Index(allotted, uint32(port)); index >= 0 {
		// Its number changes when it moves.
		p.request.Port = &pb.ForwardRequest_Index{Index: uint32(index)}
	} else if int(port) < len(allotted) {
		p.Number = uint16(allotted[port])
	} else if port < definition.MaxPorts {
		// The leader learns of a guest's ports a moment after it has started.
		p.Number = 0
	}
	return p, nil
}

// Forward joins each of a listener's connections to the port, until ctx ends or the work is gone,
// and then closes the listener. failed is told, perhaps from several goroutines at once,
// of each connection that could not be made or broke.
func (p *Port) Forward(ctx context.Context, listener *net.TCPListener, failed func(error)) error {
	defer p.client.flush()
	var serving sync.WaitGroup
	defer serving.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for slots := make(chan struct{}, maxForwarded); ; {
		tcp, err := listener.AcceptTCP()
		switch {
		case err == nil:
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			failed(fmt.Errorf("accepting a connection: %w", err))
			bus.Pause(ctx, time.Second)
			continue
		}
		slots <- struct{}{}
		serving.Go(func() {
			defer func() { <-slots }()
			switch err := p.serve(ctx, tcp); {
			case err == nil || ctx.Err() != nil || errors.Is(err, tunnel.ErrReset):
			case Code(err) == NotFound:
				stop(err)
			default:
				failed(err)
			}
		})
	}
}

func (p *Port) serve(ctx context.Context, tcp *net.TCPConn) (err error) {
	if p.Admit != nil {
		err = p.Admit(tcp)
	}
	var conn *tunnel.Conn
	if err == nil {
		conn, err = p.client.reach(ctx, p.Guest, returnsWithin,
			&pb.ReachRequest{Purpose: &pb.ReachRequest_Forward{Forward: p.request}})
	}
	if err != nil {
		// A reset cannot be taken for an empty answer.
		_, _ = tcp.SetLinger(0), tcp.Close()
		return err
	}
	return tunnel.Splice(conn, tcp)
}
