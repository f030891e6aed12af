package pages

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/client"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

// plotWidth and plotHeight are those of a plot's view box.
const plotWidth, plotHeight = 1000, 100

// period is how far back a chart of use looks. A longer one reads more history and changes less,
// so it is asked for less often.
type period struct {
	Name                string
	length, step, every time.Duration
}

var periods = []period{
	{"1h", time.Hour, time.Minute, 5 * time.Second}, {"24h", 24 * time.Hour, 10 * time.Minute, time.Minute},
	{"7d", 7 * 24 * time.Hour, time.Hour, 5 * time.Minute}, {"30d", 30 * 24 * time.Hour, time.Hour, 5 * time.Minute},
}

// plot is one resource's use over a period, with the guests' stacked on the owners'.
type plot struct {
	Name string
	// Most is the greatest capacity, which is the top of the plot.
	Most  float64
	Total *pb.Hours
	// These are the paths of areas.
	Capacity, Both, Owner string
}

type useChart struct {
	*Visit
	Periods []period
	Period  period
	Plots   []plot
	Problem string
}

// plotOf takes rows in order of time. A time with no row is left blank, since nothing reported in it.
func plotOf(name string, rows []*pb.MemberUse, of func(*pb.MemberUse) *pb.Hours, from, now time.Time) plot {
	p := plot{Name: name, Total: &pb.Hours{}}
	type column struct{ left, right, capacity, both, owner float64 }
	var columns []column
	x := func(t time.Time) float64 { return plotWidth * clamp(float64(t.Sub(from))/float64(now.Sub(from))) }
	for _, row := range rows {
		h, start := of(row), row.GetStart().AsTime()
		length := min(row.GetLength().AsDuration(), now.Sub(start))
		// Samples lag, so the first moments of a period would show as a dip.
		if length < 5*time.Second || h.GetCapacity() == 0 {
			continue
		}
		span := length.Hours()
		columns = append(columns, column{
			x(start), x(start.Add(length)), h.GetCapacity() / span, min(h.GetOwner()+h.GetGuests(), h.GetCapacity()) / span,
			h.GetOwner() / span,
		})
		p.Most = max(p.Most, h.GetCapacity()/span)
		p.Total.Capacity, p.Total.Owner, p.Total.Guests =
			p.Total.Capacity+h.GetCapacity(), p.Total.Owner+h.GetOwner(), p.Total.Guests+h.GetGuests()
	}
	area := func(height func(column) float64) string {
		var path strings.Builder
		for i, c := range columns {
			if i == 0 || c.left > columns[i-1].right {
				fmt.Fprintf(&path, "M%.1f %d", c.left, plotHeight)
			}
			fmt.Fprintf(&path, "V%.1fH%.1f", plotHeight*(1-share(height(c), p.Most)), c.right)
			if i == len(columns)-1 || columns[i+1].left > c.right {
				fmt.Fprintf(&path, "V%dZ", plotHeight)
			}
		}
		return path.String()
	}
	p.Capacity, p.Both, p.Owner = area(func(c column) float64 { return c.capacity }),
		area(func(c column) float64 { return c.both }), area(func(c column) float64 { return c.owner })
	return p
}

func (p period) plots(ctx context.Context, c *client.Client, member string) ([]plot, error) {
	now := time.Now()
	from := now.Add(-p.length)
	req := &pb.UseRequest{Since: timestamppb.New(from), Step: durationpb.New(p.step), Fleet: member == ""}
	if member != "" {
		req.Members = []string{member}
	}
	var rows []*pb.MemberUse
	err := c.Use(ctx, req, func(row *pb.MemberUse) error { rows = append(rows, row); return nil })
	plots := []plot{
		plotOf("GPU", rows, (*pb.MemberUse).GetGpuHours, from, now),
		plotOf("core", rows, (*pb.MemberUse).GetCoreHours, from, now),
	}
	return slices.DeleteFunc(plots, func(p plot) bool { return p.Most == 0 }), err
}

// gained is nil while the collector does not answer.
func (v *Visit) gained(ctx context.Context) *pb.Gained {
	gained, _ := viewer.AskBriefly(ctx, v.Shared, "gained", v.Shared.Gained)
	return gained
}

// useOf charts a member's use, or with "" the fleet's. By default it covers the shortest period that holds all history,
// up to a week.
func (v *Visit) useOf(ctx context.Context, member string) useChart {
	chosen := slices.IndexFunc(periods, func(p period) bool { return p.Name == v.Query("use") })
	if since := v.gained(ctx).GetSince(); chosen < 0 && since != nil {
		chosen = slices.IndexFunc(periods,
			func(p period) bool { return p.length >= min(v.Now.Sub(since.AsTime()), 7*24*time.Hour) })
	}
	chart := useChart{Visit: v, Periods: periods, Period: periods[max(chosen, 0)]}
	ctx, cancel := context.WithTimeout(ctx, viewer.BriefWait)
	defer cancel()
	var err error
	chart.Plots, err = viewer.AskEvery(ctx, v.Shared, "use "+chart.Period.Name+" "+member, chart.Period.every,
		func(ctx context.Context) ([]plot, error) {
			return chart.Period.plots(ctx, v.Shared.Client, member)
		})
	if err != nil && len(chart.Plots) == 0 {
		chart.Problem = viewer.Pending(err, "its history")
	}
	return chart
}
