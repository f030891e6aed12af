package fleet

import (
	"fmt"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The reasons for which a card is blocked while its owner has it.
const (
	CardReclaimed = "is reclaimed by its owner"
	CardInUse     = "is in use by its owner"
)

// OwnerHas reports whether a card's block is one of those.
func OwnerHas(blocked string) bool { return blocked == CardReclaimed || blocked == CardInUse }

// Taken says that a member's owner has it, or one of its cards, or returns "".
func Taken(member string, facts *pb.Facts) string {
	if facts.GetWithheld() != "" {
		return member + " " + facts.GetWithheld()
	}
	for _, card := range facts.GetGpus() {
		if OwnerHas(card.GetBlocked()) {
			return fmt.Sprintf("GPU %d of %s %s", card.GetIndex(), member, card.GetBlocked())
		}
	}
	return ""
}
