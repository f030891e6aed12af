package bus

import (
	"sync"

	"github.com/sublet/sublet/internal/core/fleet"
)

// PerCaller is how many requests of one user or member a service holds at once.
const PerCaller = 32

// Quota keeps one caller from taking all of a service's turns. Its zero value is ready.
type Quota struct {
	mu   sync.Mutex
	held map[string]int
}

// Take refuses a caller who has too much under way already. Otherwise Give must follow.
func (q *Quota) Take(caller string) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	// A service asks for all its own callers.
	if q.held[caller] >= PerCaller && !fleet.IsService(caller) {
		return fleet.Refuse(fleet.Busy, "%s has %d requests under way, which is the limit; wait for their answers",
			caller, PerCaller)
	}
	if q.held == nil {
		q.held = map[string]int{}
	}
	q.held[caller]++
	return nil
}

// Give ends what Take began.
func (q *Quota) Give(caller string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.held[caller]--; q.held[caller] == 0 {
		delete(q.held, caller)
	}
}
