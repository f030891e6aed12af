package sched

import (
	"cmp"
	"maps"
	"slices"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// The mix is learned again after 1, 2, 4 and so on requests, and then after every learnEvery.
	learnEvery = 256
	// Past forgetAfter requests the counts are halved, so that the mix follows a lab whose work changes.
	forgetAfter = 16384
	maxShapes   = 1024
	// wasteRounds is how many more shares a leftover is expected to be offered.
	wasteRounds = 40
	// usualCard weighs shares against whole cards until a real card has been seen.
	usualCard = 24 << 30
)

// shape is what a request asks of GPUs.
type shape struct {
	gpus   uint32
	bytes  uint64
	models string
}

type tally struct{ count, cpu, memory float64 }

type namedModels struct {
	models string
	// share is of all the GPU that has been asked for.
	share float64
}

type seenShare struct {
	bytes uint64
	count float64
}

// mix is what has been learned from the GPU work that has arrived so far.
type mix struct {
	seen          map[shape]tally
	total, nextAt int
	cardBytes     uint64

	shares                []seenShare
	named                 []namedModels
	gpuPerCPU, gpuPerByte float64
	wastes                map[uint64]*[wholeCard + 1]float64
	// last is the table for cardBytes, since most cards are alike.
	last *[wholeCard + 1]float64
}

func newMix() *mix {
	return &mix{seen: map[shape]tally{}, nextAt: 1, cardBytes: usualCard, wastes: map[uint64]*[wholeCard + 1]float64{}}
}

// Observe notes some like requests.
func (m *mix) Observe(needs *pb.Needs, count int) {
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

func (m *mix) learn() {
	var gpu, cpu, memory float64
	shares, named := map[uint64]float64{}, map[string]float64{}
	for _, key := range slices.SortedFunc(maps.Keys(m.seen), func(a, b shape) int {
		return cmp.Or(cmp.Compare(a.gpus, b.gpus), cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.models, b.models))
	}) {
		t := m.seen[key]
		asked := t.count * float64(key.gpus) * float64(thousandths(key.bytes, m.cardBytes))
		if gpu, cpu, memory = gpu+asked, cpu+t.cpu, memory+t.memory; key.bytes > 0 {
			shares[key.bytes] += t.count
		}
		if key.models != "" {
			named[key.models] += asked
		}
	}
	m.shares, m.named, m.gpuPerCPU, m.gpuPerByte, m.last = nil, nil, 0, 0, nil
	clear(m.wastes)
	for _, bytes := range slices.Sorted(maps.Keys(shares)) {
		m.shares = append(m.shares, seenShare{bytes, shares[bytes]})
	}
	for _, models := range slices.Sorted(maps.Keys(named)) {
		m.named = append(m.named, namedModels{models, named[models] / gpu})
	}
	if cpu > 0 {
		m.gpuPerCPU = gpu / cpu
	}
	if memory > 0 {
		m.gpuPerByte = gpu / memory
	}
}

// waste says, for each leftover of a card of this size, how much of it is expected to stay unused.
func (m *mix) waste(cardBytes uint64) *[wholeCard + 1]float64 {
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
func (m *mix) expectWaste(cardBytes uint64) *[wholeCard + 1]float64 {
	var waste, chances [wholeCard + 1]float64
	var total float64
	for _, share := range m.shares {
		if total += share.count; share.bytes < cardBytes {
			chances[thousandths(share.bytes, cardBytes)] += share.count
		}
	}
	for left := range wholeCard {
		waste[left] = float64(left)
	}
	for range wasteRounds {
		before := waste
		for share, count := range chances {
			for left, chance := share, count/total; count > 0 && left < wholeCard; left++ {
				waste[left] -= chance * max(before[left]-before[left-share], 0)
			}
		}
	}
	return &waste
}
