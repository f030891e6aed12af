package fleet

import (
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Accounts is their table, with its index by user.
type Accounts struct {
	Table[*pb.Account]
	of multimap
}

func (as *Accounts) changed(before, after *pb.Account) {
	relink(before, after, func(a *pb.Account, linked bool) {
		for _, user := range a.GetUsers() {
			as.of.link(user.GetName(), a.GetName(), linked)
		}
	})
}

// Lists reports whether an account has a user.
func (as *Accounts) Lists(account, user string) bool { return as.of[user].Has(account) }

// Of returns a user's accounts, by name.
func (as *Accounts) Of(user string) []string { return as.of[user].Sorted() }

// Charged is what some work is charged to: the account that it names, or else its user's first, or else the root,
// which is "".
func (as *Accounts) Charged(work *pb.Program) string {
	if work.GetAccount() != "" || len(as.of[work.GetUser()]) == 0 {
		return work.GetAccount()
	}
	return as.Of(work.GetUser())[0]
}

// Ancestry returns an account and those above it.
func (as *Accounts) Ancestry(name string) (accounts []*pb.Account) {
	for a := as.Get(name); a != nil && len(accounts) < as.Len(); a = as.Get(a.GetParent()) {
		accounts = append(accounts, a)
	}
	return accounts
}

// Urgent reports whether an account, or one above it, may use the best priorities.
func (as *Accounts) Urgent(account string) bool {
	return slices.ContainsFunc(as.Ancestry(account), (*pb.Account).GetUrgent)
}
