package files

import (
	"math"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// cacheBytes is a bound on bytes and not on packs, since those of small files are many and small.
const cacheBytes = 16 << 20

// cache holds the chunks of the packs that were used last.
type cache struct {
	mu    sync.Mutex
	packs *simplelru.LRU[string, [][]byte]
	bytes int
}

func newCache() *cache {
	c := &cache{}
	// It fails only for a size under one.
	c.packs, _ = simplelru.NewLRU(math.MaxInt, func(_ string, chunks [][]byte) { c.bytes -= weight(chunks) })
	return c
}

func weight(chunks [][]byte) int {
	const perPack, perChunk = 256, 24
	total := perPack
	for _, data := range chunks {
		total += len(data) + perChunk
	}
	return total
}

func (c *cache) Get(pack string) ([][]byte, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.packs.Get(pack)
}

func (c *cache) Add(pack string, chunks [][]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.packs.Remove(pack)
	c.packs.Add(pack, chunks)
	for c.bytes += weight(chunks); c.bytes > cacheBytes; {
		c.packs.RemoveOldest()
	}
}
