package forecast

import (
	"slices"
	"strings"
)

// Pool is what the forecast needs to know of a pool of runners.
type Pool struct {
	Name       string // Unique among the pools of one Model.
	Repository string // OWNER/REPOSITORY, or an organisation's name alone.
	Labels     []string
	Warm       int  // Runners kept waiting while it is active. With none, nothing is warmed, whatever the forecast.
	Max        int  // The most runners that it may have, or 0 if that is unknown.
	Exact      bool // Warm is meant for this very hour, and is not traded for runners at likelier times.
	NoForecast bool // Implies Exact, and leaves the jobs that runs are expected to bring out of its target.
}

// Covers reports whether the pool serves a repository, given as OWNER/REPOSITORY. Like GitHub, it ignores case.
func (p Pool) Covers(repository string) bool {
	owner, _, _ := strings.Cut(repository, "/")
	return strings.EqualFold(p.Repository, repository) || strings.EqualFold(p.Repository, owner)
}

func (p Pool) offers(labels []string) bool {
	for _, label := range labels {
		if !slices.ContainsFunc(p.Labels, func(own string) bool { return strings.EqualFold(own, label) }) {
			return false
		}
	}
	return true
}

// Match picks a job's pool from those that cover its repository and have all of its labels. The one with the fewest
// labels wins, so that a plain job does not take a special runner; then the first by name.
func Match(pools []Pool, repository string, labels []string) (best Pool, found bool) {
	for _, p := range pools {
		if !p.Covers(repository) || !p.offers(labels) {
			continue
		}
		if !found || len(p.Labels) < len(best.Labels) || len(p.Labels) == len(best.Labels) && p.Name < best.Name {
			best, found = p, true
		}
	}
	return best, found
}
