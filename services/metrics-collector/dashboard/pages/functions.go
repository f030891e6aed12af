package pages

import (
	"cmp"
	"fmt"
	"html/template"
	"math"
	"strconv"
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// functions return plain strings, never template.HTML, so that all that users write is escaped.
var functions = template.FuncMap{
	"word": fleet.Word, "size": units.Size, "needs": words.Needs, "command": words.Command, "progress": words.Progress,
	"percent": percent, "length": length, "millis": millis, "hours": hours, "tone": tone, "numbers": numbers,
	"join":    func(parts []string) string { return strings.Join(parts, ", ") },
	"seconds": func(d *durationpb.Duration) string { return units.Seconds(d.AsDuration()) },
	"ticked":  ticked, "segments": segments, "eventTone": eventTone, "runnerTone": runnerTone,
	"count": units.Count[uint32],
}

func clamp(fraction float64) float64 {
	if math.IsNaN(fraction) {
		return 0
	}
	return min(max(fraction, 0), 1)
}

func share[N int | uint32 | uint64 | float64](part, whole N) float64 {
	return clamp(float64(part) / float64(whole))
}

func percent(fraction float64) string { return fmt.Sprintf("%.0f%%", clamp(fraction)*100) }

// length is a fraction of an SVG's width.
func length(fraction float64) string {
	return strconv.FormatFloat(math.Round(clamp(fraction)*1e4)/100, 'f', -1, 64) + "%"
}

func millis(ms float64) string {
	if ms >= 1000 {
		return fmt.Sprintf("%.2f s", ms/1000)
	}
	return fmt.Sprintf("%.1f ms", ms)
}

func hours(h float64) string {
	if h >= 100 {
		return fmt.Sprintf("%.0f", h)
	}
	return words.Hours(h)
}

func numbers(list []uint32) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(list), "[]"), " ", ", ")
}

// tone picks the colour of a state, by its first word.
func tone(state string) string {
	switch word, _, _ := strings.Cut(state, " "); word {
	case "running", "starting", "updating", "resuming", "current", "lent":
		return "guest"
	case "ok", "done", "succeed":
		return "good"
	case "parked":
		return "parked"
	case "busy", "degraded", "restarting", "awaiting-resolution":
		return "owner"
	case "error", "failed", "lost", "down", "reverted":
		return "bad"
	}
	return "quiet"
}

func eventTone(kind string) string {
	switch kind {
	case "member.busy", "member.withheld":
		return "owner"
	case "placement.parked":
		return "parked"
	case "member.down", "member.failing", "move.reverted", "subtask.failed", "task.failed":
		return "bad"
	case "move.started", "move.done":
		return "guest"
	}
	return "quiet"
}

type phrase struct {
	Text string
	Code bool
}

// ticked splits a text at its backticks, between which the fleet's messages put commands.
func ticked(text string) (phrases []phrase) {
	parts := strings.Split(text, "`")
	if len(parts)%2 == 0 {
		return []phrase{{Text: text}}
	}
	for i, part := range parts {
		phrases = append(phrases, phrase{part, i%2 == 1})
	}
	return phrases
}

// segment is part of a bar.
type segment struct {
	Tone     string
	X, Width float64
}

func stacked(whole uint32, counts []uint32, tones ...string) (bar []segment) {
	x := 0.0
	for i, n := range counts {
		width := share(n, whole)
		bar, x = append(bar, segment{tones[i], x, width}), x+width
	}
	return bar
}

func segments(s *pb.TaskSummary) []segment {
	return stacked(s.GetTotal(), []uint32{s.GetSucceed(), s.GetFailed(), s.GetCanceled() + s.GetPaused(), s.GetRunning()},
		"good", "bad", "quiet", "guest")
}

func runnerTone(state string) string {
	return cmp.Or(map[string]string{"busy": "guest", "idle": "good", "waiting": "owner", "failed": "bad"}[state], "quiet")
}
