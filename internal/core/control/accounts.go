package control

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (s *State) checkAccounts(defs []*pb.Definition) error {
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
	if i, err := s.doc.CheckAccounts(accounts); err != nil {
		return refuseDefinition(positions[i], err)
	}
	return nil
}

func (s *State) applyAccount(caller string, a *pb.Account, dryRun bool) *pb.Effect {
	effect := &pb.Effect{Name: a.GetName(), Result: "updated"}
	for _, user := range a.GetUsers() {
		effect.Note = cmp.Or(s.noUserNote(user.GetName()), effect.GetNote())
	}
	switch old := s.doc.Accounts.Get(a.GetName()); {
	case old == nil:
		effect.Result = "created"
	case proto.Equal(old, a):
		effect.Result = "unchanged"
		return effect
	}
	if !dryRun {
		s.doc.Accounts.Put(a)
		s.accountChanged(caller, a.GetName(), effect.GetResult())
	}
	return effect
}

func (s *State) accountChanged(caller, name, how string) {
	s.accountsChanged = true
	s.emit(&pb.Event{Kind: "account." + how, Name: name, Actor: caller}, "the account %s is %s", name, how)
}

// followAccounts comes once for a whole request, which may change many.
func (s *State) followAccounts() {
	if s.accountsChanged {
		s.accountsChanged = false
		s.queue.Recompute(queue.Recompute{AllAccounts: true, Tasks: true})
	}
}

func (s *State) checkAccountDeletion(caller, name string, with []string) error {
	for _, a := range s.doc.Accounts.All() {
		if a.GetParent() == name && !slices.Contains(with, a.GetName()) {
			return fleet.Refuse(fleet.Conflict, "the account %s has %s in it; delete both, or give that another parent", name, a.GetName())
		}
	}
	return s.doc.Rights(caller).NeedAdmin("delete an account")
}

func (s *State) urgent(account string) bool {
	return slices.ContainsFunc(s.doc.Lineage(account), (*pb.Account).GetUrgent)
}

// checkStanding says why some work may not have its account or its priority. earlier are the definitions before it in its request.
func (s *State) checkStanding(caller string, work *pb.Program, earlier []*pb.Definition) error {
	name, user := work.GetAccount(), work.GetUser()
	listed := s.doc.Lists(name, user) || slices.ContainsFunc(earlier, func(def *pb.Definition) bool {
		return def.GetAccount().GetName() == name && slices.ContainsFunc(def.GetAccount().GetUsers(), func(u *pb.AccountUser) bool { return u.GetName() == user })
	})
	if name != "" && !listed {
		return field("account", "%s is in no account %.80q; %s", user, name, suggest.Hint(name, "accounts of theirs", s.doc.AccountsOf(user)))
	}
	if work.GetPriority() < fleet.DefaultPriority && !s.doc.Rights(caller).Admin && !s.urgent(s.doc.AccountOf(work)) {
		return field("priority", "under %d is for admins, and for accounts that have urgent: true; use %[1]d or more", fleet.DefaultPriority)
	}
	return nil
}
