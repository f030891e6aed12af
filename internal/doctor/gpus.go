package doctor

import (
	"fmt"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// gpus finds fault only with a driver, since the rest of what blocks a card is its owner's doing or passes.
func gpus(name string, facts *pb.Facts) []*pb.Finding {
	const check = "gpus"
	if why := facts.GetNoGpus(); why != "" {
		return []*pb.Finding{
			Warn(check, "it lends no GPU: "+why, "make `nvidia-smi` work on "+name+"; its agent keeps trying"),
		}
	}
	for _, card := range facts.GetGpus() {
		if strings.HasPrefix(card.GetBlocked(), "is withdrawn") {
			return []*pb.Finding{Warn(check, fmt.Sprintf("GPU %d %s", card.GetIndex(), card.GetBlocked()),
				"`sublet drain "+name+"`, reboot it, and `sublet uncordon "+name+"`")}
		}
	}
	return nil
}
