package doctor

import (
	"cmp"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// processes never warns: most fleets have no use for live moves, and one that has is told when it asks for them.
func processes(facts *pb.Facts) *pb.Finding {
	const check = "processes"
	switch can := facts.GetRestoring(); {
	case can.GetOthers():
		return OK(check, "it takes work with migrate: process, with CRIU %s", can.GetCriu())
	case can.GetOwners():
		return OK(check, "it takes migrate: process only from its owner, as %s; for others' too, %s", can.GetLack(), can.GetFix())
	default:
		return OK(check, "it takes no work with migrate: process, as %s; for that, %s", cmp.Or(can.GetLack(), "its agent is too old"), cmp.Or(can.GetFix(), "upgrade sublet"))
	}
}
