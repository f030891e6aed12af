package pages

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const (
	queueShown = 25
	// The leader says why a task waits for room only when asked about that task, so only the first few are asked about.
	queueExplained = 8
	membersNamed   = 3
)

type queued struct {
	*pb.QueuedTask
	Reason string
}

type workRow struct {
	*pb.WorkView
	Words, Where string
}

type workPage struct {
	*Visit
	Ended    bool
	Queue    []queued
	Unlisted int
	Rows     []workRow
	Pager    pager
}

func wordsOf(state string, summary *pb.TaskSummary) string { return cmp.Or(summary.GetWords(), state) }

// searchedIn is all that a row shows, and the word that people use for what it shows as an error.
func searchedIn(w *pb.WorkView) []string {
	summary := w.GetSummary()
	texts := []string{w.GetName(), w.GetKeyspace(), w.GetKind(), wordsOf(w.GetState(), summary), whereIs(w)}
	if w.GetResult() == "error" || summary.GetFailed() > 0 {
		texts = append(texts, "failed")
	}
	if w.GetResult() == "ok" {
		texts = append(texts, "succeeded")
	}
	return texts
}

func whereIs(w *pb.WorkView) string {
	var members []string
	for _, p := range w.GetPlacements() {
		members = append(members, p.GetMember())
	}
	members = slices.Compact(slices.Sorted(slices.Values(slices.DeleteFunc(members,
		func(m string) bool { return m == "" }))))
	if len(members) > membersNamed {
		return units.Count(len(members), "member")
	}
	return strings.Join(members, ", ")
}

func (p *workPage) addQueue(ctx context.Context) error {
	view, err := viewer.Ask(ctx, p.Own, "queue", p.Own.Queue)
	search := p.Query("q")
	tasks := slices.DeleteFunc(slices.Clone(view.GetTasks()),
		func(t *pb.QueuedTask) bool { return !matches(search, t.GetName(), t.GetKeyspace(), t.GetUser()) })
	p.Unlisted = int(view.GetUnlisted()) + max(len(tasks)-queueShown, 0)
	explained := 0
	for _, t := range tasks[:min(len(tasks), queueShown)] {
		row := queued{t, t.GetWhy()}
		if row.Reason == "" && t.GetName() != "" && explained < queueExplained {
			explained++
			// It may have been deleted since, which the next frame shows.
			if why, _ := p.Own.Why(ctx, t.GetKeyspace(), t.GetName()); len(why.GetNotes()) > 0 {
				row.Reason = why.GetNotes()[0]
			}
		}
		if row.Reason == "" && len(t.GetReserved()) > 0 {
			row.Reason = "it has reserved " + strings.Join(t.GetReserved(), ", ")
		}
		row.Reason = cmp.Or(row.Reason, "it waits for room")
		p.Queue = append(p.Queue, row)
	}
	return err
}

func drawWork(ctx context.Context, v *Visit) (Page, error) {
	p := &workPage{Visit: v, Ended: v.Query("show") == "ended"}
	var work []*pb.WorkView
	var err error
	if !p.Ended {
		err = p.addQueue(ctx)
	}
	// A search also looks among what has ended, where the failures are.
	search := strings.TrimSpace(v.Query("q"))
	if err == nil && (p.Ended || search != "") {
		work, err = viewer.Ask(ctx, v.Own, "all work", func(ctx context.Context) ([]*pb.WorkView, error) {
			return v.Own.Work(ctx, client.WorkOptions{All: true})
		})
	} else if err == nil {
		work, err = v.Own.PresentWork(ctx)
	}
	work = slices.DeleteFunc(slices.Clone(work), func(w *pb.WorkView) bool {
		ended := w.GetSummary().GetEnded()
		return p.Ended && !ended || !p.Ended && ended && search == "" || !matches(search, searchedIn(w)...)
	})
	slices.SortStableFunc(work, func(a, b *pb.WorkView) int {
		return cmp.Compare(b.GetSummary().GetId(), a.GetSummary().GetId())
	})
	work, p.Pager = paged(v, work, rowsPerPage)
	for _, w := range work {
		p.Rows = append(p.Rows, workRow{w, wordsOf(w.GetState(), w.GetSummary()), whereIs(w)})
	}
	return Page{"Work", "work", p}, err
}
