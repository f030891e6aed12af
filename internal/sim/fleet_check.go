package sim

import (
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const describedViolations = 10

// checker watches for what must never happen. It goes by what members hold and by the scenario's
// own figures, never by the document or its ledger, so a mistake there cannot hide itself.
type checker struct {
	reserve float64
	perMin  int
	// voluntary are the times at which such moves began in the last minute.
	voluntary []time.Duration
	// open is what was wrong at the last look, so that a violation which lasts counts once.
	open  map[string]bool
	count int
	first []string
}

func newChecker(s fleet.Settings) *checker {
	return &checker{reserve: s.Reserve, perMin: s.PerMin, first: []string{}}
}

func (c *checker) violate(now time.Duration, text string) {
	if c.count++; len(c.first) < describedViolations {
		c.first = append(c.first, "at "+units.Duration(now)+", "+text)
	}
}

func (c *checker) inspect(members []*member, now time.Duration) {
	if !slices.ContainsFunc(members, func(m *member) bool { return m.changed }) {
		return
	}
	open, running := map[string]bool{}, map[replica]string{}
	found := func(text string) {
		if !c.open[text] && !open[text] {
			c.violate(now, text)
		}
		open[text] = true
	}
	for _, m := range members {
		if text := c.overbooked(m); text != "" {
			found(text)
		}
		for _, d := range m.directories {
			if !d.alive {
				continue
			}
			if other, twice := running[d.replica]; twice {
				found(fmt.Sprintf("%s/%d runs twice: on %s and on %s", d.replica.program, d.replica.index, other, m.name))
			}
			running[d.replica] = m.name
		}
	}
	c.open = open
}

// overbooked counts every guest that runs on a member or may yet, both ends of a move included.
func (c *checker) overbooked(m *member) string {
	var guests, cores uint32
	var memory uint64
	for _, d := range m.directories {
		if goal := d.order.GetGoal(); d.alive || goal == pb.Goal_GOAL_RUN || goal == pb.Goal_GOAL_RECEIVE ||
			d.order.GetMove() != "" {
			guests, cores, memory = guests+1, cores+d.program.cores, memory+d.program.memoryBytes
		}
	}
	// Bookings are in thousandths of a core, so a limit may be rounded by half of one.
	const rounding = 0.0005
	bookable := 1 - c.reserve
	if guests == 1 {
		bookable = 1
	}
	if float64(cores) <= bookable*float64(m.cores)+rounding && float64(memory) <= bookable*float64(m.memoryBytes) {
		return ""
	}
	return fmt.Sprintf("%s is overbooked: %d of %s and %s of %s go to %s, and reserve is %g",
		m.name, cores, units.Count(m.cores, "core"), units.Size(memory), units.Size(m.memoryBytes),
		units.Count(guests, "guest"), c.reserve)
}

func (c *checker) event(e *pb.Event, now time.Duration) {
	if e.GetKind() != "move.started" || e.GetMove().GetForced() {
		return
	}
	c.voluntary = append(slices.DeleteFunc(c.voluntary, func(at time.Duration) bool { return now-at >= time.Minute }), now)
	if len(c.voluntary) > c.perMin {
		c.violate(now, fmt.Sprintf("%s is over the budget: %s in a minute, and per_min is %d",
			e.GetMove().GetId(), units.Count(len(c.voluntary), "voluntary move"), c.perMin))
	}
}
