package dashboard

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const rowsPerPage = 50

type movesPage struct {
	*visit
	Moves []*pb.Move
	Pager pager
}

func drawMoves(ctx context.Context, v *visit) (page, error) {
	if err := v.catchUp(ctx); err != nil {
		return page{}, err
	}
	_, moves := v.own.past.since(v.Now)
	search := v.Query("q")
	moves = slices.DeleteFunc(moves, func(m *pb.Move) bool {
		return !matches(search, append([]string{m.GetId(), m.GetFrom(), m.GetTo(), m.GetWhy()}, m.GetPrograms()...)...)
	})
	slices.Reverse(moves)
	p := movesPage{visit: v}
	p.Moves, p.Pager = paged(v, moves, rowsPerPage)
	return page{"Moves", "moves", p}, nil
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
	*visit
	Move    *pb.Move
	Scores  scores
	Spans   []spanRow
	Problem string
}

func drawMove(ctx context.Context, v *visit) (page, error) {
	id := v.request.PathValue("move")
	move, err := recall(ctx, v.own, "move "+id, func(ctx context.Context) (*pb.Move, error) { return v.own.FindMove(ctx, id) })
	if err != nil {
		return page{}, err
	}
	p := movePage{visit: v, Move: move, Scores: scoresOf(move.GetScores(), map[string]string{move.GetFrom(): "from", move.GetTo(): "to"})}
	trace, err := glance(ctx, v.own, "trace "+id, func(ctx context.Context) (*pb.Trace, error) { return v.own.Trace(ctx, move) })
	if trace == nil {
		p.Problem = excuse(err, "its spans")
	}
	spans, total := words.Spans(move, trace)
	for _, span := range spans {
		x := min(span.StartMs/total, 1-sliver)
		p.Spans = append(p.Spans, spanRow{span, x, max(span.GetDurationMs()/total, sliver)})
	}
	return page{move.GetId(), "move", p}, nil
}
