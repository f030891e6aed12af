package pages

import (
	"cmp"
	"context"
	"fmt"

	"github.com/sublet/sublet/internal/trials"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

type resultsPage struct {
	*Visit
	Keyspace, Name string
	Columns        []column
	Rows           [][]trials.Cell
	Pager          pager
}

// column is a heading, with the link that sorts by it. Order is as aria-sort takes it.
type column struct{ Title, Link, Order string }

func drawResults(ctx context.Context, v *Visit) (Page, error) {
	keyspace, name := v.Request.PathValue("keyspace"), v.Request.PathValue("name")
	by := cmp.Or(v.Query("sort"), "index")
	question := fmt.Sprint("results ", keyspace, " ", name, " ", by)
	table, err := viewer.Ask(ctx, v.Own, question, func(ctx context.Context) (*trials.Table, error) {
		found, err := v.Own.In(keyspace).Trials(ctx, name, "")
		if err != nil {
			return nil, err
		}
		table := trials.New(found)
		_ = table.Sort(by) // A link may name a metric that no trial has written yet.
		return table, nil
	})
	if err != nil {
		return Page{}, err
	}
	p := &resultsPage{Visit: v, Keyspace: keyspace, Name: name}
	for _, key := range table.Columns {
		c := column{key, v.With("sort", key), "none"}
		switch by {
		case key:
			c.Link, c.Order = v.With("sort", "-"+key), "ascending"
		case "-" + key:
			c.Order = "descending"
		}
		if key == trials.TimeColumn {
			c.Title = "time"
		}
		p.Columns = append(p.Columns, c)
	}
	p.Rows, p.Pager = paged(v, table.Rows, rowsPerPage)
	return Page{"Results of " + name, "results", p}, nil
}
