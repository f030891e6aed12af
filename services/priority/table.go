package priority

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/fairshare"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// maxTableBytes leaves a kibibyte for the key and the digest.
	maxTableBytes = 511 << 10
	// valueBytes is the most that a row takes in JSON, besides its two names.
	valueBytes = 64
	// maxRankedLeaves bounds a tree that the leader ranks again as subtasks start and end, for which it needs the usage.
	maxRankedLeaves = 200
)

// table is what the leader is given.
type table struct {
	values       []*pb.FairShare
	digest       string
	countedUntil *timestamppb.Timestamp
}

// newTable leaves out the lightest users if not all fit, since the leader gives whoever is missing the best value.
func newTable(leaves []fairshare.Leaf, values map[fairshare.Association]float64, countedUntil time.Time) (t table) {
	if len(leaves) <= maxRankedLeaves {
		t.countedUntil = timestamppb.New(countedUntil)
	}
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
		row := &pb.FairShare{User: leaf.User, Account: leaf.Account, Value: values[leaf.Association]}
		if t.countedUntil != nil {
			row.Shares, row.Usage = leaf.Shares, leaf.Usage
		}
		t.values = append(t.values, row)
		text = fmt.Appendf(text, "%q %q %x %d %x\n",
			leaf.User, leaf.Account, row.GetValue(), row.GetShares(), row.GetUsage())
	}
	sum := sha256.Sum256(text)
	t.digest = hex.EncodeToString(sum[:16])
	return t
}

// request has a new key each time. A table may come round again, and must not be taken for a retry.
func (t table) request() *pb.FairShares {
	return &pb.FairShares{Key: rand.Text(), Digest: t.digest, Values: t.values, CountedUntil: t.countedUntil}
}
