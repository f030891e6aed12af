// Package speed says how fast each member's cores and cards are, beside the best in the fleet.
//
// Cores are measured by their agents, cards are rated by model, and an admin's figure replaces either. What has no
// figure counts as the best, so that a new kind of machine is never passed over.
package speed

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxFigure       = 10_000
	maxSettingBytes = 16 << 10
	// coreSteps is how finely measurements are told apart, which is no finer than they can be repeated.
	coreSteps = 10
)

// Settings are an admin's figures, each a list of NAME=NUMBER: by member for cores, and by model for cards.
type Settings struct{ Cores, GPUs string }

// Check says what is wrong with such a list.
func Check(text string) error {
	_, err := parse(text)
	return err
}

func parse(text string) (map[string]uint32, error) {
	if len(text) > maxSettingBytes {
		return nil, fmt.Errorf("it is over %d bytes; list fewer", maxSettingBytes)
	}
	figures := map[string]uint32{}
	for entry := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		name, number, _ := strings.Cut(entry, "=")
		figure, err := strconv.ParseUint(strings.TrimSpace(number), 10, 32)
		if err != nil || figure == 0 || figure > maxFigure || len(words(name)) == 0 {
			return nil, fmt.Errorf("%.80q is not NAME=NUMBER, with a whole number from 1 to %d; "+
				"`sublet members` shows the present figures", entry, maxFigure)
		}
		figures[strings.TrimSpace(name)] = uint32(figure)
	}
	return figures, nil
}

// Table holds the figures of one fleet. It never changes.
type Table struct {
	// processors has the best measurement of each kind. Like machines so come out equal, however busy one of them was
	// when it joined.
	processors, members, models map[string]uint32
	bestCores, bestCard         uint32
}

// Survey counts members that are down too, so that scores do not jump when one comes and goes.
func Survey(members []*pb.Member, settings Settings) *Table {
	t := &Table{processors: map[string]uint32{}, models: map[string]uint32{}}
	// Both were checked when they were set.
	t.members, _ = parse(settings.Cores)
	set, _ := parse(settings.GPUs)
	members = slices.DeleteFunc(slices.Clone(members), (*pb.Member).GetRemoved)
	for _, m := range members {
		facts := m.GetFacts()
		if measured := min(facts.GetCoreSpeed(), maxFigure); measured > t.processors[facts.GetProcessor()] {
			t.processors[facts.GetProcessor()] = measured
		}
		for _, card := range facts.GetGpus() {
			if _, rated := t.models[card.GetModel()]; !rated {
				t.models[card.GetModel()] = cmp.Or(rate(card.GetModel(), set), rate(card.GetModel(), ratings))
				t.bestCard = max(t.bestCard, t.Card(card))
			}
		}
	}
	for _, m := range members {
		t.bestCores = max(t.bestCores, t.Cores(m))
	}
	return t
}

// Alike reports whether two versions of a member add the same to a survey. Either may be nil.
func Alike(a, b *pb.Member) bool {
	x, y := a.GetFacts(), b.GetFacts()
	return (a == nil) == (b == nil) && a.GetRemoved() == b.GetRemoved() && x.GetProcessor() == y.GetProcessor() &&
		x.GetCoreSpeed() == y.GetCoreSpeed() &&
		slices.EqualFunc(x.GetGpus(), y.GetGpus(), func(c, d *pb.Gpu) bool { return c.GetModel() == d.GetModel() })
}

// Equal reports whether two tables give the same answers.
func (t *Table) Equal(o *Table) bool {
	return t.bestCores == o.bestCores && t.bestCard == o.bestCard && maps.Equal(t.processors, o.processors) &&
		maps.Equal(t.members, o.members) && maps.Equal(t.models, o.models)
}

// Cores is the figure of each of a member's cores, or 0.
func (t *Table) Cores(m *pb.Member) uint32 {
	return cmp.Or(t.members[m.GetName()], t.processors[m.GetFacts().GetProcessor()])
}

// Card is the figure of a member's card, or 0. An A100 has 100.
func (t *Table) Card(card *pb.Gpu) uint32 { return t.models[card.GetModel()] }

// CoresLag is the part of the best cores' speed that a member's lack.
func (t *Table) CoresLag(m *pb.Member) float64 {
	return math.Round(lag(t.Cores(m), t.bestCores)*coreSteps) / coreSteps
}

// CardLag is the part of the best card's speed that a card lacks.
func (t *Table) CardLag(card *pb.Gpu) float64 { return lag(t.Card(card), t.bestCard) }

func lag(figure, best uint32) float64 {
	if figure == 0 || figure >= best {
		return 0
	}
	return 1 - float64(figure)/float64(best)
}
