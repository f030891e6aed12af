// Package fairshare ranks users by how little they have used of their shares, and keeps the decaying usage that it
// ranks them by.
//
// It does no I/O and reads no clock, and no value depends on the order in which a tree is listed.
package fairshare

import (
	"cmp"
	"fmt"
	"slices"
)

// maxUsage keeps every sum finite.
const maxUsage = 1e100

// Association is a user in an account. A user may have several. The empty account is the root.
type Association struct{ User, Account string }

// Compare orders associations by account, then by user.
func (a Association) Compare(b Association) int {
	return cmp.Or(cmp.Compare(a.Account, b.Account), cmp.Compare(a.User, b.User))
}

// Account is an inner node of the tree. The empty parent is the root.
type Account struct {
	Name, Parent string
	Shares       uint32
}

// Leaf is an association with its shares and its usage, in any unit that all leaves share.
type Leaf struct {
	Association
	Shares uint32
	Usage  float64
}

// Tree is everything that values depend on.
type Tree struct {
	Accounts []Account
	Leaves   []Leaf
}

type node struct {
	// An account has no User.
	Association
	shares, usage, weight float64
	children              []*node
}

// link checks the tree and returns its root.
// Children are in order of name, since the order of a sum decides its rounding.
func (t Tree) link() (*node, error) {
	accounts := slices.SortedFunc(slices.Values(t.Accounts), func(a, b Account) int { return cmp.Compare(a.Name, b.Name) })
	nodes := map[string]*node{"": {}}
	for _, a := range accounts {
		switch {
		case a.Name == "":
			return nil, fmt.Errorf("an account under %s has no name; give it one", describe(a.Parent))
		case nodes[a.Name] != nil:
			return nil, fmt.Errorf("%s is listed twice; remove or rename one", describe(a.Name))
		}
		nodes[a.Name] = &node{Association: Association{Account: a.Name}, shares: float64(a.Shares)}
	}
	for _, a := range accounts {
		parent := nodes[a.Parent]
		if parent == nil {
			return nil, fmt.Errorf("%s has the parent %.80q, which is no account; add it, or name another",
				describe(a.Name), a.Parent)
		}
		parent.children = append(parent.children, nodes[a.Name])
	}
	if err := checkRooted(accounts); err != nil {
		return nil, err
	}
	leaves := slices.SortedFunc(slices.Values(t.Leaves), func(a, b Leaf) int { return a.Compare(b.Association) })
	for i, leaf := range leaves {
		parent := nodes[leaf.Account]
		switch {
		case leaf.User == "":
			return nil, fmt.Errorf("a user in %s has no name; give them one", describe(leaf.Account))
		case parent == nil:
			return nil, fmt.Errorf("user %.80q is in %.80q, which is no account; add it, or name another",
				leaf.User, leaf.Account)
		case i > 0 && leaves[i-1].Association == leaf.Association:
			return nil, fmt.Errorf("user %.80q is listed twice in %s; remove one", leaf.User, describe(leaf.Account))
		case !(leaf.Usage >= 0 && leaf.Usage <= maxUsage):
			return nil, fmt.Errorf("user %.80q has the usage %g; give a number from 0 to %g", leaf.User, leaf.Usage, maxUsage)
		}
		parent.children = append(parent.children,
			&node{Association: leaf.Association, shares: float64(leaf.Shares), usage: leaf.Usage})
	}
	return nodes[""], nil
}

// checkRooted finds a cycle among accounts whose parents all exist.
func checkRooted(accounts []Account) error {
	parents := make(map[string]string, len(accounts))
	for _, a := range accounts {
		parents[a.Name] = a.Parent
	}
	// A climb may stop where an earlier one has been, which keeps a deep tree linear.
	climbedBy := make(map[string]string, len(accounts))
	for _, a := range accounts {
		name := a.Name
		for ; name != "" && climbedBy[name] == ""; name = parents[name] {
			climbedBy[name] = a.Name
		}
		if climbedBy[name] == a.Name {
			return fmt.Errorf("%s is its own ancestor, through its parent %.80q; break the cycle by giving it another parent",
				describe(name), parents[name])
		}
	}
	return nil
}

func describe(account string) string {
	if account == "" {
		return "the root"
	}
	return fmt.Sprintf("account %.80q", account)
}
