package dashboard

import (
	"context"
	"errors"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
)

const (
	viewerLasts    = 10 * time.Minute
	answersPerUser = 128
	tailsPerUser   = streamsPerUser
)

// everyone is the viewer of what any user would be shown.
var everyone = person{name: fleet.Dashboard}

// viewer is what all the pages of one user share: a connection in their name, and the answers that came over it.
type viewer struct {
	*client.Client
	// ctx outlives the page that asked, since others may wait for the same answer.
	ctx  context.Context
	stop context.CancelFunc
	past *past

	mu      sync.Mutex
	answers *lru.Cache[string, *answer]
	tails   *lru.Cache[string, *tail]
	// usedAt is guarded by the lock of viewers.
	usedAt time.Time
}

func newViewer(c *client.Client) *viewer {
	v := &viewer{Client: c, past: newPast()}
	v.ctx, v.stop = context.WithCancel(context.Background())
	// These fail only for a size under one.
	v.answers, _ = lru.New[string, *answer](answersPerUser)
	v.tails, _ = lru.New[string, *tail](tailsPerUser)
	return v
}

func (v *viewer) close() {
	v.stop()
	v.Close()
}

type viewers struct {
	connect func(user string) (*client.Client, error)

	mu sync.Mutex
	// byUser is nil once the dashboard has stopped.
	byUser map[person]*viewer
}

func (vs *viewers) of(p person) (*viewer, error) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	if vs.byUser == nil {
		return nil, errors.New("the dashboard is stopping")
	}
	if vs.byUser[p] == nil {
		c, err := vs.connect(p.name)
		if err != nil {
			return nil, err
		}
		vs.byUser[p] = newViewer(c)
	}
	vs.byUser[p].usedAt = time.Now()
	return vs.byUser[p], nil
}

func (vs *viewers) dropIdle(idle time.Duration) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	for p, v := range vs.byUser {
		if time.Since(v.usedAt) > idle {
			v.close()
			delete(vs.byUser, p)
		}
	}
}

func (vs *viewers) close() {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	for _, v := range vs.byUser {
		v.close()
	}
	vs.byUser = nil
}
