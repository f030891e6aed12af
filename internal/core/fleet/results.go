package fleet

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Results is the table of their pages, with its indexes.
type Results struct {
	Table[*pb.Results]
	holdings *Holdings
	pages    multimap
	outputs  map[string]int // by task and manifest
}

// resultsPerPage keeps a page cheap to write again for each result.
const resultsPerPage = 32

// ResultsID is a page's id in its table. Ids sort by step and then by index.
func ResultsID(r *pb.Results) string {
	return fmt.Sprintf("%s.%s.%03d.%08d", r.GetKeyspace(), r.GetName(), r.GetStep(), r.GetPage())
}

func (rs *Results) changed(before, after *pb.Results) {
	relink(before, after, func(page *pb.Results, linked bool) {
		task := Qualify(page.GetKeyspace(), page.GetName())
		rs.pages.link(task, ResultsID(page), linked)
		rs.holdings.weighResults(page, linked)
		for _, result := range page.GetResults() {
			key := Qualify(task, result.GetOutput())
			if rs.outputs[key] += sign(linked); rs.outputs[key] == 0 {
				delete(rs.outputs, key)
			}
		}
	})
}

// PagesOf returns the ids of a task's pages of results, in order.
func (rs *Results) PagesOf(taskID string) []string { return rs.pages[taskID].Sorted() }

// IsOutput reports whether a manifest is the output of one of a task's subtasks.
func (rs *Results) IsOutput(taskID, manifest string) bool {
	return rs.outputs[Qualify(taskID, manifest)] > 0
}

func (rs *Results) pageFor(t *pb.Task, index uint32) *pb.Results {
	page := &pb.Results{Keyspace: t.GetWork().GetKeyspace(), Name: t.GetWork().GetName(), Step: t.GetStep(), Page: index / resultsPerPage}
	page.Results = rs.Get(ResultsID(page)).GetResults()
	return page
}

// Of returns how a subtask of the current step last ended, or nil.
func (rs *Results) Of(t *pb.Task, index uint32) *pb.Result {
	for _, result := range rs.pageFor(t, index).GetResults() {
		if result.GetIndex() == index {
			return result
		}
	}
	return nil
}

// Set replaces the result of a subtask of the current step. With nil it only removes it.
func (rs *Results) Set(t *pb.Task, index uint32, result *pb.Result) {
	page := rs.pageFor(t, index)
	if page.Results = slices.DeleteFunc(slices.Clone(page.GetResults()), func(r *pb.Result) bool { return r.GetIndex() == index }); result != nil {
		page.Results = append(page.Results, result)
	}
	slices.SortFunc(page.Results, func(a, b *pb.Result) int { return cmp.Compare(a.GetIndex(), b.GetIndex()) })
	if len(page.GetResults()) == 0 {
		rs.Delete(ResultsID(page))
	} else {
		rs.Put(page)
	}
}

// AddConsumed returns what a subtask has used, with one more attempt that a member has reported. An attempt counts once.
func AddConsumed(sum, more *pb.Consumed) *pb.Consumed {
	if more == nil || more.GetAttempt() <= sum.GetAttempt() {
		return sum
	}
	added := &pb.Consumed{
		Attempt:            more.GetAttempt(),
		Over:               durationpb.New(sum.GetOver().AsDuration() + max(more.GetOver().AsDuration(), 0)),
		PeakMemoryBytes:    max(sum.GetPeakMemoryBytes(), more.GetPeakMemoryBytes()),
		PeakGpuMemoryBytes: max(sum.GetPeakGpuMemoryBytes(), more.GetPeakGpuMemoryBytes()),
		CpuSeconds:         sum.GetCpuSeconds() + soundSeconds(more.GetCpuSeconds()),
	}
	if more.GpuSeconds != nil || sum != nil && sum.GpuSeconds != nil {
		added.GpuSeconds = new(sum.GetGpuSeconds() + soundSeconds(more.GetGpuSeconds()))
	}
	return added
}

// soundSeconds keeps out a member's NaN or infinity, which JSON could not show.
func soundSeconds(seconds float64) float64 {
	if seconds > 0 && seconds < math.MaxInt64 {
		return seconds
	}
	return 0
}
