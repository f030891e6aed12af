package actions

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"
)

const (
	// GitHub allows 900 points a minute. These come to at most 800.
	pointsPerSecond, pointsAtOnce = 10, 200
	writePoints                   = 5
	firstPause, longestPause      = time.Minute, time.Hour
	maxQuotas, maxRoutes          = 1024, 64
)

// Quotas lets clients with the same credential share what GitHub allows it.
// It is for one goroutine, and its zero value is ready.
type Quotas struct {
	all *simplelru.LRU[[sha256.Size]byte, *quota]
}

func (qs *Quotas) of(payer string) *quota {
	if qs.all == nil {
		qs.all, _ = simplelru.NewLRU[[sha256.Size]byte, *quota](maxQuotas, nil) // The size is positive.
	}
	key := sha256.Sum256([]byte(payer))
	q, ok := qs.all.Get(key)
	if !ok {
		q = newQuota()
		qs.all.Add(key, q)
	}
	return q
}

type quota struct {
	points *rate.Limiter

	mu sync.Mutex
	// The hourly quota of the core resource, which polls use, as last reported.
	limit, remaining int64
	reset            time.Time
	// spent counts the requests that used it.
	spent       int64
	pausedUntil time.Time
	pause       time.Duration
	// apart has the routes that GitHub counts against another resource, and until when that one is used up.
	apart map[string]time.Time
	// secondaryUntil ends a pause that holds for every resource.
	secondaryUntil time.Time
}

func newQuota() *quota {
	return &quota{points: rate.NewLimiter(pointsPerSecond, pointsAtOnce), apart: map[string]time.Time{}}
}

// routeOf tells kinds of request apart, whatever their repository or id. This client makes only a few.
func routeOf(req *http.Request) string {
	_, rest, _ := strings.Cut(req.URL.Path, "/actions/")
	return req.Method + " " + strings.Map(func(r rune) rune {
		if unicode.IsDigit(r) {
			return -1
		}
		return r
	}, rest)
}

// admit makes reads wait for their points. A write takes them on credit, since a job or an owner is waiting for it.
func (q *quota) admit(ctx context.Context, route string, read bool) error {
	q.mu.Lock()
	until, apart := q.apart[route]
	if !apart {
		until = q.pausedUntil
	} else if until.Before(q.secondaryUntil) {
		until = q.secondaryUntil
	}
	q.mu.Unlock()
	if time.Now().Before(until) {
		return limited(until)
	}
	if read && ctx.Value(urgentKey{}) == nil {
		return q.points.Wait(ctx)
	}
	points := writePoints
	if read {
		points = 1
	}
	q.points.ReserveN(time.Now(), points)
	return nil
}

type urgentKey struct{}

// Urgent marks reads that a write depends on, which therefore do not wait behind polls.
func Urgent(ctx context.Context) context.Context { return context.WithValue(ctx, urgentKey{}, true) }

func limited(until time.Time) error {
	return &Error{transient: true, text: fmt.Sprintf("GitHub's rate limit for this credential is reached; "+
		"waiting until %s, but if it recurs give the pool a credential of its own",
		until.Format("15:04:05 MST"))}
}

// note learns from an answer, and returns an error if it says that a limit was reached.
func (q *quota) note(route string, response *http.Response, body []byte) error {
	number := func(header string) (int64, bool) {
		n, err := strconv.ParseInt(response.Header.Get(header), 10, 64)
		return n, err == nil && n >= 0
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	remaining, counted := number("X-RateLimit-Remaining")
	reset, _ := number("X-RateLimit-Reset")
	resource := response.Header.Get("X-RateLimit-Resource")
	core := resource == "" || resource == "core"
	if !core && len(q.apart) < maxRoutes {
		q.apart[route] = time.Time{}
	}
	if counted && core {
		q.limit, _ = number("X-RateLimit-Limit")
		q.remaining, q.reset = remaining, time.Unix(reset, 0)
	}
	code := response.StatusCode
	if core && code != http.StatusNotModified {
		q.spent++
	}
	seconds, told := number("Retry-After")
	var wait time.Duration
	switch {
	case code != http.StatusForbidden && code != http.StatusTooManyRequests:
		q.pause = 0
		return nil
	case told:
		wait = time.Duration(min(seconds, int64(longestPause.Seconds()))) * time.Second
	case counted && remaining == 0:
		wait = time.Until(time.Unix(reset, 0))
	case code == http.StatusTooManyRequests || bytes.Contains(body, []byte("rate limit")):
		q.pause = min(max(2*q.pause, firstPause), longestPause)
		wait = q.pause
	default:
		return nil
	}
	until := time.Now().Add(min(max(wait, time.Second), longestPause))
	switch _, apart := q.apart[route]; {
	case !counted || remaining > 0:
		q.pausedUntil, q.secondaryUntil = until, until
	case apart:
		q.apart[route] = until
	default:
		q.pausedUntil = until
	}
	return limited(until)
}

// Spent counts the requests by which this credential has used its hourly quota.
func (c *Client) Spent() int64 {
	c.quota.mu.Lock()
	defer c.quota.mu.Unlock()
	return c.quota.spent
}

// Backoff is how long to read nothing after spending so many requests. The first half of the hourly quota is spent
// freely, and the rest so that it lasts, with a tenth left for registering and removing runners.
func (c *Client) Backoff(spent int64) time.Duration {
	q := c.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	left := min(time.Until(q.reset), time.Hour)
	if left <= 0 || q.remaining > q.limit/2 {
		return 0
	}
	return min(left, left*time.Duration(spent)/time.Duration(max(q.remaining-q.limit/10, 1)))
}
