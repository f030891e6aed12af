package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const barWidth = 32

func traceCommand() *cobra.Command {
	return command("trace MOVE", "Draw a move's trace as a waterfall", func(ctx context.Context, s *session) error {
		move, err := s.FindMove(ctx, s.args[0])
		if err != nil {
			return err
		}
		trace, err := s.Trace(ctx, move)
		if err != nil {
			return err
		}
		return s.result(trace, func(out *page) { out.WriteString(Waterfall(move, trace)) })
	})
}

// Waterfall draws a move's spans, each under its parent, against one time line.
func Waterfall(move *pb.Move, trace *pb.Trace) string {
	var out page
	summary := fleet.Word(move.GetState())
	if move.GetState() == pb.MoveState_MOVE_STATE_DONE {
		summary += fmt.Sprintf(", with a gap of %s and %s sent", millis(move.GetGapMs()), units.Size(move.GetBytes()))
	}
	out.line("%s: %s from %s to %s: %s", move.GetId(), strings.Join(move.GetPrograms(), ", "), move.GetFrom(), move.GetTo(), summary)
	out.line("why: %s", move.GetWhy())
	out.line("trace: %s", move.GetTraceId())
	spans, total := words.Spans(move, trace)
	if len(spans) == 0 {
		out.line("no spans are kept for it: none has ended yet, or newer ones have taken their place")
		return out.String()
	}

	rows := heading("SPAN|BY|START|TOOK|TIME LINE|NOTES")
	for _, span := range spans {
		from := min(int(span.StartMs/total*barWidth), barWidth-1)
		width := min(max(int(span.GetDurationMs()/total*barWidth+0.5), 1), barWidth-from)
		bar := strings.Repeat("·", from) + strings.Repeat("█", width) + strings.Repeat("·", barWidth-from-width)
		rows = append(rows, []string{strings.Repeat("  ", span.Depth) + span.GetName(), span.By, millis(span.StartMs), millis(span.GetDurationMs()), bar, cmp.Or(span.Notes, " ")})
	}
	out.line("")
	out.table("", rows...)
	return out.String()
}
