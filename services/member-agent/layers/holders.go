//go:build linux

package layers

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// The leader is asked often at first, when other members may just have begun on the same layer.
	soonestAsk, latestAsk = 250 * time.Millisecond, 10 * time.Second
	askWithin             = time.Second
)

// Holders follows who has a layer, for as long as it is being fetched.
type Holders struct {
	// Ask asks the leader, and Member gives the source that is one of the members in its answer.
	Ask    func(context.Context) (*pb.LayerHolders, error)
	Member func(name string) content.Source
	// Origin is the store or the submitter. It is asked only for what no member gives.
	Origin content.Source

	first sync.Once
	mu    sync.Mutex
	known *pb.LayerHolders
	all   content.Source
	due   time.Time
	pause time.Duration
}

// Source returns them all as one. Only the first call waits for the leader.
func (h *Holders) Source(ctx context.Context) content.Source {
	h.first.Do(func() { h.refresh(ctx) })
	h.mu.Lock()
	defer h.mu.Unlock()
	if time.Now().After(h.due) {
		h.due = time.Now().Add(askWithin)
		go h.refresh(context.WithoutCancel(ctx))
	}
	return h.all
}

func (h *Holders) refresh(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	answer, err := h.Ask(ctx)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pause = min(max(2*h.pause, soonestAsk), latestAsk)
	h.due = time.Now().Add(h.pause)
	names := func(list *pb.LayerHolders) []string { return slices.Concat(list.GetMembers(), list.GetArriving()) }
	// The same source is kept if it can be, since it knows who has been failing.
	if h.all == nil || err == nil && !slices.Equal(names(answer), names(h.known)) {
		var members []content.Source
		for _, name := range names(answer) {
			members = append(members, h.Member(name))
		}
		h.all = content.Spread(members, h.Origin)
	}
	if err == nil {
		h.known = answer
	}
}

// AnyWhole reports whether some member has been said to have all of it.
func (h *Holders) AnyWhole() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.known.GetMembers()) > 0
}
