// Package mix learns what the work that arrives asks for, and so what a member's leftovers are likely to be worth.
package mix

import (
	"cmp"
	"maps"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// WholeCard is the unit in which GPUs are counted.
	WholeCard = 1000
	// The mix is learned again after 1, 2, 4 and so on requests, and then after every learnEvery.
	learnEvery = 256
	// Past forgetAfter requests the counts are halved, so that the mix follows a lab whose work changes.
	forgetAfter = 16384
	maxShapes   = 1024
	// wasteRounds is how many more shares a leftover is expected to be offered.
	wasteRounds = 40
	// UsualCard weighs shares against whole cards until a real card has been seen.
	UsualCard = 24 << 30
)

// shape is what a request asks of GPUs.
type shape struct {
	gpus   uint32
	bytes  uint64
	models string
}

type tally struct{ count, cpu, memory float64 }

// NamedModels is a set of models that some work insists on.
type NamedModels struct {
	Models string
	// Share is of all the GPU that has been asked for.
	Share float64
}

type seenShare struct {
	bytes uint64
	count float64
}

// Mix is what has been learned from the work that has arrived so far.
type Mix struct {
	Named []NamedModels

	seen          map[shape]tally
	total, nextAt int
	cardBytes     uint64

	shares                []seenShare
	gpuPerCPU, gpuPerByte float64
	wastes                map[uint64]*[WholeCard + 1]float64
	// last is the table for cardBytes, since most cards are alike.
	last *[WholeCard + 1]float64

	// sizes counts all requests, those for no GPU too, and is forgotten at its own pace.
	sizes sizes
	// yield is nil until it is next needed.
	yield *Yield
}

// New has learned nothing.
func New() *Mix {
	return &Mix{seen: map[shape]tally{}, nextAt: 1, cardBytes: UsualCard, wastes: map[uint64]*[WholeCard + 1]float64{}}
}

// Observe notes some like requests.
func (m *Mix) Observe(needs *pb.Needs, count int) {
	if m.sizes.observe(needs, m.cardBytes, count) {
		m.yield = nil
	}
	key, n := shape{needs.GetGpus(), needs.GetGpuMemoryBytes(), needs.GetGpuModel()}, float64(count)
	t, known := m.seen[key]
	if key.gpus == 0 || !known && len(m.seen) >= maxShapes {
		return
	}
	m.seen[key] = tally{t.count + n, t.cpu + n*float64(needs.GetCpuMillis()), t.memory + n*float64(needs.GetMemoryBytes())}
	if m.total += count; m.total > forgetAfter {
		m.total, m.nextAt = m.total/2, 0
		for key, t := range m.seen {
			if m.seen[key] = (tally{t.count / 2, t.cpu / 2, t.memory / 2}); t.count < 1 {
				delete(m.seen, key)
			}
		}
	}
	if m.total >= m.nextAt {
		m.nextAt = m.total + min(m.total, learnEvery)
		m.learn()
	}
}

func (m *Mix) learn() {
	var gpu, cpu, memory float64
	shares, named := map[uint64]float64{}, map[string]float64{}
	for _, key := range slices.SortedFunc(maps.Keys(m.seen), func(a, b shape) int {
		return cmp.Or(cmp.Compare(a.gpus, b.gpus), cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.models, b.models))
	}) {
		t := m.seen[key]
		asked := t.count * float64(key.gpus) * float64(Thousandths(key.bytes, m.cardBytes))
		if gpu, cpu, memory = gpu+asked, cpu+t.cpu, memory+t.memory; key.bytes > 0 {
			shares[key.bytes] += t.count
		}
		if key.models != "" {
			named[key.models] += asked
		}
	}
	m.shares, m.Named, m.gpuPerCPU, m.gpuPerByte, m.last = nil, nil, 0, 0, nil
	clear(m.wastes)
	for _, bytes := range slices.Sorted(maps.Keys(shares)) {
		m.shares = append(m.shares, seenShare{bytes, shares[bytes]})
	}
	for _, models := range slices.Sorted(maps.Keys(named)) {
		m.Named = append(m.Named, NamedModels{models, named[models] / gpu})
	}
	if cpu > 0 {
		m.gpuPerCPU = gpu / cpu
	}
	if memory > 0 {
		m.gpuPerByte = gpu / memory
	}
}

// Waste says, for each leftover of a card of this size, how much of it is expected to stay unused.
func (m *Mix) Waste(cardBytes uint64) *[WholeCard + 1]float64 {
	if m.last != nil && cardBytes == m.cardBytes {
		return m.last
	}
	if m.wastes[cardBytes] == nil {
		m.wastes[cardBytes] = m.expectWaste(cardBytes)
	}
	m.cardBytes, m.last = cardBytes, m.wastes[cardBytes]
	return m.last
}

// expectWaste starts from all of a leftover being lost. In each round it is offered a random share,
// which it takes if that helps.
func (m *Mix) expectWaste(cardBytes uint64) *[WholeCard + 1]float64 {
	var waste, chances [WholeCard + 1]float64
	var total float64
	for _, share := range m.shares {
		if total += share.count; share.bytes < cardBytes {
			chances[Thousandths(share.bytes, cardBytes)] += share.count
		}
	}
	for left := range WholeCard {
		waste[left] = float64(left)
	}
	for range wasteRounds {
		before := waste
		for share, count := range chances {
			for left, chance := share, count/total; count > 0 && left < WholeCard; left++ {
				waste[left] -= chance * max(before[left]-before[left-share], 0)
			}
		}
	}
	return &waste
}

// Stranded is the free GPU that a member's free CPU and memory could not serve.
func (m *Mix) Stranded(gpu, cpu, memory float64) float64 {
	served := gpu
	if m.gpuPerCPU > 0 {
		served = min(served, cpu*m.gpuPerCPU)
	}
	if m.gpuPerByte > 0 {
		served = min(served, memory*m.gpuPerByte)
	}
	return gpu - max(served, 0)
}

// Thousandths rounds a share of a card up. No bytes stand for all of it.
func Thousandths(bytes, cardBytes uint64) int {
	if bytes == 0 || bytes >= cardBytes {
		return WholeCard
	}
	return int((bytes*WholeCard + cardBytes - 1) / cardBytes)
}
