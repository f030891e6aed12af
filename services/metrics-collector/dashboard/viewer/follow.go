package viewer

import (
	"context"
	"time"
)

// backlog is how many events before the newest a user's past starts from.
const backlog = 20_000

// CatchUp reads the user's new events. The leader chooses which those are, so no two users share them.
func (v *Viewer) CatchUp(ctx context.Context, shared *Viewer) error {
	_, err := Ask(ctx, v, "past", func(ctx context.Context) (none struct{}, err error) {
		members, err := shared.BriefMembers(ctx)
		if err != nil {
			return none, err
		}
		work, err := v.PresentWork(ctx)
		if err != nil {
			return none, err
		}
		if err := v.readEvents(ctx); err != nil {
			return none, err
		}
		p := v.Activity
		p.mu.Lock()
		defer p.mu.Unlock()
		p.infer(members, work, time.Now())
		p.trim(time.Now())
		return none, nil
	})
	return err
}

func (v *Viewer) readEvents(ctx context.Context) error {
	p := v.Activity
	p.reading.Lock()
	defer p.reading.Unlock()
	if !p.started {
		status, err := v.Status(ctx)
		if err != nil {
			return err
		}
		p.after, p.started = max(status.GetEvents(), backlog)-backlog, true
	}
	for {
		page, err := v.EventPage(ctx, p.after)
		if err != nil || page.GetThrough() <= p.after {
			return err
		}
		p.mu.Lock()
		for _, e := range page.GetEvents() {
			if e.GetNumber() > p.after {
				p.take(e)
			}
		}
		p.trim(time.Now())
		p.mu.Unlock()
		p.after = page.GetThrough()
	}
}
