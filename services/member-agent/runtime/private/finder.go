//go:build linux

// Package private finds the entries of some directory trees that not every account may read. Under an agent that is
// not root a guest has the owner's uid and groups, so the kernel would let it read the owner's, and its sandbox has to
// cover them.
//
// A walk takes seconds, so its result is kept. The kernel queues the changes in each tree's upper levels, and they are
// applied when the list is next asked for. Nothing runs while nobody asks.
package private

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"
)

// walkEvery is the age at which a list that is in use is made anew. That finds what no watch reports: changes in the
// lower levels, and those that another machine has made to a network file system.
const walkEvery = 15 * time.Minute

// Scope says where to look. Its paths have no links in them.
type Scope struct {
	// Trees do not lie in one another.
	Trees []string
	// Except are left out with all that is in them, and count towards no bound.
	Except []string
}

func (s Scope) equal(other Scope) bool {
	return slices.Equal(s.Trees, other.Trees) && slices.Equal(s.Except, other.Except)
}

// Finder keeps the list. Its zero value is ready for use.
type Finder struct {
	mu      sync.Mutex
	current *list
	// walked is closed when the walk that is under way ends, and is nil if there is none.
	walked chan struct{}
}

// Find returns the topmost private entries in a scope. It calls waiting if it has to wait for a walk.
func (f *Finder) Find(ctx context.Context, scope Scope, log *slog.Logger, waiting func()) ([]string, error) {
	for {
		paths, walked := f.known(scope, log)
		if walked == nil {
			return paths, nil
		}
		waiting()
		select {
		case <-walked:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// known returns either the list or a walk to wait for.
func (f *Finder) known(scope Scope, log *slog.Logger) (paths []string, walked <-chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current != nil && (!f.current.equal(scope) || !f.current.update()) {
		f.current.close()
		f.current = nil
	}
	if f.walked == nil && (f.current == nil || time.Since(f.current.made) > walkEvery) {
		f.walked = make(chan struct{})
		go f.walk(scope, log)
	}
	if f.current == nil {
		return nil, f.walked
	}
	return slices.Clone(f.current.paths), nil
}

func (f *Finder) walk(scope Scope, log *slog.Logger) {
	made := newList(scope, log)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current != nil {
		f.current.close()
	}
	close(f.walked)
	f.current, f.walked = made, nil
}
