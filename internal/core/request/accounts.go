package request

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (s *Definitions) checkAccounts(defs []*pb.Definition) error {
	var accounts []*pb.Account
	var positions []int
	for i, def := range defs {
		if def.GetAccount() != nil {
			accounts, positions = append(accounts, def.GetAccount()), append(positions, i)
		}
	}
	if len(accounts) == 0 {
		return nil
	}
	if i, err := definition.CheckAccounts(s.Doc, accounts); err != nil {
		return refuseDefinition(positions[i], err)
	}
	return nil
}

func (s *Definitions) applyAccount(caller string, a *pb.Account, dryRun bool) *pb.Effect {
	effect := &pb.Effect{Name: a.GetName(), Result: "updated"}
	for _, user := range a.GetUsers() {
		effect.Note = cmp.Or(s.identities.NoUserNote(user.GetName()), effect.GetNote())
	}
	switch old := s.Doc.Accounts.Get(a.GetName()); {
	case old == nil:
		effect.Result = "created"
	case proto.Equal(old, a):
		effect.Result = "unchanged"
		return effect
	}
	if !dryRun {
		s.Doc.Accounts.Put(a)
		s.accountChanged(caller, a.GetName(), effect.GetResult())
	}
	return effect
}

func (s *Definitions) accountChanged(caller, name, how string) {
	s.queue.AccountsChanged = true
	s.Emit(&pb.Event{Kind: "account." + how, Name: name, Actor: caller}, "the account %s is %s", name, how)
}

func (s *Definitions) checkAccountDeletion(caller, name string, with []string) error {
	for _, a := range s.Doc.Accounts.All() {
		if a.GetParent() == name && !slices.Contains(with, a.GetName()) {
			return fleet.Refuse(fleet.Conflict, "the account %s has %s in it; delete both, or give that another parent",
				name, a.GetName())
		}
	}
	return s.Doc.Rights(caller).NeedAdmin("delete an account")
}

// checkStanding says why some work may not have its account or its priority.
// earlier are the definitions before it in its request.
func (s *Definitions) checkStanding(caller string, work *pb.Program, earlier []*pb.Definition) error {
	name, user := work.GetAccount(), work.GetUser()
	listed := s.Doc.Accounts.Lists(name, user) || slices.ContainsFunc(earlier, func(def *pb.Definition) bool {
		return def.GetAccount().GetName() == name &&
			slices.ContainsFunc(def.GetAccount().GetUsers(), func(u *pb.AccountUser) bool { return u.GetName() == user })
	})
	if name != "" && !listed {
		return field("account", "%s is in no account %.80q; %s",
			user, name, suggest.Hint(name, "accounts of theirs", s.Doc.Accounts.Of(user)))
	}
	if work.GetPriority() < fleet.DefaultPriority && !s.Doc.Rights(caller).Admin &&
		!s.Doc.Accounts.Urgent(s.Doc.Accounts.Charged(work)) {
		return field("priority", "under %d is for admins, and for accounts that have urgent: true; use %[1]d or more",
			fleet.DefaultPriority)
	}
	return nil
}
