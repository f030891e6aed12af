package leader

import (
	"context"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// unseal opens a spec's secrets and seals them again for one member, so that they are never on the bus in the clear.
func (t *term) unseal(ctx context.Context, member string, req *pb.UnsealRequest) (*pb.UnsealReply, error) {
	if req.GetDirectory() != "" {
		return t.dumpKey(ctx, member, req)
	}
	secrets, err := read(ctx, t, func(s *control.State) ([]*pb.Secret, error) {
		return s.Grants.SecretsFor(member, req.GetSpec())
	})
	if err != nil {
		return nil, err
	}
	all := &pb.SecretValues{Values: map[string][]byte{}}
	for _, secret := range secrets {
		if all.Values[secret.GetName()], err = t.open(secret); err != nil {
			return nil, err
		}
	}
	sealed, err := seal.To(req.GetBoxKey(), all)
	return &pb.UnsealReply{Sealed: sealed}, err
}

// dumpKey derives the key to one program's or task's dumps from the fleet's, so that it is stored nowhere.
func (t *term) dumpKey(ctx context.Context, member string, req *pb.UnsealRequest) (*pb.UnsealReply, error) {
	work, err := read(ctx, t, func(s *control.State) (string, error) {
		return s.Grants.DumpsOf(member, req.GetDirectory())
	})
	if err != nil {
		return nil, err
	}
	sealed, err := seal.To(req.GetBoxKey(), wrapperspb.Bytes(t.SecretsKey.Derive("dumps of "+work)))
	return &pb.UnsealReply{Sealed: sealed}, err
}

func (t *term) open(secret *pb.Secret) ([]byte, error) {
	name, one := secret.GetName(), &pb.SecretValues{}
	if t.SecretsKey.Open(secret.GetSealed(), one) != nil || one.GetKeyspace() != secret.GetKeyspace() ||
		definition.CheckSecretValue(one.GetValues()[name]) != nil {
		return nil, fleet.Refuse(fleet.Conflict,
			"the secret %s cannot be opened; set it again with `sublet secret set %s`", name, name)
	}
	return one.GetValues()[name], nil
}

// pools is for the warm-pool service alone. Not even an admin is given a secret's value.
func (t *term) pools(ctx context.Context, caller string, req *pb.PoolListRequest) (*pb.PoolList, error) {
	if caller != fleet.WarmPool {
		return nil, fleet.Refuse(fleet.Forbidden, "only the %s service may ask that", fleet.WarmPool)
	}
	var secrets map[string]*pb.Secret
	list, err := read(ctx, t, func(s *control.State) (list *pb.PoolList, _ error) {
		list, secrets = s.Views.Pools(req.GetAfter())
		return list, nil
	})
	for _, entry := range list.GetPools() {
		pool, opened := entry.GetPool(), &pb.SecretValues{Values: map[string][]byte{}}
		for _, name := range []string{pool.GetCredential(), pool.GetWebhookSecret()} {
			value, err := t.open(secrets[fleet.Qualify(pool.GetWork().GetKeyspace(), name)])
			if opened.Values[name] = value; name != "" && err != nil {
				entry.Problem = err.Error()
			}
		}
		if entry.Sealed, err = seal.To(req.GetBoxKey(), opened); err != nil {
			return nil, fleet.Refuse(fleet.Invalid, "%v", err)
		}
	}
	return list, err
}
