package fairshare

import (
	"cmp"
	"math"
	"slices"
)

// Values gives every leaf its rank as a fraction: above 0, and 1 for whoever should go first.
// This is the weighted walk of flux-accounting. Since only ratios of usage count, decay alone never changes a value.
func (t Tree) Values() (map[Association]float64, error) {
	root, err := t.link()
	if err != nil {
		return nil, err
	}
	root.weigh()
	r := ranking{values: make(map[Association]float64, len(t.Leaves)), leaves: len(t.Leaves)}
	r.visit(root.children)
	return r.values, nil
}

// weigh sums an account's usage, and weighs everything beneath it among its siblings.
func (n *node) weigh() {
	var shares float64
	for _, child := range n.children {
		child.weigh()
		shares += child.shares
		n.usage += child.usage
	}
	for _, child := range n.children {
		switch {
		case child.shares == 0:
			child.weight = 0
		case child.usage == 0:
			child.weight = math.Inf(1)
		default:
			child.weight = (child.shares / shares) / (child.usage / n.usage)
		}
	}
}

// tied allows for rounding, which would otherwise split a true tie.
func tied(a, b float64) bool { return a == b || math.Abs(a-b) < 0x1p-52*max(1, a, b) }

type ranking struct {
	values map[Association]float64
	leaves int
}

// visit ranks a list depth first.
// Within a tie users go first and share a value, and the accounts' children form one list.
func (r ranking) visit(list []*node) {
	slices.SortFunc(list, func(a, b *node) int { return cmp.Compare(b.weight, a.weight) })
	for len(list) > 0 {
		size := 1
		for size < len(list) && tied(list[size-1].weight, list[size].weight) {
			size++
		}
		value := float64(r.leaves-len(r.values)) / float64(r.leaves)
		var merged []*node
		for _, n := range list[:size] {
			if n.User != "" {
				r.values[n.Association] = value
			}
			merged = append(merged, n.children...)
		}
		r.visit(merged)
		list = list[size:]
	}
}
