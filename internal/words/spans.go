package words

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Span is one row of a waterfall.
type Span struct {
	*pb.Span
	Depth     int
	StartMs   float64
	By, Notes string
}

// Spans puts each of a move's spans under its parent, and says how long they all took.
func Spans(move *pb.Move, trace *pb.Trace) (rows []Span, totalMs float64) {
	spans, totalMs := trace.GetSpans(), 0.001
	offset := func(span *pb.Span) float64 {
		return float64(span.GetStartedAt().AsTime().Sub(spans[0].GetStartedAt().AsTime())) / float64(time.Millisecond)
	}
	children := map[string][]*pb.Span{}
	for _, span := range spans {
		totalMs = max(totalMs, offset(span)+span.GetDurationMs())
		// A span whose parent has yet to end, or was lost with its process, goes at the top.
		parent := span.GetParentId()
		if !slices.ContainsFunc(spans, func(other *pb.Span) bool { return other.GetSpanId() == parent }) {
			parent = ""
		}
		children[parent] = append(children[parent], span)
	}
	var add func(parent string, depth int)
	add = func(parent string, depth int) {
		below := children[parent]
		delete(children, parent)
		for _, span := range below {
			by := span.GetInstance()
			if span.GetService() == "sublet-leader" {
				by = "leader"
			}
			rows = append(rows, Span{span, depth, offset(span), by, spanNotes(move, span)})
			add(span.GetSpanId(), depth+1)
		}
	}
	add("", 0)
	return rows, totalMs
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
