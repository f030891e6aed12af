package words

import (
	"fmt"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Interruption says what an attempt lost. label names its subtask or replica.
func Interruption(label string, i *pb.Interruption) string {
	cause := map[pb.Interruption_Cause]string{
		pb.Interruption_CAUSE_UNSAVED:     "did not save when it was stopped",
		pb.Interruption_CAUSE_KILLED:      "did not stop within its grace and was killed",
		pb.Interruption_CAUSE_MEMBER_LOST: "was lost with its member",
		pb.Interruption_CAUSE_NOT_RESUMED: "began again from the start, " +
			"among files of an earlier attempt that it never read",
		pb.Interruption_CAUSE_NOT_RESTORED: "left a dump that could not be restored",
	}[i.GetCause()]
	from := "the files that it had finished"
	if i.GetHow() == pb.How_HOW_FRESH {
		from = "its shipped code"
	} else if i.GetCause() == pb.Interruption_CAUSE_MEMBER_LOST {
		from = "its latest snapshot"
	}
	lost := units.Duration(i.GetLost().AsDuration())
	if i.GetLost().AsDuration() > time.Second {
		lost = units.Seconds(i.GetLost().AsDuration())
	}
	if i.GetCause() == pb.Interruption_CAUSE_NOT_RESTORED {
		from, lost = "its files as they were then", "up to "+lost
	}
	text := fmt.Sprintf("attempt %d on %s %s, and lost %s of work: it goes back to %s",
		i.GetAttempt(), i.GetMember(), cause, lost, from)
	if names := i.GetUnfinished(); len(names) > 0 {
		text += ", without what it had not finished of " + strings.Join(names, ", ")
	}
	if i.GetOutput() != "" {
		text += fmt.Sprintf("; `sublet get %s --attempt %d` fetches all that it wrote", label, i.GetAttempt())
	}
	return text
}
