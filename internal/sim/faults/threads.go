package faults

import (
	"context"
	"fmt"
	"iter"
	"runtime/debug"
	"slices"
)

// maxTurns is far more than an agent needs to come to rest at one instant.
const maxTurns = 1000

// threads runs an agent's goroutines one at a time and in a fixed order, so that a seed always tells the same story.
type threads struct {
	all     []*thread
	running *thread
}

type thread struct {
	resume func() (struct{}, bool)
	yield  func(struct{}) bool
	stop   func()
	ready  func() bool
}

// killed unwinds a thread whose agent has died.
type killed struct{}

func (ts *threads) Go(do func()) {
	t := &thread{ready: func() bool { return true }}
	t.resume, t.stop = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if broken := recover(); broken != nil && broken != (killed{}) {
				panic(fmt.Sprintf("%v\n%s", broken, debug.Stack()))
			}
		}()
		t.yield = yield
		do()
	})
	ts.all = append(ts.all, t)
}

// until suspends the running thread until a condition holds or ctx ends.
func (ts *threads) until(ctx context.Context, holds func() bool) error {
	t := ts.running
	t.ready = func() bool { return ctx.Err() != nil || holds() }
	if !t.yield(struct{}{}) {
		panic(killed{})
	}
	return ctx.Err()
}

// runReady returns when every thread is waiting for something else than another.
func (ts *threads) runReady() {
	for turns, ran := 0, true; ran; turns++ {
		if turns > maxTurns {
			panic("an agent is spinning")
		}
		ran = false
		for _, t := range slices.Clone(ts.all) {
			if !t.ready() {
				continue
			}
			ran, ts.running = true, t
			if _, alive := t.resume(); !alive {
				ts.all = slices.DeleteFunc(ts.all, func(other *thread) bool { return other == t })
			}
		}
	}
}

func (ts *threads) kill() {
	for _, ts.running = range ts.all {
		ts.running.stop()
	}
}
