package control

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxSecretsPerKeyspace = 256
	// sealing is more than a seal and the names inside it add to a value.
	sealing = 512
)

// secret stores or deletes a value that its caller has sealed. The core never sees one open.
func (s *State) secret(caller string, req *pb.SecretRequest) (*pb.WriteReply, error) {
	keyspace, name := req.GetKeyspace(), req.GetName()
	if err := cmp.Or(fleet.CheckName(keyspace), fleet.CheckSecretName(name)); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	secret := &pb.Secret{Keyspace: keyspace, Name: name, Sealed: req.GetSealed(), SetBy: caller, SetAt: s.timestamp()}
	old, user := s.doc.Secrets.Get(fleet.SecretID(secret)), s.secretUser(keyspace, name)
	result, note := "set", ""
	switch deleting := len(req.GetSealed()) == 0; {
	case deleting && old == nil:
		return nil, fleet.Refuse(fleet.NotFound, "%s", s.noSecret(keyspace, name))
	case deleting && user != "":
		return nil, fleet.Refuse(fleet.Conflict, "%s uses %s, and could not start again without it; change or delete that first", user, name)
	case deleting:
		result = "deleted"
		s.doc.Secrets.Delete(fleet.SecretID(secret))
	case len(req.GetSealed()) > fleet.MaxSecretBytes+sealing:
		return nil, fleet.Refuse(fleet.Invalid, "the value of %s is too large", name)
	case old == nil && len(s.doc.SecretsIn(keyspace)) >= maxSecretsPerKeyspace:
		return nil, fleet.Refuse(fleet.Conflict, "keyspace %s has %d secrets, which is the limit; delete one", keyspace, maxSecretsPerKeyspace)
	default:
		if s.doc.Secrets.Put(secret); user != "" {
			note = "(guests that are running keep the old value until they next start)"
		}
	}
	s.emit(&pb.Event{Kind: "secret." + result, Keyspace: keyspace, Name: name, Actor: caller}, "the secret %s is %s", name, result)
	return effect(name, result, note), nil
}

// secretUser names a program or task that needs a secret, or returns "".
func (s *State) secretUser(keyspace, name string) string {
	uses := func(spec string) bool { return slices.Contains(s.doc.Specs.Get(spec).GetSecrets(), name) }
	for _, program := range s.doc.ProgramNames(keyspace) {
		id := fleet.Qualify(keyspace, program)
		if uses(s.doc.Programs.Get(id).GetSpec()) || slices.ContainsFunc(s.doc.Replicas(id), func(p *pb.Placement) bool { return uses(p.GetSpec()) }) {
			return program
		}
	}
	for _, pool := range s.doc.Pools.All() {
		if pool.GetWork().GetKeyspace() == keyspace && slices.Contains(append([]string{pool.GetCredential(), pool.GetWebhookSecret()}, pool.GetSpec().GetSecrets()...), name) {
			return pool.GetWork().GetName()
		}
	}
	for _, t := range s.doc.ActiveTasks() {
		if t.GetWork().GetKeyspace() == keyspace && uses(t.GetWork().GetSpec()) {
			return t.GetWork().GetName()
		}
	}
	return ""
}

func (s *State) noSecret(keyspace, name string) string {
	var names []string
	for _, secret := range s.doc.SecretsIn(keyspace) {
		names = append(names, secret.GetName())
	}
	return "keyspace " + keyspace + " has no secret " + name + "; " + suggest.Hint(name, "secrets", names)
}

// Secrets lists a keyspace's secrets, without their values.
func (s *State) Secrets(keyspace string) []*pb.Secret {
	secrets := s.doc.SecretsIn(keyspace)
	for i, secret := range secrets {
		secrets[i] = proto.CloneOf(secret)
		secrets[i].Sealed = nil
	}
	return secrets
}

// DumpsOf names the work whose stored dumps a member may open, by the directory for which it has an order.
func (s *State) DumpsOf(member, directory string) (work string, err error) {
	hasOrder := s.ordered(member, func(o *pb.Order) bool {
		work = fmt.Sprintf("%s.%d", fleet.Qualify(o.GetKeyspace(), o.GetName()), o.GetSerial())
		return o.GetDirectory().GetName() == directory
	})
	if !hasOrder {
		return "", fleet.Refuse(fleet.Forbidden, "%s has no order for the directory %.80q", member, directory)
	}
	return work, nil
}

// SecretsFor returns a spec's secrets, still sealed, to a member that has been ordered to run it or its setup.
func (s *State) SecretsFor(member, id string) ([]*pb.Secret, error) {
	if !s.ordered(member, func(o *pb.Order) bool { return o.GetSpec() == id && o.GetGoal() != pb.Goal_GOAL_STOP }) {
		return nil, fleet.Refuse(fleet.Forbidden, "%s has no order to run spec %.40q", member, id)
	}
	spec := s.doc.Specs.Get(id)
	secrets := make([]*pb.Secret, len(spec.GetSecrets()))
	for i, name := range spec.GetSecrets() {
		if secrets[i] = s.doc.Secrets.Get(fleet.Qualify(spec.GetKeyspace(), name)); secrets[i] == nil {
			return nil, fleet.Refuse(fleet.NotFound, "%s", s.noSecret(spec.GetKeyspace(), name))
		}
	}
	return secrets, nil
}
