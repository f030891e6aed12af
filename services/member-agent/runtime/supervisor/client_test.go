//go:build linux

package supervisor

import (
	"context"
	"testing"
	"time"
)

// A supervisor ends in good order when it finds the lock taken, which is all that `true` does.
func TestLockHeldByASupervisorThatNeverAnswersIsAFault(t *testing.T) {
	ctx, stop := context.WithTimeout(t.Context(), 6*startWithin)
	defer stop()
	c := &Client{Dir: t.TempDir(), Command: []string{"true"}}
	began := time.Now()
	if _, err := c.reach(ctx); err == nil || ctx.Err() != nil {
		t.Errorf("after %s of starting supervisors: %v", time.Since(began), err)
	}
}
