package client

import (
	"cmp"
	"context"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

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
	sealed, err := seal.To(list.GetBoxKey(), &pb.SecretValues{Keyspace: c.keyspace, Values: map[string][]byte{name: value}})
	if err != nil {
		return nil, err
	}
	return c.write(ctx, bus.Secret, &pb.SecretRequest{Key: newKey(), Keyspace: c.keyspace, Name: name, Sealed: sealed})
}

// DeleteSecret removes a secret that no work uses.
func (c *Client) DeleteSecret(ctx context.Context, name string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Secret, &pb.SecretRequest{Key: newKey(), Keyspace: c.keyspace, Name: name})
}
