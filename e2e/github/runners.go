//go:build linux

package github

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

// Runner is a registration as it stands.
type Runner struct {
	Name         string
	Online, Busy bool
	OnlineAt     time.Time
}

type runner struct {
	Runner
	id         int64
	scope, key string
	labels     []string
	job        *Job
	assigned   chan struct{}
}

// Runners returns the registrations, oldest first.
func (s *Server) Runners() (runners []Runner) {
	s.locked(func() {
		for _, r := range s.runners {
			runners = append(runners, r.Runner)
		}
	})
	return runners
}

// Idle counts the runners that could take a job now.
func (s *Server) Idle() int {
	return len(slices.DeleteFunc(s.Runners(), func(r Runner) bool { return !r.Online || r.Busy }))
}

// Register adds a registration that no process will ever use.
func (s *Server) Register(scope, name string) {
	s.locked(func() {
		s.runners = append(s.runners, &runner{Runner: Runner{Name: name}, id: s.newID(), scope: scope})
	})
}

// RemoveIdle does what an admin might, on GitHub's own pages.
func (s *Server) RemoveIdle() {
	s.locked(func() { s.runners = slices.DeleteFunc(s.runners, func(r *runner) bool { return r.Online && !r.Busy }) })
}

func (s *Server) remove(r *runner) {
	s.runners = slices.DeleteFunc(s.runners, func(other *runner) bool { return other == r })
}

func (r *runner) json() object {
	labels := []object{}
	for _, label := range r.labels {
		labels = append(labels, object{"name": label, "type": "custom"})
	}
	return object{
		"id": r.id, "name": r.Name, "os": "linux", "status": map[bool]string{true: "online", false: "offline"}[r.Online],
		"busy": r.Busy, "labels": labels,
	}
}

func (s restAPI) listRunners(c call) (int, any) {
	var all []object
	for _, r := range s.runners {
		if name := c.URL.Query().Get("name"); r.scope == c.scope && (name == "" || name == r.Name) {
			all = append(all, r.json())
		}
	}
	return s.list(c, "runners", all)
}

func (s restAPI) generateConfig(c call) (int, any) {
	var request struct {
		Name   string
		Group  int64 `json:"runner_group_id"`
		Labels []string
	}
	switch err := json.NewDecoder(c.Body).Decode(&request); {
	case err != nil || request.Name == "" || len(request.Name) > 64 || request.Group == 0 || len(request.Labels) == 0 ||
		len(request.Labels) > 100:
		return refuse(http.StatusUnprocessableEntity, "Invalid request")
	case request.Group != 1:
		return notFound()
	case slices.ContainsFunc(s.runners, func(r *runner) bool { return r.scope == c.scope && r.Name == request.Name }):
		return refuse(http.StatusConflict, "A runner with this name already exists")
	}
	r := &runner{
		Runner: Runner{Name: request.Name}, id: s.newID(), scope: c.scope, key: rand.Text(), labels: request.Labels,
		assigned: make(chan struct{}),
	}
	config := base64.StdEncoding.EncodeToString([]byte(r.key + " " + s.http.URL))
	s.runners, s.configs = append(s.runners, r), append(s.configs, config)
	return http.StatusCreated, object{"runner": r.json(), "encoded_jit_config": config}
}

func (s restAPI) deleteRunner(c call) (int, any) {
	for _, r := range s.runners {
		if r.id != c.id() || r.scope != c.scope {
			continue
		}
		if r.Busy {
			s.counts.RefusedAsBusy++
			return refuse(http.StatusUnprocessableEntity, fmt.Sprintf("Runner %q is still running a job", r.Name))
		}
		s.remove(r)
		return http.StatusNoContent, nil
	}
	return notFound()
}

// route gives each queued job, oldest first, to any idle runner that has all its labels.
func (s *Server) route() {
	for _, run := range s.runs {
		for _, j := range run.jobs {
			i := slices.IndexFunc(s.runners,
				func(r *runner) bool { return j.Status == "queued" && r.Online && !r.Busy && s.mayTake(r, j) })
			if i < 0 {
				continue
			}
			r := s.runners[i]
			r.Busy, r.job = true, j
			j.Status, j.Runner, j.runnerID, j.startedAt = "in_progress", r.Name, r.id, time.Now()
			close(r.assigned)
			s.announce(j)
		}
	}
}

func (s *Server) mayTake(r *runner, j *Job) bool {
	repository := j.run.repository
	admitted := r.scope == repository ||
		strings.HasPrefix(repository, r.scope+"/") && (!s.public[repository] || s.publicGroups)
	return admitted && !slices.ContainsFunc(j.run.stages[j.Stage].Labels, func(label string) bool {
		return !slices.ContainsFunc(r.labels, func(has string) bool { return strings.EqualFold(has, label) })
	})
}

func (s *Server) runnerOf(req *http.Request) *runner {
	if i := slices.IndexFunc(s.runners,
		func(r *runner) bool { return r.key != "" && r.key == req.Header.Get("Runner-Key") }); i >= 0 {
		return s.runners[i]
	}
	return nil
}

// listen lasts as long as a runner's process.
// One that is deregistered is told nothing, so that only sublet can have stopped it.
func (s *Server) listen(w http.ResponseWriter, req *http.Request) {
	var r *runner
	s.locked(func() {
		if r = s.runnerOf(req); r != nil && r.OnlineAt.IsZero() {
			r.Online, r.OnlineAt = true, time.Now()
			s.counts.Processes++
			s.route()
		} else {
			r = nil
		}
	})
	if r == nil {
		http.Error(w, "the registration is gone, or has been used", http.StatusGone)
		return
	}
	for assigned := r.assigned; req.Context().Err() == nil; assigned = nil {
		select {
		case <-assigned:
			_, _ = fmt.Fprintln(w, "job") // If the runner has gone, so has the context.
			_ = http.NewResponseController(w).Flush()
		case <-req.Context().Done():
		case <-s.closed:
			return
		}
	}
	s.locked(func() {
		s.counts.Processes--
		switch r.Online = false; {
		case r.job != nil && r.job.Status != "completed":
			r.Busy = false
			s.complete(r.job, "failure")
		case slices.Contains(s.runners, r):
			s.counts.Abandoned++
		}
	})
}

// work lasts as long as a job.
func (s *Server) work(w http.ResponseWriter, req *http.Request) {
	var r *runner
	s.locked(func() {
		if r = s.runnerOf(req); r != nil {
			r.job.BegunAt = time.Now()
		}
	})
	if r == nil {
		http.Error(w, "the registration is gone", http.StatusGone)
		return
	}
	if run := r.job.run; run.stages[r.job.Stage].Held {
		select {
		case <-run.released:
		case <-req.Context().Done():
			return
		case <-s.closed:
			return
		}
	}
	s.locked(func() {
		if r.job.Status != "completed" {
			s.remove(r)
			s.complete(r.job, "success")
		}
	})
}
