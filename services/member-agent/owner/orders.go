//go:build linux

package owner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const freeEvery = 5 * time.Millisecond

// obey puts the order of a process into effect. Saving it is left to the caller.
func (srv *Server) obey(ctx context.Context, req *pb.OwnerRequest, pid int) (warning string, err error) {
	switch order := req.GetOrder().(type) {
	case *pb.OwnerRequest_Look, *pb.OwnerRequest_GuestsSince:
	case *pb.OwnerRequest_Reclaim:
		r := &pb.Reclaim{
			Gpus: union(order.Reclaim.GetGpus(), nil), Until: order.Reclaim.GetUntil(),
			Command: clipped(order.Reclaim.GetCommand()),
		}
		if r.GetCommand() != "" {
			if r.Pid, r.Birth = uint32(pid), proc.Birth(pid); r.GetBirth() == "" {
				return "", errors.New("the command has ended")
			}
		}
		err = srv.edit(func() error { return addReclaim(srv.record, r) })
	case *pb.OwnerRequest_Book:
		err = srv.edit(func() error { return book(srv.record, order.Book) })
	case *pb.OwnerRequest_CancelBooked:
		err = srv.edit(func() error { srv.record.Booked = nil; return nil })
	case *pb.OwnerRequest_Evict:
		err = srv.edit(func() error { return evict(srv.record, order.Evict) })
	case *pb.OwnerRequest_Lend:
		if warning, err = srv.checkUsers(ctx, order.Lend.GetTerms()); err != nil {
			return "", err
		}
		// Looking first keeps the member from being lent for a moment to guests that the new terms exclude.
		if order.Lend.GetTerms().GetIdle().AsDuration() > 0 {
			srv.keyboard.look(ctx, srv.now())
		}
		err = srv.edit(func() error { return lend(srv.record, order.Lend) })
	default:
		return "", errors.New("its agent does not know this order; restart it with this release")
	}
	srv.review()
	srv.ordered.Raise()
	return warning, err
}

func (srv *Server) edit(change func() error) error {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	err := change()
	srv.unsaved = srv.unsaved || err == nil
	return err
}

// awaitFree tells of what is in the way whenever that changes.
func (srv *Server) awaitFree(ctx context.Context, req *pb.OwnerRequest, tell func([]string)) error {
	for told := []string(nil); ; {
		way, err := srv.inTheWay(req)
		if len(way) == 0 {
			return err
		}
		if !slices.Equal(way, told) {
			tell(way)
		}
		if told = way; !bus.Pause(ctx, freeEvery) {
			return ctx.Err()
		}
	}
}

// waits reports whether an order is answered only once nothing is in its way.
func waits(req *pb.OwnerRequest) bool { return req.GetReclaim() != nil || req.GetEvict() != nil }

func (srv *Server) inTheWay(req *pb.OwnerRequest) ([]string, error) {
	if e := req.GetEvict(); e != nil {
		lingers := func(g Guest) bool { return g.InTheWay && g.Keyspace == e.GetKeyspace() && g.Name == e.GetName() }
		switch {
		case !slices.ContainsFunc(srv.cfg.Present(), lingers):
			return nil, nil
		case !slices.Contains(srv.Standing().Evicted, evicted(e)):
			return nil, errors.New("the eviction lapsed or was ended by `sublet lend` before the guest had left; evict it again")
		}
		return []string{e.GetName() + " to be parked, or to save and stop"}, nil
	}
	cards := converted[int](req.GetReclaim().GetGpus())
	way := srv.cfg.InTheWay(cards)
	if len(way) > 0 && !srv.Standing().covers(cards) {
		return nil, errors.New("the reclaim lapsed or was ended by `sublet lend` before it was free; reclaim it again")
	}
	return slices.Sorted(slices.Values(way)), nil
}

func (srv *Server) saveOrWarn() string {
	if err := srv.saveTerms(); err != nil {
		return fmt.Sprintf("its terms hold, but would not outlast its agent, which cannot save them yet (%v)", err)
	}
	return ""
}

func (srv *Server) loan(req *pb.OwnerRequest, present func() []Guest) *pb.Loan {
	srv.mu.Lock()
	record := proto.CloneOf(srv.record)
	srv.mu.Unlock()
	loan := &pb.Loan{
		Member: srv.cfg.Member, Withheld: srv.Standing().Withheld, Gpus: record.GetGpus(), Terms: record.GetTerms(),
		Reclaims: record.GetReclaims(), Booked: record.GetBooked(), Evictions: record.GetEvictions(),
	}
	if since := req.GetGuestsSince(); since != nil {
		loan.Guests = append(srv.history.since(since.AsTime()), staysOf(present(), srv.now())...)
		if loan.Held = srv.history.heldSince(since.AsTime()); srv.cfg.DescribeCards != nil {
			srv.cfg.DescribeCards(loan)
		}
	}
	return loan
}
