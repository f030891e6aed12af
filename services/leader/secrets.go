package leader

import (
	"context"

	"github.com/sublet/sublet/internal/control"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// unseal opens a spec's secrets and seals them again for one member, so that they are never on the bus in the clear.
func (t *term) unseal(ctx context.Context, member string, req *pb.UnsealRequest) (*pb.UnsealReply, error) {
	secrets, err := read(ctx, t, func(s *control.State) ([]*pb.Secret, error) { return s.SecretsFor(member, req.GetSpec()) })
	if err != nil {
		return nil, err
	}
	all := &pb.SecretValues{Values: map[string][]byte{}}
	for _, secret := range secrets {
		name, one := secret.GetName(), &pb.SecretValues{}
		if t.SecretsKey.Open(secret.GetSealed(), one) != nil || one.GetKeyspace() != secret.GetKeyspace() || fleet.CheckSecretValue(one.GetValues()[name]) != nil {
			return nil, fleet.Refuse(fleet.Conflict, "the secret %s cannot be opened; set it again with `sublet secret set %s`", name, name)
		}
		all.Values[name] = one.GetValues()[name]
	}
	sealed, err := seal.To(req.GetBoxKey(), all)
	return &pb.UnsealReply{Sealed: sealed}, err
}
