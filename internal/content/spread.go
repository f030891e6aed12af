package content

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"
)

// passOverFor is how long a holder that has failed is asked only for what nobody else has.
const passOverFor = 30 * time.Second

// spread gives each batch to the holder that has the fewest under way, so the faster ones do more.
type spread struct {
	mu      sync.Mutex
	holders []*holder
	turns   int
}

type holder struct {
	Source
	// last is asked only for what the others lack.
	last bool
	// askedAt is the turn in which it was last chosen, so that those which are idle take turns.
	underWay, askedAt int
	failedAt          time.Time
}

// Spread is a Source that asks several holders at once, and then last, which may be nil. It passes over one that lacks
// a chunk, sends it damaged or fails, so each must give up by itself when its machine has gone. It fails only for a
// chunk that nobody supplied and one that failed may have.
func Spread(holders []Source, last Source) Source {
	s := &spread{}
	for _, source := range holders {
		s.holders = append(s.holders, &holder{Source: source})
	}
	if last != nil {
		s.holders = append(s.holders, &holder{Source: last, last: true})
	}
	return s
}

func (h *holder) rank() int {
	switch {
	case time.Since(h.failedAt) < passOverFor:
		return 2
	case h.last:
		return 1
	}
	return 0
}

func (s *spread) choose(among []*holder) *holder {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := slices.MinFunc(among, func(a, b *holder) int {
		return cmp.Or(a.rank()-b.rank(), a.underWay-b.underWay, a.askedAt-b.askedAt)
	})
	s.turns++
	h.underWay, h.askedAt = h.underWay+1, s.turns
	return h
}

func (s *spread) done(h *holder, failed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h.underWay--; failed {
		h.failedAt = time.Now()
	}
}

func (s *spread) Get(ctx context.Context, hashes []Hash) ([][]byte, error) {
	data, wanted := make([][]byte, len(hashes)), make([]int, len(hashes))
	for i := range wanted {
		wanted[i] = i
	}
	var failure error
	for left := slices.Clone(s.holders); len(left) > 0 && len(wanted) > 0 && ctx.Err() == nil; {
		h := s.choose(left)
		err := GetInto(ctx, h, hashes, wanted, data)
		for _, i := range wanted {
			if data[i] != nil && Sum(data[i]) != hashes[i] {
				data[i], err = nil, damaged(hashes[i])
			}
		}
		s.done(h, err != nil && ctx.Err() == nil)
		failure = cmp.Or(err, failure)
		left = slices.DeleteFunc(left, func(other *holder) bool { return other == h })
		wanted = slices.DeleteFunc(wanted, func(i int) bool { return data[i] != nil })
	}
	if len(wanted) == 0 {
		return data, nil
	}
	return data, cmp.Or(ctx.Err(), failure)
}
