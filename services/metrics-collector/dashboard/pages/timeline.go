package pages

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const (
	lanesPerPage = 30
	// A lane's bars are packed into rows, of which the last takes whatever is left. Heights are in pixels.
	maxRows, rowHeight, lanePadding, axisHeight = 6, 24, 8, 26
	// Past these, a lane's oldest bars and states, and the oldest arrows, are left out.
	barsPerLane, maxArrows = 150, 200
	// sliver is the least width of a bar, as a fraction of the chart's, and the widest gap across which two of one work
	// become one.
	sliver = 0.003
)

type window struct {
	Name         string
	length, tick time.Duration
}

var windows = []window{
	{"3m", 3 * time.Minute, time.Minute / 2}, {"15m", 15 * time.Minute, 3 * time.Minute},
	{"1h", time.Hour, 10 * time.Minute},
	{"6h", 6 * time.Hour, time.Hour}, {"24h", viewer.ActivityLasts, 4 * time.Hour},
}

type box struct {
	ID               int
	Kind, Label, Tip string
	Keyspace, Name   string
	X, Width         float64
	Y                int
	of               viewer.Subject
	start, end       time.Time
}

type lane struct {
	Member       string
	Standing     standing
	Y, Height    int
	States, Bars []box
}

// Middle is where its name stands.
func (l lane) Middle() int { return l.Y + l.Height/2 }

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
	*Visit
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

func (p *timelinePage) boxOf(s viewer.Interval) box {
	m := box{
		ID: s.ID, Kind: s.Kind, Keyspace: s.Keyspace, Name: s.Name, Label: viewer.Label(s.Name, s.Index), of: s.Subject,
		start: s.Start, end: cmp.Or(s.End, p.Now),
	}
	m.X = min(p.x(m.start), 1-sliver)
	m.Width = max(p.x(m.end)-m.X, sliver)
	what := cmp.Or(s.Why, s.On+" is "+map[string]string{
		viewer.WasBusy: "busy", viewer.WasTaken: "with its owner", viewer.WasDown: "down",
	}[s.Kind])
	if s.Name != "" {
		what = m.Label + map[string]string{viewer.Ran: " on ", viewer.WasParked: " parked on "}[s.Kind] + s.On
	}
	if m.Tip = what + ", since " + p.clock(s.Start); !s.End.IsZero() {
		m.Tip = fmt.Sprintf("%s, %s to %s", what, p.clock(s.Start), p.clock(s.End))
	}
	return m
}

// pack puts each bar in the first row that has room, unless it carries on from a bar of the same placement.
func pack(bars []box) (rows [][]box) {
	for _, bar := range bars {
		last := func(row []box) *box { return &row[len(row)-1] }
		free := func(row []box) bool { return !last(row).end.After(bar.start) }
		i := slices.IndexFunc(rows, func(row []box) bool { return free(row) && last(row).of == bar.of })
		if i < 0 {
			i = slices.IndexFunc(rows, free)
		}
		if i < 0 && len(rows) < maxRows {
			rows = append(rows, []box{bar})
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
		before.Label, before.Tip, before.Width =
			bar.Name, "several runs of "+bar.Name, max(before.Width, bar.X+bar.Width-before.X)
		if bar.end.After(before.end) {
			before.end = bar.end
		}
	}
	return rows
}

func (p *timelinePage) addLane(m *pb.MemberView, intervals []viewer.Interval) {
	l := lane{Member: m.GetName(), Standing: standingOf(m), Y: p.Height}
	var bars []box
	for _, s := range intervals {
		if s.Name == "" {
			l.States = append(l.States, p.boxOf(s))
		} else {
			bars = append(bars, p.boxOf(s))
		}
	}
	rows := pack(bars)
	for i, row := range rows {
		for _, bar := range row[max(len(row)-barsPerLane/len(rows), 0):] {
			bar.Y = l.Y + lanePadding + i*rowHeight
			l.Bars = append(l.Bars, bar)
		}
	}
	l.States, l.Height = l.States[max(len(l.States)-barsPerLane, 0):], max(len(rows), 1)*rowHeight+2*lanePadding
	p.Lanes, p.Height = append(p.Lanes, l), p.Height+l.Height
}

// anchor finds the height at which a move leaves or reaches a member. For one that is not on this page it gives 0.
func (p *timelinePage) anchor(move *pb.Move, member string, at time.Time) int {
	i := slices.IndexFunc(p.Lanes, func(l lane) bool { return l.Member == member })
	if i < 0 {
		return 0
	}
	var moved viewer.Subject
	if legs := move.GetLegs(); len(legs) > 0 {
		moved.Keyspace, moved.Name, moved.Index = fleet.SplitReplicaID(legs[0].GetPlacement())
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
func (v *Visit) chosenWindow() window {
	name := v.Query("last")
	if i := slices.IndexFunc(windows, func(w window) bool { return strings.EqualFold(w.Name, name) }); i >= 0 {
		return windows[i]
	}
	return windows[slices.IndexFunc(windows, func(w window) bool {
		return w.length >= min(v.Now.Sub(v.Own.Activity.Beginning()), time.Hour)
	})]
}

func drawTimeline(ctx context.Context, v *Visit) (Page, error) {
	members, err := v.Shared.BriefMembers(ctx)
	if err = cmp.Or(err, v.Own.CatchUp(ctx, v.Shared)); err != nil {
		return Page{}, err
	}
	p := &timelinePage{Visit: v, Windows: windows, Window: v.chosenWindow(), Height: axisHeight}
	intervals, moves := v.Own.Activity.Since(p.from())
	if members = v.filtered(members); len(members) > lanesPerPage {
		// Members on which nothing has happened go last.
		slices.SortStableFunc(members, func(a, b *pb.MemberView) int {
			return min(len(intervals[b.GetName()]), 1) - min(len(intervals[a.GetName()]), 1)
		})
	}
	members, p.Pager = paged(v, members, lanesPerPage)
	for _, m := range members {
		p.addLane(m, intervals[m.GetName()])
	}
	for _, move := range moves {
		p.addArrow(move)
	}
	p.Arrows = p.Arrows[max(len(p.Arrows)-maxArrows, 0):]
	p.addTicks()
	return Page{"Timeline", "timeline", p}, nil
}
