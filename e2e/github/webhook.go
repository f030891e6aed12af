//go:build linux

package github

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"time"
)

// Hook has workflow_job events sent to a URL. As at GitHub, one that fails is not tried again.
func (s *Server) Hook(url, secret string) { s.locked(func() { s.hook, s.secret = url, secret }) }

// announce tells of a job that has changed.
func (s *Server) announce(j *Job) {
	j.run.updatedAt = time.Now()
	if s.hook == "" {
		return
	}
	job, delays := j.json(), []time.Duration{0}
	if s.options.Disorder {
		// Each state overtakes the one before it, and comes again afterwards.
		late := map[string]time.Duration{"queued": 60 * time.Millisecond, "in_progress": 30 * time.Millisecond}[j.Status]
		if delays = []time.Duration{late, 10 * late}; j.Status == "queued" {
			job["workflow_name"] = nil
		}
	}
	// It is all plain values.
	body, _ := json.Marshal(object{
		"action": j.Status, "workflow_job": job, "repository": s.repositoryJSON(j.run.repository),
	})
	url, secret := s.hook, s.secret
	for _, delay := range delays {
		s.senders.Go(func() {
			select {
			case <-time.After(delay):
				_, _ = Deliver(url, secret, "workflow_job", body) // Nobody may be listening.
			case <-s.closed:
			}
		})
	}
}

// Deliver signs and sends one event, and returns the status of the answer.
func Deliver(url, secret, event string, body []byte) (int, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write(body)
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("X-GitHub-Event", event)
	req.Header.Set("X-GitHub-Delivery", rand.Text())
	req.Header.Set("X-Hub-Signature-256", fmt.Sprintf("sha256=%x", mac.Sum(nil)))
	response, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, err
	}
	return response.StatusCode, response.Body.Close()
}
