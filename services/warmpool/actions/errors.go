package actions

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/google/go-github/v93/github"
)

// Error is a call that failed.
type Error struct {
	text string
	// status is GitHub's, or 0 if it gave none.
	status    int
	transient bool
}

func (e *Error) Error() string { return e.text }

func permanent(format string, args ...any) *Error { return &Error{text: fmt.Sprintf(format, args...)} }

func status(err error) int {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.status
	}
	return 0
}

// Denied reports that the credential works, but not for what was asked.
func Denied(err error) bool {
	return status(err) == http.StatusForbidden || status(err) == http.StatusNotFound
}

// Transient reports an outage or a rate limit, for which waiting is the cure.
func Transient(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.transient
}

// explain words an error for the pool's user. what completes "cannot".
func (c *Client) explain(err error, what string) error {
	if err == nil {
		return nil
	}
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	refusal, ok := errors.AsType[*github.ErrorResponse](err)
	if !ok {
		if failed, ok := errors.AsType[*url.Error](err); ok {
			err = failed.Err
		}
		return &Error{
			transient: true, text: fmt.Sprintf("no proper answer from GitHub at %s: %.200v; "+
				"trying again, but if it lasts check api_url and the network", c.host, err),
		}
	}
	e := &Error{status: refusal.Response.StatusCode}
	said := fmt.Sprintf("%d %.200s", e.status, refusal.Message)
	switch {
	case e.status == http.StatusUnauthorized:
		e.text = fmt.Sprintf("GitHub refuses the credential in the secret %s (%s); replace it with `sublet secret set %[1]s`",
			c.target.Secret, said)
	case e.status == http.StatusNotFound:
		e.text = fmt.Sprintf("cannot %s: it does not exist, or the credential in %s may not see it (%s); "+
			"check the name and the credential's access", what, c.target.Secret, said)
	case e.status == http.StatusForbidden:
		e.text = fmt.Sprintf("cannot %s (%s); the credential in %s needs write access to \"Actions\" and %q",
			what, said, c.target.Secret, c.runnersPermission())
	case e.status >= http.StatusInternalServerError:
		e.transient, e.text = true, fmt.Sprintf("GitHub at %s is failing (%s); trying again", c.host, said)
	default:
		e.text = fmt.Sprintf("cannot %s: GitHub says %s", what, said)
	}
	return e
}

// runnersPermission is GitHub's name for the right to register runners.
func (c *Client) runnersPermission() string {
	if c.Organisation() {
		return "Self-hosted runners"
	}
	return "Administration"
}
