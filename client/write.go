package client

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (c *Client) write(ctx context.Context, verb string, req proto.Message) (*pb.WriteReply, error) {
	return call(ctx, c, verb, req, &pb.WriteReply{})
}

// Delete has programs and tasks stopped, and their directories and outputs removed. It returns once that is decided.
func (c *Client) Delete(ctx context.Context, names ...string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Delete, &pb.DeleteRequest{Key: newKey(), Keyspace: c.keyspace, Names: names})
}

// AwaitDeleted waits until a deleted program is gone.
// It returns false if an exclusive one must first wait out the lease of a member that is down.
func (c *Client) AwaitDeleted(ctx context.Context, name string) (gone bool, err error) {
	err = poll(ctx, pollEvery/4, func() (bool, error) {
		work, err := c.Show(ctx, name)
		if gone = Code(err) == NotFound || err == nil && !work.GetProgram().GetDeleting(); gone {
			return true, nil
		}
		reachable := func(p *pb.PlacementView) bool { return p.GetState() != pb.PlacementState_PLACEMENT_STATE_LOST }
		return len(work.GetPlacements()) > 0 && !slices.ContainsFunc(work.GetPlacements(), reachable) &&
			work.GetSpec().GetExclusive(), err
	})
	return gone, err
}

// Move starts to move NAME or NAME/INDEX, with its unit. While other moves are in the way, it is refused with TryLater.
// The reply names the move, unless the work was already on that member.
func (c *Client) Move(ctx context.Context, name, member string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Move, &pb.MoveRequest{Key: newKey(), Keyspace: c.keyspace, Name: name, Member: member})
}

// AwaitMove waits for a move's verdict. If another follows it, as one may a live move that failed, it is that one's.
func (c *Client) AwaitMove(ctx context.Context, id string) (move *pb.Move, err error) {
	err = poll(ctx, pollEvery, func() (bool, error) {
		if move, err = c.FindMove(ctx, id); move.GetFollowedBy() != "" {
			id = move.GetFollowedBy()
			return false, err
		}
		return move.GetEndedAt() != nil, err
	})
	return move, err
}

// Pin keeps a program on a member, and moves it there.
func (c *Client) Pin(ctx context.Context, name, member string) (*pb.WriteReply, error) {
	if err := fleet.CheckName(member); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "member: %v", err)
	}
	return c.write(ctx, bus.Pin, &pb.PinRequest{Key: newKey(), Keyspace: c.keyspace, Name: name, Member: member})
}

// Unpin lets a program go anywhere again.
func (c *Client) Unpin(ctx context.Context, name string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Pin, &pb.PinRequest{Key: newKey(), Keyspace: c.keyspace, Name: name})
}

func (c *Client) cordon(ctx context.Context, member string, how pb.Cordon) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Cordon, &pb.CordonRequest{Key: newKey(), Member: member, Cordon: how})
}

// Cordon keeps new work off a member.
func (c *Client) Cordon(ctx context.Context, member string) (*pb.WriteReply, error) {
	return c.cordon(ctx, member, pb.Cordon_CORDON_SET)
}

// Uncordon lifts a cordon or a drain.
func (c *Client) Uncordon(ctx context.Context, member string) (*pb.WriteReply, error) {
	return c.cordon(ctx, member, pb.Cordon_CORDON_LIFT)
}

// Drain cordons a member and forces its guests off. It returns once that is decided.
func (c *Client) Drain(ctx context.Context, member string) (*pb.WriteReply, error) {
	return c.cordon(ctx, member, pb.Cordon_CORDON_DRAIN)
}

// AwaitDrained waits until no guest runs on a member, or it is down or no longer drained, and returns it as it is then.
// That is nil if it is no longer in the fleet.
func (c *Client) AwaitDrained(ctx context.Context, name string) (member *pb.MemberView, err error) {
	err = poll(ctx, pollEvery, func() (bool, error) {
		members, err := c.Members(ctx, MemberOptions{Names: []string{name}})
		member = nil
		if i := slices.IndexFunc(members, func(m *pb.MemberView) bool { return m.GetName() == name }); i >= 0 {
			member = members[i]
		}
		return member.GetGuests() == 0 || !member.GetDraining() || member.GetState() != pb.MemberState_MEMBER_STATE_UP, err
	})
	return member, err
}

// Set changes settings, all or none.
func (c *Client) Set(ctx context.Context, values map[string]string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Set, &pb.SetRequest{Key: newKey(), Values: values})
}

// Reform has a lockstep group stop, and start again on the best set of members. It returns once that is decided.
func (c *Client) Reform(ctx context.Context, name string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Reform, &pb.ReformRequest{Key: newKey(), Keyspace: c.keyspace, Name: name})
}

// MaxSecretBytes is the size of the largest value that SetSecret takes.
const MaxSecretBytes = definition.MaxSecretBytes

func (c *Client) secrets(ctx context.Context) (*pb.SecretList, error) {
	return call(ctx, c, bus.Secrets, &pb.ListRequest{Keyspace: c.keyspace}, &pb.SecretList{})
}

// Secrets lists the keyspace's secrets. Nothing returns their values.
func (c *Client) Secrets(ctx context.Context) ([]*pb.Secret, error) {
	list, err := c.secrets(ctx)
	return list.GetSecrets(), err
}

// SetSecret encrypts a value here, and stores it in the keyspace.
func (c *Client) SetSecret(ctx context.Context, name string, value []byte) (*pb.WriteReply, error) {
	if err := cmp.Or(definition.CheckSecretName(name), definition.CheckSecretValue(value)); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	list, err := c.secrets(ctx)
	if err != nil {
		return nil, err
	}
	sealed, err := seal.To(list.GetBoxKey(),
		&pb.SecretValues{Keyspace: c.keyspace, Values: map[string][]byte{name: value}})
	if err != nil {
		return nil, err
	}
	return c.write(ctx, bus.Secret, &pb.SecretRequest{Key: newKey(), Keyspace: c.keyspace, Name: name, Sealed: sealed})
}

// DeleteSecret removes a secret that no work uses.
func (c *Client) DeleteSecret(ctx context.Context, name string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Secret, &pb.SecretRequest{Key: newKey(), Keyspace: c.keyspace, Name: name})
}
