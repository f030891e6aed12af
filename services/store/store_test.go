package store

import (
	"context"
	"log/slog"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
)

// retries is a log that tells of each try to serve that failed.
type retries chan struct{}

func (r retries) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "cannot serve") {
		select {
		case r <- struct{}{}:
		default:
		}
	}
	return len(line), nil
}

func TestTryingAgainLeavesNoCacheBehind(t *testing.T) {
	for _, missing := range []string{"OBJ_" + bus.BlobsBucket, bus.LogsStream} {
		t.Run(missing, func(t *testing.T) {
			b := bustest.Start(t)
			b.Must(b.Connect(fleet.Admin).DeleteStream(t.Context(), missing))
			id, err := auth.Issue(b.Home, fleet.Metrics)
			b.Must(err)
			ctx, stop := context.WithCancel(t.Context())
			failed, ended := make(retries), make(chan error)
			go func() {
				ended <- Run(ctx, Config{Identity: id, Log: slog.New(slog.NewTextHandler(failed, nil)), Ready: func() {}})
			}()
			defer func() { stop(); b.Must(<-ended) }()

			cachesAfter := func(failures int) int {
				for range failures {
					select {
					case <-failed:
					case <-time.After(time.Minute):
						t.Fatal("it does not try again")
					}
				}
				var stacks strings.Builder
				b.Must(pprof.Lookup("goroutine").WriteTo(&stacks, 2))
				return strings.Count(stacks.String(), "created by github.com/hashicorp/golang-lru/v2/expirable")
			}
			if before, after := cachesAfter(1), cachesAfter(2); after > before {
				t.Errorf("the caches went from %d to %d", before, after)
			}
		})
	}
}
