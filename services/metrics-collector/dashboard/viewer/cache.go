package viewer

import (
	"context"
	"errors"
	"time"

	"github.com/sublet/sublet/client"
)

const (
	// FrameEvery is how often an open page is drawn.
	FrameEvery = time.Second
	// A question is asked at most once for each frame, however many pages are open. One that is slow to answer rests for
	// restFactor times as long as it took, which bounds the share of the leader's time that it can take.
	leastRest, mostRest = FrameEvery * 9 / 10, 10 * time.Second
	restFactor          = 10
	// BriefWait is how long a page waits for a new answer before it makes do with one up to staleFor past its rest.
	BriefWait = 80 * time.Millisecond
	staleFor  = 3 * time.Second
)

var errSlow = errors.New("no answer has come from the fleet; it may be changing its leader, or have none")

// answer is the latest to one question. Its viewer's lock guards it.
type answer struct {
	value any
	err   error
	took  time.Duration
	due   time.Time
	// asking is closed when the question that is under way has been answered.
	asking chan struct{}
}

// Ask asks a question, unless that was done a moment ago. If ctx ends first it returns the last answer beside errSlow.
// Pages share what it returns, and must not change it.
func Ask[T any](ctx context.Context, v *Viewer, question string, ask func(context.Context) (T, error)) (T, error) {
	return AskEvery(ctx, v, question, leastRest, ask)
}

// AskEvery is Ask with a longer rest after each good answer.
func AskEvery[T any](
	ctx context.Context, v *Viewer, question string, rest time.Duration, ask func(context.Context) (T, error),
) (T, error) {
	v.mu.Lock()
	a, known := v.answers.Get(question)
	if !known {
		a = &answer{err: errSlow}
		v.answers.Add(question, a)
	}
	if a.asking == nil && !time.Now().Before(a.due) {
		a.asking = make(chan struct{})
		go a.refresh(v, rest, func() (any, error) { return ask(v.ctx) })
	}
	asking, recent := a.asking, time.Since(a.due) < staleFor
	v.mu.Unlock()

	var late error
	if asking != nil {
		var enough <-chan time.Time
		if recent {
			enough = time.After(BriefWait)
		}
		select {
		case <-asking:
		case <-enough:
		case <-ctx.Done():
			late = errSlow
		}
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	value, _ := a.value.(T)
	if a.err != nil {
		return value, a.err
	}
	return value, late
}

func (a *answer) refresh(v *Viewer, rest time.Duration, ask func() (any, error)) {
	began := time.Now()
	value, err := ask()
	took := time.Since(began)
	if errors.Is(err, client.ErrUnavailable) {
		took = 0
	}
	if err != nil {
		rest = leastRest
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	// One slow answer may only have met a takeover.
	rest = max(min(restFactor*min(took, a.took), mostRest), rest)
	close(a.asking)
	*a = answer{value: value, err: err, took: took, due: began.Add(max(rest, time.Since(began)))}
}

// AskBriefly is Ask for a part that its page can do without.
func AskBriefly[T any](
	ctx context.Context, v *Viewer, question string, ask func(context.Context) (T, error),
) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, BriefWait)
	defer cancel()
	return Ask(ctx, v, question, ask)
}

// Invalidate has the next frame show what a user has just done.
func (v *Viewer) Invalidate() {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, a := range v.answers.Values() {
		if now := time.Now(); now.Before(a.due) {
			a.due = now
		}
	}
}

// Pending says why AskBriefly came back with nothing.
func Pending(err error, who string) string {
	if err == nil || errors.Is(err, errSlow) {
		return "Waiting for " + who + "…"
	}
	return err.Error()
}
