package sim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/forecast"
)

const (
	maxCIJobs    = 1_000_000
	maxCIPools   = 500
	maxCIDays    = 731
	maxCIAttempt = 1000
)

// CIHistory is a record of CI jobs, with a pool for each repository and set of labels in it.
type CIHistory struct {
	repositories []*ciRepository // By name.
	first, last  time.Time
	jobs, pools  int
	dropped      int
	repeats      int
}

type ciRepository struct {
	pools []forecast.Pool
	jobs  []forecast.Job // Oldest first.
}

// CIArrival is the column that says when a job arrives, unless another is named.
const CIArrival = "run_created"

// ReadCIHistory reads a CSV file with a row for each job: repository, run_id and the arrival, and optionally job_id,
// run_attempt, workflow, labels, started and completed. Jobs that never ran are dropped, and so are repeats.
func ReadCIHistory(path, arrival string) (*CIHistory, error) {
	t, err := openTable(path)
	if err != nil {
		return nil, err
	}
	repository, run, arrived := t.column("repository"), t.column("run_id"), t.column(arrival)
	workflow, labels, started, completed :=
		t.optional("workflow"), t.optional("labels"), t.optional("started"), t.optional("completed")
	id, attempt := t.optional("job_id"), t.optional("run_attempt")

	h, byName, seen := &CIHistory{}, map[string]*ciRepository{}, map[[3]int64]bool{}
	for t.next() {
		if neverRan(t, started, completed) {
			h.dropped++
			continue
		}
		job := forecast.Job{
			Repository: strings.ToLower(t.text(repository)), Labels: labelSet(t.text(labels)), Workflow: "CI",
			Run: t.id(run), Attempt: 1, ID: int64(h.jobs), At: t.time(arrived),
		}
		if t.text(attempt) != "" {
			job.Attempt = max(int(t.number(attempt, maxCIAttempt)), 1)
		}
		if t.text(id) != "" {
			key := [3]int64{job.Run, int64(job.Attempt), t.id(id)}
			if seen[key] {
				h.repeats++
				continue
			}
			seen[key] = true
		}
		if workflow >= 0 {
			job.Workflow = t.text(workflow)
		}
		if job.Repository == "" {
			t.fail(repository, "it is empty; give OWNER/REPOSITORY, or remove the row")
		}
		byName[job.Repository] = cmp.Or(byName[job.Repository], &ciRepository{})
		if h.add(byName[job.Repository], job); h.jobs > maxCIJobs || h.pools > maxCIPools {
			return nil, fmt.Errorf("%s has more than %d jobs or %d pools, one for each repository and set of labels; "+
				"use a part of it", path, maxCIJobs, maxCIPools)
		}
	}
	switch {
	case t.err != nil:
		return nil, t.err
	case h.jobs == 0:
		return nil, fmt.Errorf("%s has no job that ran; give a row for each, with completed later than started", path)
	case h.last.Sub(h.first) > maxCIDays*24*time.Hour:
		return nil, fmt.Errorf("%s runs from %s to %s, which is over two years; check %s, or use a part of it",
			path, h.first.Format(time.DateOnly), h.last.Format(time.DateOnly), arrival)
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		slices.SortStableFunc(byName[name].jobs, func(a, b forecast.Job) int { return a.At.Compare(b.At) })
		h.repositories = append(h.repositories, byName[name])
	}
	return h, nil
}

func (h *CIHistory) add(r *ciRepository, job forecast.Job) {
	if !slices.ContainsFunc(r.pools, func(p forecast.Pool) bool { return slices.Equal(p.Labels, job.Labels) }) {
		r.pools = append(r.pools, forecast.Pool{
			Name: strings.Join(job.Labels, ","), Repository: job.Repository, Labels: job.Labels,
		})
		h.pools++
	}
	r.jobs = append(r.jobs, job)
	if h.jobs++; h.jobs == 1 || job.At.Before(h.first) {
		h.first = job.At
	}
	if job.At.After(h.last) {
		h.last = job.At
	}
}

func neverRan(t *table, started, completed int) bool {
	return started >= 0 && completed >= 0 &&
		(t.text(started) == "" || t.text(completed) == "" || !t.time(started).Before(t.time(completed)))
}

// labelSet spells equal sets alike, so that they make one pool.
func labelSet(text string) []string {
	labels := strings.FieldsFunc(strings.ToLower(text), func(r rune) bool { return strings.ContainsRune(",;| ", r) })
	slices.Sort(labels)
	return slices.Compact(labels)
}
