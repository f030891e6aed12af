// Package crowd is a fleet of members that run nothing. Each has its own identity and TLS connection, and beats,
// samples and fetches specs as an agent does. They take no part in moves, and send no output.
package crowd

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
)

// Config says what the members are like.
type Config struct {
	// Home is the fleet's founding home.
	Home           string
	Members, Cores int
	// Subtasks succeed after a random time of up to Longest.
	Longest time.Duration
}

// Crowd counts what its members see.
type Crowd struct {
	Config
	// Running counts the guests that are alive, Started those that ever were,
	// and Stopped those that were taken away unfinished.
	Running, Started, Stopped atomic.Int64

	members []*member
	living  sync.WaitGroup
}

// Start returns once every member is connected. They live until ctx ends.
func Start(ctx context.Context, cfg Config) (*Crowd, error) {
	h, err := home.At(cfg.Home)
	if err != nil {
		return nil, err
	}
	c := &Crowd{Config: cfg, members: make([]*member, cfg.Members)}
	var joining errgroup.Group
	joining.SetLimit(4)
	for i := range c.members {
		joining.Go(func() error {
			id, err := auth.Issue(h, fmt.Sprintf("m%05d", i))
			if err != nil {
				return err
			}
			nc, err := bus.ConnectService(id, slog.New(slog.DiscardHandler))
			if err != nil {
				return err
			}
			m := newMember(c, id.Name, nc)
			c.members[i] = m
			c.living.Go(func() { m.live(ctx) })
			return m.listen()
		})
	}
	return c, joining.Wait()
}

// Wait returns once all have left.
func (c *Crowd) Wait() { c.living.Wait() }

// AnsweredSince counts the members whose leases have been renewed by a beat sent since then.
func (c *Crowd) AnsweredSince(then time.Time) (count int) {
	for _, m := range c.members {
		if m.renewedAt.Load() > int64(then.Sub(epoch)) {
			count++
		}
	}
	return count
}

var epoch = time.Now()
