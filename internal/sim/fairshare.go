package sim

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/sublet/sublet/internal/fairshare"
)

const (
	maxShareFileBytes = 64 << 20
	// shareFileRoot is what a file calls the root, which it need not list.
	shareFileRoot  = "root"
	shareFileShape = `write {"accounts": [{"name", "parent", "shares"}], ` +
		`"users": [{"name", "account", "shares", "usage"}]}`
)

type shareFile struct {
	Accounts []struct {
		Name, Parent string
		Shares       *float64
	}
	Users []struct {
		Name, Account string
		Shares        *float64
		Usage         float64
	}
}

// FairShare reads a JSON file of accounts and users, and returns each user's value.
// Someone who is in several accounts has a value for each, under USER/ACCOUNT.
func FairShare(path string) (map[string]float64, error) {
	text, err := readText(path, maxShareFileBytes)
	if err != nil {
		return nil, err
	}
	values, err := fairShare(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return values, nil
}

func fairShare(text string) (map[string]float64, error) {
	file, err := parseShareFile(text)
	if err != nil {
		return nil, err
	}
	tree, err := file.tree()
	if err != nil {
		return nil, err
	}
	values, err := tree.Values()
	if err != nil {
		return nil, err
	}
	listed := map[string]int{}
	for _, leaf := range tree.Leaves {
		listed[leaf.User]++
	}
	byName := make(map[string]float64, len(values))
	for _, leaf := range tree.Leaves {
		name := leaf.User
		if listed[name] > 1 {
			name += "/" + cmp.Or(leaf.Account, shareFileRoot)
		}
		if _, taken := byName[name]; taken {
			return nil, fmt.Errorf("%.80q is both a user's name and another's USER/ACCOUNT; rename one", name)
		}
		byName[name] = values[leaf.Association]
	}
	return byName, nil
}

func parseShareFile(text string) (file shareFile, err error) {
	err = json.Unmarshal([]byte(text), &file)
	line := func(offset int64) int { return 1 + strings.Count(text[:offset], "\n") }
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return file, fmt.Errorf("line %d is not JSON: %w; %s", line(syntax.Offset), err, shareFileShape)
	}
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return file, fmt.Errorf("line %d has an unexpected %.80s; %s", line(mistyped.Offset), mistyped.Value, shareFileShape)
	}
	if err == nil && len(file.Users) == 0 {
		err = errors.New("the file lists no users; " + shareFileShape)
	}
	return file, err
}

func (f shareFile) tree() (tree fairshare.Tree, err error) {
	account := func(name string) string {
		if name == shareFileRoot {
			return ""
		}
		return name
	}
	for _, a := range f.Accounts {
		shares, err := wholeShares("account", a.Name, a.Shares)
		switch {
		case err != nil:
			return tree, err
		case a.Name != shareFileRoot:
			tree.Accounts = append(tree.Accounts, fairshare.Account{Name: a.Name, Parent: account(a.Parent), Shares: shares})
		case a.Parent != "":
			return tree, fmt.Errorf("account %q is the top of the tree, and cannot have the parent %.80q; "+
				"remove that, or rename the account", a.Name, a.Parent)
		}
	}
	for _, u := range f.Users {
		shares, err := wholeShares("user", u.Name, u.Shares)
		if err != nil {
			return tree, err
		}
		tree.Leaves = append(tree.Leaves, fairshare.Leaf{
			Association: fairshare.Association{User: u.Name, Account: account(u.Account)}, Shares: shares, Usage: u.Usage,
		})
	}
	return tree, nil
}

// wholeShares gives one share where a file names none, as a fleet does.
func wholeShares(kind, name string, shares *float64) (uint32, error) {
	switch {
	case shares == nil:
		return 1, nil
	case *shares < 0 || *shares > math.MaxUint32 || *shares != math.Trunc(*shares):
		return 0, fmt.Errorf("%s %.80q has %g shares; give a whole number from 0 to %d",
			kind, name, *shares, uint32(math.MaxUint32))
	}
	return uint32(*shares), nil
}
