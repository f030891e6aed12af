package actions

import (
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const maxCached, maxCachedBytes = 1024, 32 << 20

type answer struct {
	etag, link string
	body       []byte
}

// cache holds the latest answers by address.
type cache struct {
	mu      sync.Mutex
	answers *simplelru.LRU[string, answer]
	bytes   int
}

func newCache() *cache {
	c := &cache{}
	// The size is positive.
	c.answers, _ = simplelru.NewLRU(maxCached, func(_ string, a answer) { c.bytes -= len(a.body) })
	return c
}

func (c *cache) get(address string) (answer, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.answers.Get(address)
}

func (c *cache) put(address string, a answer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Replacing would not call back.
	c.answers.Remove(address)
	c.answers.Add(address, a)
	for c.bytes += len(a.body); c.bytes > maxCachedBytes; {
		c.answers.RemoveOldest()
	}
}
