package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/units"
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
	spans := trace.GetSpans()
	if len(spans) == 0 {
		out.line("no spans are kept for it: none has ended yet, or newer ones have taken their place")
		return out.String()
	}

	origin, total := spans[0].GetStartedAt().AsTime(), 0.001
	offset := func(span *pb.Span) float64 {
		return float64(span.GetStartedAt().AsTime().Sub(origin)) / float64(time.Millisecond)
	}
	children := map[string][]*pb.Span{}
	for _, span := range spans {
		total = max(total, offset(span)+span.GetDurationMs())
		// A span whose parent has yet to end, or was lost with its process, goes at the top.
		parent := span.GetParentId()
		if !slices.ContainsFunc(spans, func(other *pb.Span) bool { return other.GetSpanId() == parent }) {
			parent = ""
		}
		children[parent] = append(children[parent], span)
	}
	rows := heading("SPAN|BY|START|TOOK|TIME LINE|NOTES")
	var draw func(parent, indent string)
	draw = func(parent, indent string) {
		below := children[parent]
		delete(children, parent)
		for _, span := range below {
			from := min(int(offset(span)/total*barWidth), barWidth-1)
			width := min(max(int(span.GetDurationMs()/total*barWidth+0.5), 1), barWidth-from)
			bar := strings.Repeat("·", from) + strings.Repeat("█", width) + strings.Repeat("·", barWidth-from-width)
			who := span.GetInstance()
			if span.GetService() == "sublet-leader" {
				who = "leader"
			}
			rows = append(rows, []string{indent + span.GetName(), who, millis(offset(span)), millis(span.GetDurationMs()), bar, cmp.Or(spanNotes(move, span), " ")})
			draw(span.GetSpanId(), indent+"  ")
		}
	}
	draw("", "")
	out.line("")
	out.table("", rows...)
	return out.String()
}

func spanNotes(move *pb.Move, span *pb.Span) string {
	var notes []string
	attributes := span.GetAttributes()
	if program := attributes["program"]; program != "" && len(move.GetPrograms()) > 1 {
		notes = append(notes, program)
	}
	if leader := attributes["begun_by"]; leader != "" && leader != span.GetInstance() {
		notes = append(notes, "begun by "+leader+", ended by "+span.GetInstance())
	}
	for _, count := range [][2]string{{"bytes", " sent"}, {"bytes_read", " read"}} {
		if n, err := strconv.ParseUint(attributes[count[0]], 10, 64); err == nil {
			notes = append(notes, units.Size(n)+count[1])
		}
	}
	if attributes["killed"] == "true" {
		notes = append(notes, "killed after its grace")
	}
	if attributes["overtaken"] == "true" {
		notes = append(notes, "overtaken by a new order")
	}
	if span.GetError() != "" {
		notes = append(notes, "failed: "+span.GetError())
	}
	return strings.Join(notes, ", ")
}
