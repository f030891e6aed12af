package actions

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"github.com/google/go-github/v93/github"
)

// Delivery is a webhook's request.
type Delivery struct {
	Header http.Header
	Body   []byte
}

// SignedWith is false for an empty secret, with which anyone could sign.
func (d Delivery) SignedWith(secret []byte) bool {
	signature := d.Header.Get(github.SHA256SignatureHeader)
	return len(secret) > 0 && strings.HasPrefix(signature, "sha256=") &&
		github.ValidateSignature(signature, d.Body, secret) == nil
}

// Job returns the job that the delivery tells of, or nil for any other kind of event.
func (d Delivery) Job() (*Job, error) {
	if d.Header.Get(github.EventTypeHeader) != "workflow_job" {
		return nil, nil
	}
	payload := d.Body
	if strings.HasPrefix(d.Header.Get("Content-Type"), "application/x-www-form-urlencoded") {
		form, err := url.ParseQuery(string(d.Body))
		if err != nil {
			return nil, err
		}
		payload = []byte(form.Get("payload"))
	}
	var event github.WorkflowJobEvent
	if err := json.Unmarshal(payload, &event); err != nil {
		return nil, err
	}
	if event.GetWorkflowJob().GetID() == 0 || event.GetRepo().GetFullName() == "" {
		return nil, errors.New("it names no job or no repository")
	}
	job := jobOf(event.GetRepo().GetFullName(), event.GetWorkflowJob())
	return &job, nil
}
