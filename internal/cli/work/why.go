package work

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func whyCommand() *cobra.Command {
	return cli.WorkCommand("why NAME", "Say why work is where it is or waits, and what would change that",
		func(ctx context.Context, s *cli.Session) error {
			why, err := s.Why(ctx, s.Args[0])
			if err != nil {
				return err
			}
			return s.Result(why, func(out *cli.Page) { explain(out, why) })
		})
}

func explain(out *cli.Page, why *pb.Explanation) {
	for _, note := range why.GetNotes() {
		words := strings.FieldsFunc(note, func(r rune) bool { return strings.ContainsRune(" /:,", r) })
		if !slices.Contains(words, why.GetName()) {
			note = why.GetName() + ": " + note
		}
		out.Line("%s", note)
	}
	for _, p := range why.GetPlacements() {
		if out.Len() > 0 {
			out.Line("")
		}
		name, where := why.GetName(), ""
		if p.GetIndex() > 0 || len(why.GetPlacements()) > 1 {
			name += "/" + cli.Number(p.GetIndex())
		}
		if p.GetMember() != "" {
			where = " on " + p.GetMember()
		}
		out.Line("%s is %s%s", name, fleet.Word(p.GetState()), where)
		rows := [][]string{{"why there:", p.GetReason()}, {"now:", p.GetNow()}, {"to change that:", p.GetChange()}}
		out.Table("  ", slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" })...)
		if len(p.GetCandidates()) > 0 {
			out.Line("")
			out.Table("  ", candidateRows(p)...)
		}
	}
}

func candidateRows(p *pb.PlacementExplanation) [][]string {
	terms := []string{"perf", "load", "mem", "spread", "rtt", "prefer", "sticky", "owner"}
	if slices.ContainsFunc(p.GetCandidates(), func(c *pb.Candidate) bool { return c.GetTerms()["layers"] != 0 }) {
		terms = append(terms, "layers")
	}
	rows := cli.Heading("MEMBER|SCORE|" + strings.ToUpper(strings.Join(terms, "|")) + "|FITS")
	for _, c := range p.GetCandidates() {
		row, fits := []string{c.GetMember(), fmt.Sprintf("%.2f", c.GetScore())}, "yes"
		for _, term := range terms {
			row = append(row, fmt.Sprintf("%.2f", c.GetTerms()[term]))
		}
		if c.GetRefusal() != "" {
			fits = "no: it " + c.GetRefusal()
		} else if c.GetMember() == p.GetMember() {
			fits = "it is here"
		}
		rows = append(rows, append(row, fits))
	}
	return rows
}
