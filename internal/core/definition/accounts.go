package definition

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The limits on accounts keep them all within one message.
const (
	maxAccounts     = 1000
	maxAccountDepth = 16
	maxAccountBytes = 200 << 10
	rootAccount     = "root"
)

func completeAccount(given *pb.Account) (*pb.Definition, error) {
	a := proto.CloneOf(given)
	if a.Shares = cmp.Or(a.Shares, new(uint32(1))); strings.EqualFold(a.GetParent(), rootAccount) {
		a.Parent = ""
	}
	switch err := fleet.CheckName(a.GetName()); {
	case a.GetName() == "":
		return nil, wrong("name", "is missing; every account needs one")
	case err != nil:
		return nil, &FieldError{"name", err}
	case strings.EqualFold(a.GetName(), rootAccount):
		return nil, wrong("name", "root is the top of the tree, which is always there; choose another")
	}
	seen := fleet.Set{}
	for _, user := range a.GetUsers() {
		if err := fleet.CheckName(user.GetName()); err != nil {
			return nil, &FieldError{"users", err}
		}
		if seen.Has(user.GetName()) {
			return nil, wrong("users", "lists %s twice; keep one", user.GetName())
		}
		seen.Add(user.GetName())
		user.Shares = cmp.Or(user.Shares, new(uint32(1)))
	}
	return &pb.Definition{Account: a}, nil
}

// CheckAccounts says what would be wrong with the tree once these accounts were applied, and which of them is at fault.
func CheckAccounts(d *fleet.Document, applied []*pb.Account) (int, error) {
	tree, size := map[string]*pb.Account{}, 0
	for i, a := range applied {
		if tree[a.GetName()] != nil {
			return i, wrong("name", "the account %s is defined twice; keep one", a.GetName())
		}
		tree[a.GetName()] = a
	}
	var names []string
	for _, a := range append(d.Accounts.All(), applied...) {
		if tree[a.GetName()] = cmp.Or(tree[a.GetName()], a); tree[a.GetName()] == a {
			names, size = append(names, a.GetName()), size+proto.Size(a)
		}
	}
	if len(names) > maxAccounts || size > maxAccountBytes {
		return 0, wrong("users", "the fleet would have more than %d accounts, or their lists would be too long; delete some",
			maxAccounts)
	}
	for i, a := range applied {
		for path := []string{a.GetName()}; a.GetParent() != ""; a = tree[a.GetParent()] {
			switch parent := a.GetParent(); {
			case tree[parent] == nil:
				others := slices.DeleteFunc(names, func(name string) bool { return slices.Contains(path, name) })
				return i, wrong("parent", "there is no account %.80q; %s", parent, suggest.Hint(parent, "accounts", others))
			case slices.Contains(path, parent):
				return i, wrong("parent", "makes a circle, %s; break it", strings.Join(append(path, parent), " in "))
			case len(path) == maxAccountDepth:
				return i, wrong("parent", "nests accounts more than %d deep; flatten them", maxAccountDepth)
			}
			path = append(path, a.GetParent())
		}
	}
	return 0, nil
}
