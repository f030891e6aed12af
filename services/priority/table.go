package priority

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"

	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// maxTableBytes leaves a kibibyte for the key and the digest.
	maxTableBytes = 511 << 10
	// valueBytes is the most that a row takes in JSON, besides its two names.
	valueBytes = 64
)

// table is what the leader is given.
type table struct {
	values []*pb.FairShare
	digest string
}

// newTable leaves out the lightest users if not all fit, since the leader gives whoever is missing the best value.
func newTable(leaves []fairshare.Leaf, values map[fairshare.Association]float64) (t table) {
	leaves = slices.SortedFunc(slices.Values(leaves), func(a, b fairshare.Leaf) int {
		return cmp.Or(cmp.Compare(b.Usage, a.Usage), cmp.Compare(values[a.Association], values[b.Association]),
			a.Compare(b.Association))
	})
	size := 0
	for i, leaf := range leaves {
		if size += len(leaf.User) + len(leaf.Account) + valueBytes; size > maxTableBytes {
			leaves = leaves[:i]
			break
		}
	}
	slices.SortFunc(leaves, func(a, b fairshare.Leaf) int { return a.Compare(b.Association) })
	var text []byte
	for _, leaf := range leaves {
		t.values = append(t.values, &pb.FairShare{User: leaf.User, Account: leaf.Account, Value: values[leaf.Association]})
		text = fmt.Appendf(text, "%q %q %x\n", leaf.User, leaf.Account, values[leaf.Association])
	}
	sum := sha256.Sum256(text)
	t.digest = hex.EncodeToString(sum[:16])
	return t
}

// request has a new key each time. A table may come round again, and must not be taken for a retry.
func (t table) request() *pb.FairShares {
	return &pb.FairShares{Key: rand.Text(), Digest: t.digest, Values: t.values}
}
