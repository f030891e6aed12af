package main

import (
	"context"
	"sync"
)

// stage is services that stop together. It outlives the context that it was made from,
// so that stages can be stopped in order.
type stage struct {
	launch  func(run service, ready func())
	cancel  context.CancelFunc
	running sync.WaitGroup
	readies []chan struct{}
}

func newStage(parent context.Context, fail func(error)) *stage {
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	s := &stage{cancel: cancel}
	s.launch = func(run service, ready func()) {
		s.running.Go(func() {
			if err := run(ctx, ready); err != nil && ctx.Err() == nil {
				fail(err)
			}
		})
	}
	return s
}

func (s *stage) start(run service) *stage {
	ready := make(chan struct{})
	s.readies = append(s.readies, ready)
	s.launch(run, func() { close(ready) })
	return s
}

// await reports whether every service became ready before ctx ended.
func (s *stage) await(ctx context.Context) bool {
	for _, ready := range s.readies {
		select {
		case <-ready:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

func (s *stage) stop() {
	s.cancel()
	s.running.Wait()
}
