package fairshare

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func leaf(user, account string, shares uint32, usage float64) Leaf {
	return Leaf{Association{user, account}, shares, usage}
}

func values(t interface{ Fatal(...any) }, tree Tree) map[Association]float64 {
	got, err := tree.Values()
	if err != nil {
		t.Fatal(err)
	}
	return got
}

func TestValues(t *testing.T) {
	for name, c := range map[string]struct {
		accounts []Account
		leaves   []Leaf
		want     []float64
	}{
		"equal accounts are merged": {
			[]Account{{"X", "", 2}, {"Y", "", 1}},
			[]Leaf{leaf("a", "X", 1, 30), leaf("b", "X", 1, 10), leaf("c", "Y", 1, 15), leaf("d", "Y", 1, 5)},
			[]float64{0.5, 1, 0.5, 1},
		},
		"an idle user waits behind a lighter account": {
			[]Account{{"X", "", 1}, {"Y", "", 1}},
			[]Leaf{leaf("a", "X", 1, 90), leaf("b", "X", 1, 0), leaf("c", "Y", 1, 20), leaf("d", "Y", 1, 10)},
			[]float64{0.25, 0.5, 0.75, 1},
		},
		"a user goes before an equal account": {
			[]Account{{"X", "", 1}}, []Leaf{leaf("a", "X", 1, 7), leaf("z", "", 1, 7)}, []float64{0.5, 1},
		},
		"idle users tie whatever their shares": {
			nil, []Leaf{leaf("a", "", 1, 0), leaf("b", "", 50, 0), leaf("c", "", 900, 1), leaf("d", "", 0, 0)},
			[]float64{1, 1, 0.5, 0.25},
		},
		"no shares is last only in its own list": {
			[]Account{{"X", "", 9}, {"Y", "", 1}}, []Leaf{leaf("a", "X", 0, 1), leaf("b", "Y", 1, 1)}, []float64{1, 0.5},
		},
		"rounding splits no tie": {
			nil, []Leaf{leaf("a", "", 1, 0.1), leaf("b", "", 3, 0.3)}, []float64{1, 1},
		},
		"a user has a value in each account, at any depth": {
			[]Account{{"X", "", 1}, {"Y", "X", 1}, {"Z", "X", 1}, {"empty", "", 1}},
			[]Leaf{leaf("a", "Y", 1, 2), leaf("a", "Z", 1, 1)}, []float64{0.5, 1},
		},
		"nobody": {},
	} {
		want := map[Association]float64{}
		for i, l := range c.leaves {
			want[l.Association] = c.want[i]
		}
		if got := values(t, Tree{c.accounts, c.leaves}); !maps.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}

func TestBadTreesAreRefused(t *testing.T) {
	for want, tree := range map[string]Tree{
		`"X" is listed twice`:             {Accounts: []Account{{"X", "", 1}, {"X", "", 2}}},
		`parent "Y", which is no account`: {Accounts: []Account{{"X", "Y", 1}}},
		`"X" is its own ancestor`:         {Accounts: []Account{{"X", "X", 1}}},
		`"Y" is its own ancestor`:         {Accounts: []Account{{"X", "Y", 1}, {"Y", "Z", 1}, {"Z", "Y", 1}}},
		`an account under the root has`:   {Accounts: []Account{{}}},
		`a user in the root has no name`:  {Leaves: []Leaf{{}}},
		`in "X", which is no account`:     {Leaves: []Leaf{leaf("a", "X", 1, 0)}},
		`"a" is listed twice in the root`: {Leaves: []Leaf{leaf("a", "", 1, 0), leaf("b", "", 1, 0), leaf("a", "", 1, 0)}},
		`usage -1`:                        {Leaves: []Leaf{leaf("a", "", 1, -1)}},
		`usage NaN`:                       {Leaves: []Leaf{leaf("a", "", 1, math.NaN())}},
	} {
		if _, err := tree.Values(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// anyTree draws small numbers, which makes ties common.
func anyTree(t *rapid.T) (tree Tree) {
	names, shares := []string{""}, rapid.Uint32Range(0, 3)
	for i := range rapid.IntRange(0, 6).Draw(t, "accounts") {
		tree.Accounts = append(tree.Accounts,
			Account{fmt.Sprint("A", i), rapid.SampledFrom(names).Draw(t, "parent"), shares.Draw(t, "shares")})
		names = append(names, fmt.Sprint("A", i))
	}
	for i := range rapid.IntRange(1, 12).Draw(t, "leaves") {
		usage := float64(rapid.IntRange(0, 6).Draw(t, "usage")) / 10
		tree.Leaves = append(tree.Leaves,
			leaf(fmt.Sprint("u", i), rapid.SampledFrom(names).Draw(t, "account"), shares.Draw(t, "shares"), usage))
	}
	return tree
}

func TestAValueCountsThoseWhoAreNotAhead(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tree := anyTree(t)
		got := values(t, tree)
		for _, l := range tree.Leaves {
			notAhead := 0
			for _, other := range got {
				if other <= got[l.Association] {
					notAhead++
				}
			}
			if notAhead == 0 || got[l.Association] != float64(notAhead)/float64(len(tree.Leaves)) {
				t.Fatalf("%v in %v", l, got)
			}
		}
	})
}

func TestNeitherOrderNorDecayChangesAValue(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tree := anyTree(t)
		other := Tree{
			rapid.Permutation(tree.Accounts).Draw(t, "accounts"), slices.Clone(rapid.Permutation(tree.Leaves).Draw(t, "leaves")),
		}
		for i := range other.Leaves {
			other.Leaves[i].Usage /= 8
		}
		if got, want := values(t, other), values(t, tree); !maps.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestOfTwoSiblingsTheMoreDeservingGoesFirst(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tree := anyTree(t)
		got := values(t, tree)
		for _, a := range tree.Leaves {
			for _, b := range tree.Leaves {
				deserves := float64(a.Shares)*b.Usage > float64(b.Shares)*a.Usage+1e-9
				if a.Account == b.Account && deserves && got[a.Association] <= got[b.Association] {
					t.Fatalf("%v is not ahead of %v in %v", a, b, got)
				}
			}
		}
	})
}
