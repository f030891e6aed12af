//go:build linux && (amd64 || arm64)

package nvidia

import (
	"context"
	"errors"
	"fmt"
	"sync"
)

const mostLanes = 64

var errSwamped = errors.New("too many calls to the driver are unanswered")

// lanes lets one call for each key into a library at a time. A call that hangs there cannot be ended and keeps its
// thread, so it holds up later ones for the same card or process, and no others.
type lanes[K comparable] struct {
	mu   sync.Mutex
	busy map[K]chan struct{}
}

func (l *lanes[K]) enter(ctx context.Context, key K) error {
	for ctx.Err() == nil {
		ahead, err := l.try(key)
		if ahead == nil {
			return err
		}
		select {
		case <-ahead:
		case <-ctx.Done():
		}
	}
	return fmt.Errorf("waiting to call the driver: %w", ctx.Err())
}

func (l *lanes[K]) try(key K) (ahead chan struct{}, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if ahead := l.busy[key]; ahead != nil {
		return ahead, nil
	}
	if len(l.busy) >= mostLanes {
		return nil, errSwamped
	}
	if l.busy == nil {
		l.busy = map[K]chan struct{}{}
	}
	l.busy[key] = make(chan struct{})
	return nil, nil
}

func (l *lanes[K]) leave(key K) {
	l.mu.Lock()
	defer l.mu.Unlock()
	close(l.busy[key])
	delete(l.busy, key)
}

// inLane makes a call, and abandons it if ctx ends first.
func inLane[K comparable, T any](ctx context.Context, l *lanes[K], key K, call func() (T, error)) (none T, err error) {
	if err := l.enter(ctx, key); err != nil {
		return none, err
	}
	type answer struct {
		value T
		err   error
	}
	answered := make(chan answer, 1)
	go func() {
		value, err := call()
		l.leave(key)
		answered <- answer{value, err}
	}()
	select {
	case a := <-answered:
		return a.value, a.err
	case <-ctx.Done():
		return none, fmt.Errorf("the driver did not answer: %w", ctx.Err())
	}
}
