//go:build linux

package enforce

import (
	"testing"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Beside guests as an equal, the owner has the spared cores and at most half of each other one.
func TestTheOwnerSoonHasEveryCoreThatTheyWant(t *testing.T) {
	const lent = 16
	for wanted := range lent + 1 {
		spare := &pb.Spare{}
		for range 5 {
			own := min(wanted, int(spare.GetCores()))
			spare = toSpare(&pb.Sample{CpuOwner: (float64(own) + float64(wanted-own)/2) / lent}, lent)
		}
		if got := int(spare.GetCores()); got < wanted || got > 2*wanted || got > wanted+1 || spare.GetAll() != (got == lent) {
			t.Errorf("an owner who wants %d cores is left %v", wanted, spare)
		}
	}
}
