package pages

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const rowsPerPage = 50

type movesPage struct {
	*Visit
	Moves []*pb.Move
	Pager pager
}

func drawMoves(ctx context.Context, v *Visit) (Page, error) {
	if err := v.Own.CatchUp(ctx, v.Shared); err != nil {
		return Page{}, err
	}
	_, moves := v.Own.Activity.Since(v.Now)
	search := v.Query("q")
	moves = slices.DeleteFunc(moves, func(m *pb.Move) bool {
		return !matches(search, append([]string{m.GetId(), m.GetFrom(), m.GetTo(), m.GetWhy()}, m.GetPrograms()...)...)
	})
	slices.Reverse(moves)
	p := movesPage{Visit: v}
	p.Moves, p.Pager = paged(v, moves, rowsPerPage)
	return Page{"Moves", "moves", p}, nil
}

type score struct {
	*pb.Candidate
	Role  string
	Share float64
	Parts []string
}

// scores compares candidates, leaving out the terms that count for none of them.
type scores struct {
	Terms []string
	Rows  []score
}

func scoresOf(candidates []*pb.Candidate, roles map[string]string) (table scores) {
	counted, best := map[string]bool{}, 0.0
	for _, c := range candidates {
		best = max(best, c.GetScore())
		for term, value := range c.GetTerms() {
			if value != 0 {
				counted[term] = true
			}
		}
	}
	table.Terms = slices.Sorted(maps.Keys(counted))
	for _, c := range candidates {
		row := score{Candidate: c, Role: roles[c.GetMember()], Share: share(c.GetScore(), best)}
		for _, term := range table.Terms {
			row.Parts = append(row.Parts, fmt.Sprintf("%.2f", c.GetTerms()[term]))
		}
		table.Rows = append(table.Rows, row)
	}
	return table
}

type spanRow struct {
	words.Span
	X, Width float64
}

type movePage struct {
	*Visit
	Move    *pb.Move
	Scores  scores
	Spans   []spanRow
	Problem string
}

func drawMove(ctx context.Context, v *Visit) (Page, error) {
	id := v.Request.PathValue("move")
	move, err := viewer.Ask(ctx, v.Own, "move "+id,
		func(ctx context.Context) (*pb.Move, error) { return v.Own.FindMove(ctx, id) })
	if err != nil {
		return Page{}, err
	}
	p := movePage{Visit: v, Move: move, Scores: scoresOf(move.GetScores(), map[string]string{
		move.GetFrom(): "from", move.GetTo(): "to",
	})}
	trace, err := viewer.AskBriefly(ctx, v.Own, "trace "+id,
		func(ctx context.Context) (*pb.Trace, error) { return v.Own.Trace(ctx, move) })
	if trace == nil {
		p.Problem = viewer.Pending(err, "its spans")
	}
	spans, total := words.Spans(move, trace)
	for _, span := range spans {
		x := min(span.StartMs/total, 1-sliver)
		p.Spans = append(p.Spans, spanRow{span, x, max(span.GetDurationMs()/total, sliver)})
	}
	return Page{move.GetId(), "move", p}, nil
}
