//go:build linux

package owner

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	socketName   = "owner.sock"
	maxRequest   = 64 << 10
	answerWithin = 10 * time.Second
)

var errGuest = errors.New("a guest may not give its owner's orders; " +
	"run this in a shell of your own on that machine, not through `sublet run` or `sublet exec`")

func (srv *Server) listen(ctx context.Context) (*net.UnixListener, error) {
	path := filepath.Join(srv.cfg.Dir, socketName)
	_ = os.Remove(path) // Listening finds out.
	listener, err := proc.AtSocket(srv.cfg.Dir, socketName,
		func(at string) (net.Listener, error) { return new(net.ListenConfig).Listen(ctx, "unix", at) })
	if err != nil {
		return nil, fmt.Errorf("listening for the owner at %s: %w", path, err)
	}
	l := listener.(*net.UnixListener)
	l.SetUnlinkOnClose(false)
	if err := srv.admitOthers(path); err != nil {
		srv.cfg.Log.Warn("the owner's account may not reach the agent, and would then need sudo to reclaim", "error", err)
	}
	return l, nil
}

// admitOthers lets an owner who is not the agent's account list the home's members and reach the socket,
// and nothing more.
func (srv *Server) admitOthers(socket string) error {
	if !slices.ContainsFunc(srv.cfg.UIDs, func(uid uint32) bool { return uid != 0 && int(uid) != os.Geteuid() }) {
		return os.Chmod(socket, 0o600)
	}
	modes := map[string]os.FileMode{socket: 0o666, srv.cfg.Dir: 0o011}
	if members := filepath.Dir(srv.cfg.Dir); filepath.Base(members) == "members" {
		modes[members], modes[filepath.Dir(members)] = 0o055, 0o011
	}
	var errs []error
	for path, mode := range modes {
		info, err := os.Stat(path)
		if err == nil {
			err = os.Chmod(path, info.Mode()|mode)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (srv *Server) accept(ctx context.Context, listener *net.UnixListener) {
	var serving sync.WaitGroup
	defer serving.Wait()
	for ctx.Err() == nil {
		conn, err := listener.AcceptUnix()
		if err != nil {
			bus.Pause(ctx, hurriedEvery)
			continue
		}
		// Those who are refused get no goroutine, and so cannot use up the agent's descriptors.
		pid, refusal := srv.identify(conn)
		if refusal != nil {
			send(conn, refusal)
			_ = conn.Close()
			continue
		}
		serving.Go(func() { srv.serve(ctx, conn, pid) })
	}
}

func (srv *Server) identify(conn *net.UnixConn) (pid int, refusal *pb.OwnerReply) {
	var peer *unix.Ucred
	raw, err := conn.SyscallConn()
	if err == nil {
		errControl := raw.Control(func(fd uintptr) {
			peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		})
		err = errors.Join(err, errControl)
	}
	switch {
	case err != nil:
		return 0, &pb.OwnerReply{Error: "its agent cannot tell who is calling: " + err.Error()}
	case peer.Uid != 0 && int(peer.Uid) != os.Geteuid() && !slices.Contains(srv.cfg.UIDs, peer.Uid):
		return 0, &pb.OwnerReply{
			Stranger: true, Error: fmt.Sprintf("uid %d is not its owner; "+
				"use the account that its agent or its --run-as names, or sudo", peer.Uid),
		}
	case proc.Birth(int(peer.Pid)) == "":
		return 0, &pb.OwnerReply{
			Error: "its agent cannot see this process, and so cannot tell it from a guest; " +
				"run this as the agent's account, and in its container if it has one",
		}
	case proc.OfGuest(int(peer.Pid)):
		return 0, &pb.OwnerReply{Error: errGuest.Error()}
	}
	return int(peer.Pid), nil
}

func send(conn net.Conn, reply *pb.OwnerReply) {
	_ = conn.SetWriteDeadline(time.Now().Add(answerWithin))
	if _, err := protodelim.MarshalTo(conn, reply); err != nil {
		_ = conn.Close() // The caller has gone, and its order stands.
	}
}

func (srv *Server) serve(ctx context.Context, conn net.Conn, pid int) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	req, silent := &pb.OwnerRequest{}, time.AfterFunc(answerWithin, hangUp)
	if (protodelim.UnmarshalOptions{MaxSize: maxRequest}).UnmarshalFrom(bufio.NewReader(conn), req) != nil ||
		!silent.Stop() {
		return
	}
	warning, err := srv.obey(ctx, req, pid)
	if err != nil {
		send(conn, &pb.OwnerReply{Error: err.Error()})
		return
	}
	reply := &pb.OwnerReply{Warning: cmp.Or(srv.saveOrWarn(), warning)}
	if waits(req) {
		go func() { _, _ = io.Copy(io.Discard, conn); hangUp() }()
		err := srv.awaitFree(ctx, req, func(way []string) { send(conn, &pb.OwnerReply{InTheWay: summary(way)}) })
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			reply.Error = err.Error()
		}
	}
	reply.Loan = srv.loan(req, srv.cfg.Present)
	reply.Loan.AgentRunning = true
	send(conn, reply)
}

func summary(way []string) (few []string) {
	const most = 5
	for _, what := range way[:min(len(way), most)] {
		few = append(few, clipped(what))
	}
	if len(way) > most {
		few = append(few, fmt.Sprintf("%d more", len(way)-most))
	}
	return few
}
