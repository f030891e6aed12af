package priority

import (
	"slices"

	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ranking is all that follows from the leader's accounts and the ledger.
// It never changes, so requests read it without a lock.
type ranking struct {
	accounting *pb.Accounting
	// changes is the tally's count when this was made.
	changes uint64
	// decay has the ledger's time and half-life, and none of its totals.
	decay    fairshare.Ledger
	weights  fairshare.Weights
	tree     fairshare.Tree
	values   map[fairshare.Association]float64
	used     map[fairshare.Association]fairshare.Resources
	balances map[string]fairshare.Balance
	table    table
}

func newRanking(accounting *pb.Accounting, ledger *fairshare.Ledger, changes uint64) (s *ranking, err error) {
	s = &ranking{
		accounting: accounting, changes: changes, decay: fairshare.Ledger{HalfLife: ledger.HalfLife, At: ledger.At},
		weights: fairshare.Weights{
			Core: accounting.GetCoreWeight(), GPU: accounting.GetGpuWeight(), MemoryGiB: accounting.GetMemoryGibWeight(),
		},
		tree: treeOf(accounting), used: map[fairshare.Association]fairshare.Resources{}, balances: ledger.Balances(),
	}
	for i, leaf := range s.tree.Leaves {
		used := ledger.Used(leaf.Association)
		s.used[leaf.Association], s.tree.Leaves[i].Usage = used, used.Weighted(s.weights)
	}
	if s.values, err = s.tree.Values(); err != nil {
		return nil, err
	}
	s.table = newTable(s.tree.Leaves, s.values, ledger.At)
	return s, nil
}

// treeOf has a leaf for each user that an account lists, and one at the root for each other user.
func treeOf(accounting *pb.Accounting) (tree fairshare.Tree) {
	orOne := func(shares *uint32) uint32 {
		if shares == nil {
			return 1
		}
		return *shares
	}
	listed := map[string]bool{}
	add := func(user, account string, shares uint32) {
		listed[user] = true
		tree.Leaves = append(tree.Leaves,
			fairshare.Leaf{Association: fairshare.Association{User: user, Account: account}, Shares: shares})
	}
	for _, a := range accounting.GetAccounts() {
		tree.Accounts = append(tree.Accounts,
			fairshare.Account{Name: a.GetName(), Parent: a.GetParent(), Shares: orOne(a.Shares)})
		for _, user := range a.GetUsers() {
			add(user.GetName(), a.GetName(), orOne(user.Shares))
		}
	}
	for _, user := range accounting.GetUsers() {
		if !listed[user] {
			add(user, "", 1)
		}
	}
	return tree
}

func (s *ranking) hasUser(name string) bool { return slices.Contains(s.accounting.GetUsers(), name) }
