package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/sublet/sublet/client"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// headline is what guests have made of time in which the machines would have stood idle.
func headline(gained *pb.Gained, err error) string {
	switch {
	case errors.Is(err, client.ErrUnavailable):
		return "unknown, as the metrics service does not answer"
	case err != nil:
		return "unknown: " + err.Error()
	case gained.GetSince() == nil:
		return "nothing yet"
	}
	text := usedHours(gained.GetCoreHours().GetGuests()) + " core-hours"
	if gained.GetGpuHours().GetCapacity() > 0 {
		text = usedHours(gained.GetGpuHours().GetGuests()) + " GPU-hours and " + text
	}
	return fmt.Sprintf("%s from idle machines since %s", text, gained.GetSince().AsTime().Local().Format(time.DateOnly))
}
