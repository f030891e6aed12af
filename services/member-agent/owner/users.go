//go:build linux

package owner

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// leaderAnswersWithin outlasts a takeover, and is well within what the owner's command waits.
const leaderAnswersWithin = 2 * time.Second

// checkUsers refuses terms that add someone whom the fleet does not know, and puts ids in place of their names.
// An owner needs no fleet to set terms, so without an answer they hold, with a warning.
func (srv *Server) checkUsers(ctx context.Context, terms *pb.Lending) (warning string, err error) {
	srv.mu.Lock()
	before := srv.record.GetTerms().GetUsers()
	srv.mu.Unlock()
	named := func(user string) bool { return slices.Contains(before, user) }
	added := slices.DeleteFunc(slices.Clone(terms.GetUsers()), named)
	if len(added) == 0 {
		return "", nil
	}
	ctx, cancel := context.WithTimeout(ctx, leaderAnswersWithin)
	defer cancel()
	unknown, err := &pb.UserNames{}, nats.ErrDisconnected
	if nc := srv.fleet.Load(); nc != nil {
		err = bus.Call(ctx, nc, bus.API(srv.cfg.Member, bus.UnknownUsers), &pb.UserNames{Names: added}, unknown)
	}
	if err != nil {
		return "the fleet is out of reach, so the users' names were not checked; compare them with `sublet users`", nil
	}
	if names := unknown.GetNames(); len(names) > 0 {
		return "", fmt.Errorf("the fleet has no user %s, so no term was changed; `sublet users` lists them",
			strings.Join(summary(names), ", "))
	}
	for i, name := range terms.GetUsers() {
		terms.Users[i] = cmp.Or(unknown.GetIds()[name], name)
	}
	return "", nil
}
