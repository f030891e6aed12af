package owner

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func evictCommand(find FindMembers) *cobra.Command {
	var keyspace, length string
	cmd := ownerCommand("evict NAME [MEMBER]", "Send one guest away from this machine", find,
		func(ctx context.Context, v *invocation) error {
			d, err := units.ParseDuration(length)
			if err != nil {
				return cli.Usage("--for: %v", err)
			} else if d < time.Minute {
				return cli.Usage("--for: %s would end before the guest has left; give 1m or more", length)
			}
			if whole, _, indexed := strings.Cut(v.name, "/"); indexed {
				return cli.Usage("%.80q is one subtask or replica, and another would take its place; "+
					"send all of them away with `sublet evict %.80s`", v.name, whole)
			}
			eviction, err := v.findGuest(ctx, keyspace)
			if err != nil {
				return err
			}
			eviction.Until = timestamppb.New(time.Now().Add(d))
			req := &pb.OwnerRequest{Order: &pb.OwnerRequest_Evict{Evict: eviction}}
			loans, err := v.ask(ctx, func(int) *pb.OwnerRequest { return req })
			if ctx.Err() != nil {
				v.Tell("stopped waiting; an eviction that was made still holds, and `sublet lend` ends it")
			}
			defer v.tellOfParked(ctx)
			return v.report(loans, err, standingLines(loans))
		})
	cmd.Long = cmd.Short + ", and keep it away. NAME is a program or a task, as `sublet guests` lists it. " +
		"This returns once it is parked or gone; like the guests of a reclaim, it moves when another member has room. " +
		"`sublet lend` lets it back."
	cmd.Flags().StringVar(&keyspace, "keyspace", "", "the guest's keyspace, if several have that name")
	cmd.Flags().StringVar(&length, "for", "1d", "keep it away for this `DURATION`")
	return cmd
}

// findGuest changes nothing, so that a mistake costs no guest anything.
func (v *invocation) findGuest(ctx context.Context, keyspace string) (*pb.Eviction, error) {
	loans, err := v.guestsSince(ctx, time.Now())
	if err != nil {
		return nil, err
	}
	names, keyspaces, running := fleet.Set{}, fleet.Set{}, false
	for _, loan := range loans {
		running = running || loan.GetAgentRunning()
		for _, stay := range loan.GetGuests() {
			if stay.GetEnded() != nil || keyspace != "" && stay.GetKeyspace() != keyspace {
				continue
			}
			if names.Add(stay.GetName()); stay.GetName() == v.name {
				keyspaces.Add(stay.GetKeyspace())
			}
		}
	}
	missing := fmt.Sprintf("no guest called %.80q is here", v.name)
	if keyspace != "" {
		missing += fmt.Sprintf(" from the keyspace %.80q", keyspace)
	}
	switch found := keyspaces.Sorted(); {
	case !running:
		return nil, errors.New("the agent is not running, and only it can send one guest away; " +
			"start it, or have all guests stop with `sublet reclaim`")
	case len(found) > 1:
		return nil, cli.Usage("the keyspaces %s each have a %s here; choose one with --keyspace", cli.Some(found), v.name)
	case len(found) == 1:
		return &pb.Eviction{Keyspace: found[0], Name: v.name}, nil
	case len(names) == 0:
		return nil, errors.New(missing + "; `sublet guests` shows who is")
	}
	return nil, fmt.Errorf("%s; %s", missing, suggest.Hint(v.name, "guests", names.Sorted()))
}
