//go:build linux

package owner

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const askEvery = 20 * time.Millisecond

var errNoAnswer = errors.New("its agent does not answer; " +
	"if it is stopped or of an older release, restart it, and try again")

// Ask gives an order to the member in dir. With no agent there it takes the agent's lock and acts by itself,
// calling evict for a reclaim.
func Ask(
	ctx context.Context, dir string, req *pb.OwnerRequest, waiting func([]string), evict func() error,
) (*pb.OwnerReply, error) {
	// An agent has its lock for a while before it listens, and after.
	for deadline := time.Now().Add(answerWithin); ; {
		reply, heard, err := call(ctx, dir, req, waiting)
		switch {
		case err == nil:
			return reply, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, fs.ErrPermission):
			return &pb.OwnerReply{Stranger: true, Error: "it belongs to another account; use that one, or sudo"}, nil
		case errors.Is(err, os.ErrDeadlineExceeded):
			return nil, errNoAnswer
		case heard:
			deadline = time.Now().Add(answerWithin)
		}
		reply, err = actAlone(ctx, dir, req, evict)
		if late := time.Now().After(deadline); !errors.Is(err, home.ErrLocked) {
			return reply, err
		} else if late {
			return nil, errNoAnswer
		}
		waiting([]string{"its agent to answer"})
		bus.Pause(ctx, askEvery)
	}
}

func call(
	ctx context.Context, dir string, req *pb.OwnerRequest, waiting func([]string),
) (_ *pb.OwnerReply, heard bool, _ error) {
	conn, err := proc.AtSocket(dir, socketName,
		func(path string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", path) })
	if err != nil {
		return nil, false, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(answerWithin))
	_, _ = protodelim.MarshalTo(conn, req) // A refusal does not wait for this, and can still be read.
	for r := bufio.NewReader(conn); ; heard = true {
		reply := &pb.OwnerReply{}
		if err := (protodelim.UnmarshalOptions{MaxSize: -1}).UnmarshalFrom(r, reply); err != nil ||
			len(reply.GetInTheWay()) == 0 {
			return reply, heard, err
		}
		_ = conn.SetDeadline(time.Time{})
		waiting(reply.GetInTheWay())
	}
}

func actAlone(ctx context.Context, dir string, req *pb.OwnerRequest, evict func() error) (*pb.OwnerReply, error) {
	info, err := os.Stat(dir)
	switch {
	case err != nil:
		return nil, err
	case proc.OfGuest(os.Getpid()):
		return nil, errGuest
	case int(content.OwnerOf(info).UID) != os.Geteuid():
		// Even root would leave files that the agent could not read.
		return nil, fmt.Errorf("its agent is not running, and only the agent's account can act for it; "+
			"start the agent, or run this with `sudo -u '#%d'`", content.OwnerOf(info).UID)
	}
	_, looks := req.GetOrder().(*pb.OwnerRequest_Look)
	changes := !looks && req.GetGuestsSince() == nil
	if changes {
		lock, err := home.Lock(dir, "agent")
		if err != nil {
			return nil, err
		}
		defer lock.Close()
	}
	cfg := Config{
		Dir: dir, Member: filepath.Base(dir), Changed: func() {},
		Log: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
	srv, err := load(cfg, time.Now, newKeyboard("/dev", "/proc/interrupts"))
	if err != nil {
		return nil, err
	}
	warning, err := srv.obey(ctx, req, os.Getpid())
	if err == nil && changes {
		if err = srv.saveTerms(); err != nil {
			err = fmt.Errorf("its terms cannot be saved (%w); mend that, and try again", err)
		}
		// A full disk is no reason to leave the guests running.
		if req.GetReclaim() != nil {
			err = errors.Join(err, evict())
		}
	}
	srv.lookAtKeyboard(ctx)
	srv.review()
	return &pb.OwnerReply{Loan: srv.loan(req, func() []Guest { return nil }), Warning: warning}, err
}
