package dashboard

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	lanesPerPage = 30
	// A lane's bars are packed into rows, of which the last takes whatever is left. Heights are in pixels.
	maxRows, rowHeight, lanePadding, axisHeight = 6, 24, 8, 26
	// Past these, a lane's oldest bars and spells, and the oldest arrows, are left out.
	marksPerLane, maxArrows = 150, 200
	// sliver is the least width of a bar, as a fraction of the chart's, and the widest gap across which two of one work become one.
	sliver = 0.003
)

type window struct {
	Name         string
	length, tick time.Duration
}

var windows = []window{
	{"3m", 3 * time.Minute, time.Minute / 2}, {"15m", 15 * time.Minute, 3 * time.Minute}, {"1h", time.Hour, 10 * time.Minute},
	{"6h", 6 * time.Hour, time.Hour}, {"24h", pastLasts, 4 * time.Hour},
}

type mark struct {
	ID               int
	Kind, Label, Tip string
	Keyspace, Name   string
	X, Width         float64
	Y                int
	of               subject
	start, end       time.Time
}

type lane struct {
	Member       string
	Standing     standing
	Y, Height    int
	Spells, Bars []mark
}

// Middle is where its name stands.
func (l lane) Middle() int { return l.Y + l.Height/2 }

// Bottom is where the next begins.
func (l lane) Bottom() int { return l.Y + l.Height }

type arrow struct {
	*pb.Move
	X      float64
	Y1, Y2 int
}

type tick struct {
	X     float64
	Label string
}

type timelinePage struct {
	*visit
	Windows []window
	Window  window
	Ticks   []tick
	Lanes   []lane
	Arrows  []arrow
	Height  int
	Pager   pager
}

func (p *timelinePage) from() time.Time { return p.Now.Add(-p.Window.length) }

func (p *timelinePage) x(t time.Time) float64 {
	return clamp(float64(t.Sub(p.from())) / float64(p.Window.length))
}

func (p *timelinePage) markOf(s stretch) mark {
	m := mark{ID: s.id, Kind: s.kind, Keyspace: s.keyspace, Name: s.name, Label: label(s.name, s.index), of: s.subject, start: s.start, end: cmp.Or(s.end, p.Now)}
	m.X = min(p.x(m.start), 1-sliver)
	m.Width = max(p.x(m.end)-m.X, sliver)
	what := cmp.Or(s.why, s.on+" is "+map[string]string{wasBusy: "busy", wasTaken: "with its owner", wasDown: "down"}[s.kind])
	if s.name != "" {
		what = m.Label + map[string]string{ran: " on ", wasParked: " parked on "}[s.kind] + s.on
	}
	if m.Tip = what + ", since " + p.clock(s.start); !s.end.IsZero() {
		m.Tip = fmt.Sprintf("%s, %s to %s", what, p.clock(s.start), p.clock(s.end))
	}
	return m
}

// pack puts each bar in the first row that has room, unless it carries on from a bar of the same placement.
func pack(bars []mark) (rows [][]mark) {
	for _, bar := range bars {
		last := func(row []mark) *mark { return &row[len(row)-1] }
		free := func(row []mark) bool { return !last(row).end.After(bar.start) }
		i := slices.IndexFunc(rows, func(row []mark) bool { return free(row) && last(row).of == bar.of })
		if i < 0 {
			i = slices.IndexFunc(rows, free)
		}
		if i < 0 && len(rows) < maxRows {
			rows = append(rows, []mark{bar})
			continue
		}
		if i < 0 {
			i = maxRows - 1
		}
		before := last(rows[i])
		alike := before.Keyspace == bar.Keyspace && before.Name == bar.Name && before.Kind == bar.Kind
		if !alike || bar.X > before.X+before.Width+sliver || free(rows[i]) && bar.Width > 4*sliver {
			rows[i] = append(rows[i], bar)
			continue
		}
		before.Label, before.Tip, before.Width = bar.Name, "several runs of "+bar.Name, max(before.Width, bar.X+bar.Width-before.X)
		if bar.end.After(before.end) {
			before.end = bar.end
		}
	}
	return rows
}

func (p *timelinePage) addLane(m *pb.MemberView, stretches []stretch) {
	l := lane{Member: m.GetName(), Standing: standingOf(m), Y: p.Height}
	var bars []mark
	for _, s := range stretches {
		if s.name == "" {
			l.Spells = append(l.Spells, p.markOf(s))
		} else {
			bars = append(bars, p.markOf(s))
		}
	}
	rows := pack(bars)
	for i, row := range rows {
		for _, bar := range row[max(len(row)-marksPerLane/len(rows), 0):] {
			bar.Y = l.Y + lanePadding + i*rowHeight
			l.Bars = append(l.Bars, bar)
		}
	}
	l.Spells, l.Height = l.Spells[max(len(l.Spells)-marksPerLane, 0):], max(len(rows), 1)*rowHeight+2*lanePadding
	p.Lanes, p.Height = append(p.Lanes, l), p.Height+l.Height
}

// anchor finds the height at which a move leaves or reaches a member. For one that is not on this page it gives 0.
func (p *timelinePage) anchor(move *pb.Move, member string, at time.Time) int {
	i := slices.IndexFunc(p.Lanes, func(l lane) bool { return l.Member == member })
	if i < 0 {
		return 0
	}
	var moved subject
	if legs := move.GetLegs(); len(legs) > 0 {
		moved.keyspace, moved.name, moved.index = fleet.SplitReplicaID(legs[0].GetPlacement())
	}
	for _, bar := range p.Lanes[i].Bars {
		if bar.of == moved && !at.Before(bar.start) && !at.After(bar.end) {
			return bar.Y + rowHeight/2
		}
	}
	return p.Lanes[i].Middle()
}

func (p *timelinePage) addArrow(move *pb.Move) {
	at := move.GetStartedAt().AsTime()
	for _, step := range move.GetSteps() {
		if step.GetStep() == pb.MoveStep_MOVE_STEP_SWITCH {
			at = step.GetAt().AsTime()
		}
	}
	a := arrow{move, min(p.x(at), 1-sliver), p.anchor(move, move.GetFrom(), at), p.anchor(move, move.GetTo(), at)}
	switch {
	case at.Before(p.from()) || a.Y1+a.Y2 == 0:
		return
	case a.Y1 == 0:
		a.Y1 = a.Y2 - rowHeight
	case a.Y2 == 0:
		a.Y2 = a.Y1 + rowHeight
	}
	p.Arrows = append(p.Arrows, a)
}

func (p *timelinePage) addTicks() {
	_, offset := p.Now.Zone()
	zone, layout := time.Duration(offset)*time.Second, "15:04"
	if p.Window.tick < time.Minute {
		layout = time.TimeOnly
	}
	// A label at either edge would be cut in half.
	const margin = 0.05
	for t := p.from().Add(zone).Truncate(p.Window.tick).Add(-zone); t.Before(p.Now); t = t.Add(p.Window.tick) {
		if x := p.x(t); x > margin && x < 1-margin {
			p.Ticks = append(p.Ticks, tick{x, t.Format(layout)})
		}
	}
}

// chosenWindow is by default the shortest that holds all that is known, up to an hour.
func (v *visit) chosenWindow() window {
	name := v.Query("last")
	if i := slices.IndexFunc(windows, func(w window) bool { return strings.EqualFold(w.Name, name) }); i >= 0 {
		return windows[i]
	}
	v.own.past.mu.Lock()
	defer v.own.past.mu.Unlock()
	return windows[slices.IndexFunc(windows, func(w window) bool { return w.length >= min(v.Now.Sub(v.own.past.begins), time.Hour) })]
}

func drawTimeline(ctx context.Context, v *visit) (page, error) {
	members, err := v.members(ctx)
	if err = cmp.Or(err, v.catchUp(ctx)); err != nil {
		return page{}, err
	}
	p := &timelinePage{visit: v, Windows: windows, Window: v.chosenWindow(), Height: axisHeight}
	stretches, moves := v.own.past.since(p.from())
	if members = v.sought(members); len(members) > lanesPerPage {
		// Members on which nothing has happened go last.
		slices.SortStableFunc(members, func(a, b *pb.MemberView) int {
			return min(len(stretches[b.GetName()]), 1) - min(len(stretches[a.GetName()]), 1)
		})
	}
	members, p.Pager = paged(v, members, lanesPerPage)
	for _, m := range members {
		p.addLane(m, stretches[m.GetName()])
	}
	for _, move := range moves {
		p.addArrow(move)
	}
	p.Arrows = p.Arrows[max(len(p.Arrows)-maxArrows, 0):]
	p.addTicks()
	return page{"Timeline", "timeline", p}, nil
}
