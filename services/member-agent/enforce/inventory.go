//go:build linux

package enforce

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/wake"
	"github.com/sublet/sublet/services/member-agent/reconcile"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

const (
	// Cards are looked for often at first, since an agent may start before the driver does as the machine boots. Later
	// it is seldom, since a driver with no card tries to load the kernel's module each time.
	firstDiscovery, slowestDiscovery = time.Second, 2 * time.Minute
	// DriverWithin allows for many cards that have gone to sleep.
	DriverWithin = 20 * time.Second
)

// inventory is the machine's cards, as far as they have been found. None is ever dropped.
type inventory struct {
	cfg Config
	// driver is set before there are any cards, and is to be used only once there are some.
	driver gpu.Driver
	found  atomic.Pointer[[]*card]
	// failure says why a driver that is installed cannot be opened.
	failure atomic.Pointer[string]
	record  *cardsRecord
}

func newInventory(cfg Config) *inventory {
	in := &inventory{cfg: cfg, record: readCardsRecord(cfg.Dir, cfg.Log)}
	in.found.Store(new([]*card))
	in.failure.Store(new(string))
	return in
}

func (in *inventory) cards() []*card { return *in.found.Load() }

// discover looks for cards, and reports whether it has news.
func (in *inventory) discover(ctx context.Context) (news bool) {
	ctx, cancel := context.WithTimeout(ctx, DriverWithin)
	defer cancel()
	if in.driver != nil {
		_ = in.driver.Discover(ctx) // The cards that are known say for themselves that they do not answer.
	} else if driver, err := in.cfg.OpenDriver(ctx); driver != nil {
		in.driver = driver
		in.failure.Store(new(string))
	} else if err != nil && *in.failure.Swap(new(reconcile.Brief(err.Error()))) == "" {
		in.cfg.Log.Warn("this member lends no GPU until its driver works", "error", err)
		return true
	} else {
		return false
	}
	cards := slices.Clone(in.cards())
	for _, c := range in.driver.Cards()[len(cards):] {
		cards = append(cards, &card{
			Card: c, lent: in.cfg.Lent(c), seen: map[int]sighting{}, readAt: proc.Now(), wake: wake.New(),
		})
		in.record.recall(cards[len(cards)-1])
	}
	slices.SortFunc(cards, func(a, b *card) int { return a.Index - b.Index })
	return len(*in.found.Swap(&cards)) < len(cards)
}

// keepFinding calls watch once for each card, those that appear later included.
func (in *inventory) keepFinding(ctx context.Context, watch func(*card)) {
	watched := map[*card]bool{}
	for pause := firstDiscovery; ; pause = min(pause*3/2, slowestDiscovery) {
		for _, c := range in.cards() {
			if !watched[c] {
				watched[c] = true
				watch(c)
			}
		}
		if !bus.Pause(ctx, pause) {
			return
		}
		if in.discover(ctx) {
			in.cfg.Found(in.LentCards())
			in.cfg.Changed()
		}
	}
}

func (in *inventory) cardsOf(uuids []string) (cards []*card) {
	for _, c := range in.cards() {
		if slices.Contains(uuids, c.UUID) {
			cards = append(cards, c)
		}
	}
	return cards
}

// LentCards gives the numbers of those that are lent.
func (in *inventory) LentCards() (indexes []int) {
	for _, c := range in.cards() {
		if c.lent {
			indexes = append(indexes, c.Index)
		}
	}
	return indexes
}

// Indexes gives the numbers of these cards.
func (in *inventory) Indexes(uuids []string) (indexes []int) {
	for _, c := range in.cardsOf(uuids) {
		indexes = append(indexes, c.Index)
	}
	return indexes
}

// OtherCards lists all the machine's cards but these, lent or not.
func (in *inventory) OtherCards(uuids []string) (others []string) {
	for _, c := range in.cards() {
		if !slices.Contains(uuids, c.UUID) {
			others = append(others, c.UUID)
		}
	}
	return others
}

// Model names these cards' models, each once.
func (in *inventory) Model(uuids []string) string {
	models := fleet.Set{}
	for _, c := range in.cardsOf(uuids) {
		models.Add(c.Model)
	}
	return strings.Join(models.Sorted(), "|")
}

// Devices lists the nodes that a sandbox must show for these cards.
func (in *inventory) Devices(uuids []string) (paths []string) {
	for _, c := range in.cardsOf(uuids) {
		paths = append(paths, c.Devices...)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}
