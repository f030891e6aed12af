package admin

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const barWidth = 32

func traceCommand() *cobra.Command {
	return cli.Command("trace MOVE", "Draw a move's trace as a waterfall",
		func(ctx context.Context, s *cli.Session) error {
			move, err := s.FindMove(ctx, s.Args[0])
			if err != nil {
				return err
			}
			trace, err := s.Trace(ctx, move)
			if err != nil {
				return err
			}
			return s.Result(trace, func(out *cli.Page) { out.WriteString(Waterfall(move, trace)) })
		})
}

// Waterfall draws a move's spans, each under its parent, against one time line.
func Waterfall(move *pb.Move, trace *pb.Trace) string {
	var out cli.Page
	summary := fleet.Word(move.GetState())
	if move.GetState() == pb.MoveState_MOVE_STATE_DONE {
		summary += fmt.Sprintf(", with a gap of %s and %s sent", cli.Millis(move.GetGapMs()), units.Size(move.GetBytes()))
	}
	out.Line("%s: %s from %s to %s: %s",
		move.GetId(), strings.Join(move.GetPrograms(), ", "), move.GetFrom(), move.GetTo(), summary)
	out.Line("why: %s", move.GetWhy())
	out.Line("trace: %s", move.GetTraceId())
	spans, total := words.Spans(move, trace)
	if len(spans) == 0 {
		out.Line("no spans are kept for it: none has ended yet, or newer ones have taken their place")
		return out.String()
	}

	rows := cli.Heading("SPAN|BY|START|TOOK|TIME LINE|NOTES")
	for _, span := range spans {
		from := min(int(span.StartMs/total*barWidth), barWidth-1)
		width := min(max(int(span.GetDurationMs()/total*barWidth+0.5), 1), barWidth-from)
		bar := strings.Repeat("·", from) + strings.Repeat("█", width) + strings.Repeat("·", barWidth-from-width)
		rows = append(rows, []string{
			strings.Repeat("  ", span.Depth) + span.GetName(), span.By, cli.Millis(span.StartMs),
			cli.Millis(span.GetDurationMs()), bar, cmp.Or(span.Notes, " "),
		})
	}
	out.Line("")
	out.Table("", rows...)
	return out.String()
}
