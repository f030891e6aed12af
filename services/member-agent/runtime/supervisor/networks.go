//go:build linux

package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/network"
)

// The supervisor carries guests' traffic, so that their connections outlive the agent as they do.

var errNoNetworks = errors.New("its member's supervisor is from a release that gives guests no network of their own; " +
	"drain that member, and restart its agent")

// networks are those that runs are in, by name.
type networks map[string]*sharedNetwork

// sharedNetwork lasts while any run is in it.
type sharedNetwork struct {
	*network.Network
	runs int
}

// join gives a run the network that its launch names, if any.
func (ns networks) join(r *run) (err error) {
	l := r.GetLaunch()
	if l.GetNetwork() == nil {
		return r.publishUnlessKept()
	}
	shared := ns[l.GetNetwork().GetName()]
	if shared == nil {
		shared = &sharedNetwork{}
		if shared.Network, err = network.Open(l.GetNetwork()); err != nil {
			return fmt.Errorf("it could not be given a network: %w", err)
		}
		ns[l.GetNetwork().GetName()] = shared
	}
	shared.runs++
	r.network = shared
	return r.publishUnlessKept()
}

// publishUnlessKept opens a guest's ports on the member, or closes those of a process that is kept frozen. Its callers
// are better refused than left waiting, and a target on the same machine needs the ports.
func (r *run) publishUnlessKept() (err error) {
	switch kept := r.GetHold().GetKept(); {
	case r.GetLaunch().GetKind() != pb.RunKind_RUN_KIND_GUEST:
	case kept && r.withdrawPorts != nil:
		r.withdrawPorts()
		r.withdrawPorts = nil
	case kept || r.withdrawPorts != nil:
	case r.GetLaunch().GetNetwork() == nil:
		r.withdrawPorts = network.Announce(r.GetLaunch().GetPorts())
	case r.network != nil:
		if r.withdrawPorts, err = r.network.Publish(r.GetLaunch().GetPorts()); err != nil {
			return fmt.Errorf("its ports could not be opened on the member: %w", err)
		}
	}
	return nil
}

func (ns networks) leave(r *run) {
	if r.withdrawPorts != nil {
		r.withdrawPorts()
	}
	if r.network != nil {
		if r.network.runs--; r.network.runs == 0 {
			r.network.Close()
			delete(ns, r.GetLaunch().GetNetwork().GetName())
		}
	}
	r.network, r.withdrawPorts = nil, nil
}

func (s *supervisor) openSocket(req *pb.OpenSocket) error {
	r := s.runs[req.GetGuest()]
	if r == nil || r.network == nil {
		return ErrNoGuest
	}
	socket, err := r.network.Socket(req.GetIpv6())
	if err != nil {
		return err
	}
	defer socket.Close()
	return s.sendFiles(req.GetReplyTo(), []*os.File{socket})
}

// Dial connects to an address as a guest's own processes would.
func (c *Client) Dial(ctx context.Context, guest *pb.Launch, to netip.AddrPort) (*net.TCPConn, error) {
	if guest.GetNetwork() == nil {
		return new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, to)
	}
	files, err := c.callForFiles(func(replyTo string) *pb.KeeperRequest {
		open := &pb.OpenSocket{Guest: guest.GetKey(), ReplyTo: replyTo, Ipv6: to.Addr().Is6()}
		return &pb.KeeperRequest{Request: &pb.KeeperRequest_OpenSocket{OpenSocket: open}}
	})
	if len(files) == 0 {
		return nil, cmp.Or(err, ErrNoGuest)
	}
	return network.Connect(ctx, files[0], to)
}
