package queue

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// limits bounds what a user's tasks, and an account's, may run at once.
type limits struct {
	plugin.Base
	doc *fleet.Document
}

func (l limits) Validate(t *plugin.Task) error {
	if most, why := l.Allow(t,
		func() map[Association]fleet.Bookings { return nil }); most < t.Ranks {
		return errors.New("it could never start, as " + why)
	}
	return nil
}

// Allow says how many more of a task's subtasks may start, and why no more. A dependency could not do that, since
// it is not asked between one start and the next.
func (l limits) Allow(t *plugin.Task, running Running) (most int, why string) {
	most = fleet.MaxSubtasks
	apply := func(limit *pb.Limits, whose string, counts func(Association) bool) {
		if proto.Size(limit) == 0 {
			return
		}
		var used fleet.Bookings
		for a, booked := range running() {
			if counts(a) {
				used = used.Plus(booked)
			}
		}
		for _, each := range []struct {
			limit, used, wants uint32
			text               string
		}{
			{limit.GetTasks(), uint32(used.Placements), 1, units.Count(limit.GetTasks(), "subtask")},
			{limit.GetCpuMillis(), used.CPUMillis + used.Revocable.CPUMillis, uint32(math.Round(t.CPU * 1000)),
				units.Cores(limit.GetCpuMillis()) + " cores"},
			{limit.GetGpus(), used.GPUs, uint32(t.GPUs), units.Count(limit.GetGpus(), "GPU")},
		} {
			if each.limit == 0 || each.wants == 0 {
				continue
			}
			if left := int((each.limit - min(each.used, each.limit)) / each.wants); left < most {
				most, why = left, fmt.Sprintf("%s may have %s at once", whose, each.text)
			}
		}
	}
	apply(l.doc.Settings().Queue.Limits(), t.User, func(a Association) bool { return a.User == t.User })
	apply(l.doc.Accounts.Get(t.Account).GetUserLimits(), t.User+" in "+t.Account,
		func(a Association) bool { return a == t.Association })
	for _, account := range l.doc.Accounts.Ancestry(t.Account) {
		apply(account.GetLimits(), "the account "+account.GetName(),
			func(a Association) bool { return slices.Contains(l.doc.Accounts.Ancestry(a.Account), account) })
	}
	return most, why
}
