package history

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// leaderWithin outlasts a takeover.
	leaderWithin = 2 * time.Second
	// maxReaders keeps readers from using up the collector's memory.
	maxReaders = 4
)

// Endpoints answer from history. Use is for any user to see, as members' load is; finished work is for the users of
// its keyspace.
func (b *Book) Endpoints() []bus.Endpoint {
	readers := make(chan struct{}, maxReaders)
	return []bus.Endpoint{
		// The bus lets only users ask, and /metrics shows the same to anyone.
		bus.Handle(bus.Gained, "the fleet's use since history began",
			func(context.Context, string, *emptypb.Empty) (*pb.Gained, error) {
				if totals := b.Summary().Totals; totals != nil {
					return totals.GetGained(), nil
				}
				return nil, fleet.Refuse(fleet.TryLater,
					"the metrics service has not read its history yet; its log says why, if this lasts")
			}),
		bus.Handle(bus.Use, "list members' past use",
			forUsers(b, readers, func(ctx context.Context, _ *pb.Reach, req *pb.UseRequest) (*pb.UsePage, error) {
				return b.Use(ctx, req)
			})),
		bus.Handle(bus.Finished, "list finished tasks or moves", forUsers(b, readers, b.Finished)),
	}
}

func forUsers[Req, Page any](
	b *Book, readers chan struct{}, read func(context.Context, *pb.Reach, Req) (Page, error),
) func(context.Context, string, Req) (Page, error) {
	return func(ctx context.Context, caller string, req Req) (page Page, err error) {
		reach, err := b.reach(ctx, caller)
		if err != nil {
			return page, err
		}
		readers <- struct{}{}
		defer func() { <-readers }()
		if page, err = read(ctx, reach, req); bus.Transient(err) {
			err = bus.ErrNoAnswer
		}
		return page, err
	}
}

func (b *Book) reach(ctx context.Context, caller string) (*pb.Reach, error) {
	if caller == fleet.Admin {
		return &pb.Reach{All: true}, nil
	}
	// The dashboard asks for use once for all its users, and has no keyspace.
	if caller == fleet.Dashboard {
		return &pb.Reach{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, leaderWithin)
	defer cancel()
	reach := &pb.Reach{}
	err := bus.Call(ctx, b.js.Conn(), bus.API(fleet.Metrics, bus.Reach), &pb.NameRequest{Name: caller}, reach)
	if bus.Transient(err) {
		err = fleet.Refuse(fleet.TryLater,
			"no leader answers to say what %s may see; if none is running, start one with `sublet serve leader`", caller)
	}
	return reach, err
}
