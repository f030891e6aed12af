package pages

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

// subtaskRow is a subtask or replica. It has a placement while it is under way.
type subtaskRow struct {
	Index     uint32
	Item      string
	Placement *pb.PlacementView
	Why       *pb.PlacementExplanation
	// Ended is how, and Result is there for those that the leader has listed.
	Ended  string
	Result *pb.Result
}

// subtasksOf lists the failures first, then what is under way, then the rest that has ended.
func subtasksOf(work *pb.WorkDetail) (rows iter.Seq[subtaskRow], total int) {
	placements, subtasks := work.GetPlacements(), work.GetTask().GetSubtasks()
	if work.GetSummary().GetEnded() {
		placements = nil
	}
	states := []pb.SubtaskState{fleet.SubFailed, fleet.SubCanceled, fleet.SubSucceed}
	for _, state := range states {
		total += int(fleet.In(subtasks, state).Len())
	}
	return func(yield func(subtaskRow) bool) {
		for i, ended := range []string{"error", "cancelled", "ok"} {
			for index := range fleet.In(subtasks, states[i]).All() {
				if !yield(subtaskRow{Index: index, Ended: ended}) {
					return
				}
			}
			for ; len(placements) > 0; placements = placements[1:] {
				if !yield(subtaskRow{Index: placements[0].GetIndex(), Placement: placements[0]}) {
					return
				}
			}
		}
	}, total + len(placements)
}

// addSubtasks fills one page of the list. known are the results that the leader has listed.
func (p *oneWorkPage) addSubtasks(ctx context.Context, known []*pb.Result, why *pb.Explanation) {
	rows, total := subtasksOf(p.Work)
	p.Pager = pagerOf(p.Visit, total, rowsPerPage)
	var indexes []uint32
	var position int
	for row := range rows {
		if position++; position > p.Pager.Last {
			break
		} else if position < p.Pager.First {
			continue
		}
		i := slices.IndexFunc(known, func(r *pb.Result) bool { return r.GetIndex() == row.Index })
		if i >= 0 && row.Ended != "" {
			row.Result, row.Ended = known[i], words.Result(known[i])
		}
		for _, e := range why.GetPlacements() {
			if e.GetIndex() == row.Index {
				row.Why = e
			}
		}
		p.Subtasks, indexes = append(p.Subtasks, row), append(indexes, row.Index)
	}
	list := p.Work.GetTask().GetItems()
	if p.HasItems = list != ""; !p.HasItems {
		return
	}
	key := fmt.Sprint("items ", p.Work.GetKeyspace(), list, indexes)
	items, err := viewer.Ask(ctx, p.Own, key, func(ctx context.Context) (map[uint32]string, error) {
		return p.Own.Items(ctx, p.Work, indexes)
	})
	if err != nil {
		p.ItemsNote = viewer.Pending(err, "its list")
	}
	for i, row := range p.Subtasks {
		p.Subtasks[i].Item = items[row.Index]
	}
}
