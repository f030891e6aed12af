package request

import (
	"cmp"
	"slices"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxSecretsPerKeyspace = 256
	// sealing is more than a seal and the names inside it add to a value.
	sealing = 512
)

// Secret stores or deletes a value that its caller has sealed. The core never sees one open.
func (s *Commands) Secret(caller string, req *pb.SecretRequest) (*pb.WriteReply, error) {
	keyspace, name := req.GetKeyspace(), req.GetName()
	if err := cmp.Or(fleet.CheckName(keyspace), definition.CheckSecretName(name)); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	secret := &pb.Secret{Keyspace: keyspace, Name: name, Sealed: req.GetSealed(), SetBy: caller, SetAt: s.Timestamp()}
	old, user := s.Doc.Secrets.Get(fleet.SecretID(secret)), s.secretUser(keyspace, name)
	result, note := "set", ""
	switch deleting := len(req.GetSealed()) == 0; {
	case deleting && old == nil:
		return nil, fleet.Refuse(fleet.NotFound, "%s", s.Doc.Find.NoSecret(keyspace, name))
	case deleting && user != "":
		return nil, fleet.Refuse(fleet.Conflict,
			"%s uses %s, and could not start again without it; change or delete that first", user, name)
	case deleting:
		result = "deleted"
		s.Doc.Secrets.Delete(fleet.SecretID(secret))
	case len(req.GetSealed()) > definition.MaxSecretBytes+sealing:
		return nil, fleet.Refuse(fleet.Invalid, "the value of %s is too large", name)
	case old == nil && len(s.Doc.Find.SecretsIn(keyspace)) >= maxSecretsPerKeyspace:
		return nil, fleet.Refuse(fleet.Conflict, "keyspace %s has %d secrets, which is the limit; delete one",
			keyspace, maxSecretsPerKeyspace)
	default:
		if s.Doc.Secrets.Put(secret); user != "" {
			note = "(guests that are running keep the old value until they next start)"
		}
	}
	s.Emit(&pb.Event{Kind: "secret." + result, Keyspace: keyspace, Name: name, Actor: caller},
		"the secret %s is %s", name, result)
	return commit.Effect(name, result, note), nil
}

// secretUser names a program or task that needs a secret, or returns "".
func (s *Commands) secretUser(keyspace, name string) string {
	uses := func(spec string) bool { return slices.Contains(s.Doc.Specs.Get(spec).GetSecrets(), name) }
	for _, program := range s.Doc.Find.ProgramNames(keyspace) {
		id := fleet.Qualify(keyspace, program)
		if uses(s.Doc.Programs.Get(id).GetSpec()) ||
			slices.ContainsFunc(s.Doc.Replicas(id), func(p *pb.Placement) bool { return uses(p.GetSpec()) }) {
			return program
		}
	}
	for _, pool := range s.Doc.Pools.All() {
		if pool.GetWork().GetKeyspace() == keyspace && slices.Contains(
			append([]string{pool.GetCredential(), pool.GetWebhookSecret()}, pool.GetSpec().GetSecrets()...), name) {
			return pool.GetWork().GetName()
		}
	}
	for _, t := range s.Doc.Tasks.Active() {
		if t.GetWork().GetKeyspace() == keyspace && uses(t.GetWork().GetSpec()) {
			return t.GetWork().GetName()
		}
	}
	return ""
}
