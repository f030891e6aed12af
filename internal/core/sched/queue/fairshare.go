package queue

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/fairshare"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// FairShareName is the name of that plugin.
const FairShareName = "fairshare"

// FairShare holds the priority service's last table.
// A user who is not in it has used nothing, and so has the best value.
type FairShare struct {
	plugin.Base
	doc    *fleet.Document
	values map[Association]float64
	// leaves are what the service has ranked, if it has sent them.
	leaves []fairshare.Leaf
}

// Precedence is unavailable for a task whose account its user has left.
func (f *FairShare) Precedence(t *plugin.Task) (float64, error) {
	if t.Account != "" && !f.doc.Accounts.Lists(t.Account, t.User) {
		return 0, plugin.Unavailable("the account " + t.Account + " no longer lists " + t.User)
	}
	return 0, nil
}

// Standing scales an association's value.
func (f *FairShare) Standing(a Association) float64 {
	value, known := f.values[a]
	if !known {
		value = 1
	}
	return value * f.doc.Settings().Queue.FairShare.Hours()
}

// Receive takes a FairShares message.
func (f *FairShare) Receive(data []byte) (plugin.Recompute, error) {
	table := &pb.FairShares{}
	if err := proto.Unmarshal(data, table); err != nil {
		return plugin.Recompute{}, err
	}
	f.values, f.leaves = make(map[Association]float64, len(table.GetValues())), nil
	for _, share := range table.GetValues() {
		a := Association{User: share.GetUser(), Account: share.GetAccount()}
		if value := share.GetValue(); value >= 0 && value <= 1 {
			f.values[a] = value
		}
		if table.GetCountedUntil() != nil {
			f.leaves = append(f.leaves,
				fairshare.Leaf{Association: fairshare.Association(a), Shares: share.GetShares(), Usage: share.GetUsage()})
		}
	}
	return plugin.Recompute{Standings: true}, nil
}

// Query gives the values by user, with the account after a slash.
func (f *FairShare) Query() any {
	values := map[string]float64{}
	for a, value := range f.values {
		if a.Account != "" {
			a.User += "/" + a.Account
		}
		values[a.User] = value
	}
	return values
}

// CanRank reports whether the table has the usage that it was made from.
func (f *FairShare) CanRank() bool { return f != nil && len(f.leaves) > 0 }

// Rank works the values out as the service would, had it also counted this usage.
// If the accounts have changed so that they do not fit the table, the values stay until the next one comes.
func (f *FairShare) Rank(uncounted map[fairshare.Association]float64) {
	tree := fairshare.Tree{Leaves: slices.Clone(f.leaves)}
	for i, leaf := range tree.Leaves {
		tree.Leaves[i].Usage = max(leaf.Usage+uncounted[leaf.Association], 0)
	}
	for _, a := range f.doc.Accounts.All() {
		tree.Accounts = append(tree.Accounts,
			fairshare.Account{Name: a.GetName(), Parent: a.GetParent(), Shares: *cmp.Or(a.Shares, new(uint32(1)))})
	}
	if values, err := tree.Values(); err == nil {
		for a, value := range values {
			f.values[Association(a)] = value
		}
	}
}
