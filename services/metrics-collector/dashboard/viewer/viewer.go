// Package viewer asks the fleet in a user's name, and shares the answers among all the pages that they have open.
package viewer

import (
	"context"
	"errors"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/signin"
)

const (
	viewerLasts    = 10 * time.Minute
	answersPerUser = 128
	tailsPerUser   = signin.StreamsPerUser
)

// Everyone is the viewer of what any user would be shown.
var Everyone = signin.Person{Name: fleet.Dashboard}

// Viewer is what all the pages of one user share: a connection in their name, and the answers that came over it.
type Viewer struct {
	*client.Client
	// ctx outlives the page that asked, since others may wait for the same answer.
	ctx      context.Context
	stop     context.CancelFunc
	Activity *Activity

	mu      sync.Mutex
	answers *lru.Cache[string, *answer]
	tails   *lru.Cache[string, *tail]
	// usedAt is guarded by the lock of viewers.
	usedAt time.Time
}

func newViewer(c *client.Client) *Viewer {
	v := &Viewer{Client: c, Activity: newActivity()}
	v.ctx, v.stop = context.WithCancel(context.Background())
	// These fail only for a size under one.
	v.answers, _ = lru.New[string, *answer](answersPerUser)
	v.tails, _ = lru.New[string, *tail](tailsPerUser)
	return v
}

func (v *Viewer) close() {
	v.stop()
	v.Close()
}

// Pool has a viewer for each user who has looked lately.
type Pool struct {
	connect func(user string) (*client.Client, error)

	mu sync.Mutex
	// byUser is nil once the dashboard has stopped.
	byUser map[signin.Person]*Viewer
}

// NewPool takes what makes a client in a user's name.
func NewPool(connect func(user string) (*client.Client, error)) *Pool {
	return &Pool{connect: connect, byUser: map[signin.Person]*Viewer{}}
}

// Of connects if the user has no viewer yet.
func (vs *Pool) Of(p signin.Person) (*Viewer, error) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	if vs.byUser == nil {
		return nil, errors.New("the dashboard is stopping")
	}
	if vs.byUser[p] == nil {
		c, err := vs.connect(p.Name)
		if err != nil {
			return nil, err
		}
		vs.byUser[p] = newViewer(c)
	}
	vs.byUser[p].usedAt = time.Now()
	return vs.byUser[p], nil
}

// DropIdle closes those that have not been used for a while.
func (vs *Pool) DropIdle() {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	for p, v := range vs.byUser {
		if time.Since(v.usedAt) > viewerLasts {
			v.close()
			delete(vs.byUser, p)
		}
	}
}

// Close closes them all.
func (vs *Pool) Close() {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	for _, v := range vs.byUser {
		v.close()
	}
	vs.byUser = nil
}
