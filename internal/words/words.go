// Package words describes work in the same way for the commands and the dashboard.
package words

import (
	"fmt"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Needs lists what work books.
func Needs(needs *pb.Needs) string {
	parts := []string{units.Cores(needs.GetCpuMillis()) + " cpu"}
	if n := needs.GetMemoryBytes(); n > 0 {
		parts = append(parts, units.Size(n)+" memory")
	}
	if n := needs.GetGpus(); n > 0 {
		cards := units.Count(n, strings.TrimSpace(needs.GetGpuModel()+" GPU"))
		if share := needs.GetGpuMemoryBytes(); share > 0 {
			cards = units.Size(share) + " of " + cards
		}
		parts = append(parts, cards)
	}
	if n := needs.GetDiskBytes(); n > 0 {
		parts = append(parts, units.Size(n)+" disk")
	}
	if n := needs.GetPorts(); n > 0 {
		parts = append(parts, units.Count(n, "port"))
	}
	return strings.Join(parts, ", ")
}

// Quoted writes a word so that a shell would read it back.
func Quoted(word string) string {
	safe := func(r rune) bool {
		return unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("-_./:=,@%+", r)
	}
	if word != "" && strings.IndexFunc(word, func(r rune) bool { return !safe(r) }) < 0 {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// Command writes a command as it would be typed.
func Command(args []string) string {
	quoted := make([]string, len(args))
	for i, arg := range args {
		quoted[i] = Quoted(arg)
	}
	return strings.Join(quoted, " ")
}

// Counts is how a step's subtasks stand.
func Counts(s *pb.TaskSummary) string {
	if s.GetStage() == fleet.PlanStage {
		return "planning"
	}
	parts := []string{fmt.Sprintf("%d of %d ok", s.GetSucceed(), s.GetTotal())}
	for i, n := range []uint32{s.GetFailed(), s.GetCanceled(), s.GetPaused(), s.GetRunning(), s.GetPending()} {
		if n > 0 {
			parts = append(parts, fmt.Sprint(n, " ", []string{"failed", "cancelled", "paused", "running", "waiting"}[i]))
		}
	}
	return strings.Join(parts, ", ")
}

// Progress is how a task of several subtasks stands, and "" for other work.
func Progress(s *pb.TaskSummary) string {
	switch {
	case s == nil || s.GetSingle():
		return ""
	case s.GetSteps() > 1:
		return fmt.Sprintf("step %d of %d (%s): %s", s.GetStep(), s.GetSteps(), s.GetStepName(), Counts(s))
	}
	return Counts(s)
}

// Result is how a subtask ended.
func Result(r *pb.Result) string {
	return map[pb.SubtaskState]string{
		fleet.SubSucceed: "ok", fleet.SubCanceled: "cancelled",
		fleet.SubFailed: fmt.Sprintf("error (exit %d)", r.GetExitCode()),
	}[r.GetState()]
}

// Hours tells a little from nothing, since even a little ranks a user behind the idle.
func Hours(hours float64) string {
	switch {
	case hours == 0:
		return "0"
	case hours < 0.01:
		return "<0.01"
	}
	return fmt.Sprintf("%.2f", hours)
}

// Estimate rounds a time, so that it does not look exact.
func Estimate(d time.Duration) string {
	if d > 2*time.Minute {
		return units.Duration(d.Round(time.Minute))
	}
	return units.Seconds(d)
}

// Start says when a task that waits may start, or "" if that is not known.
func Start(at *timestamppb.Timestamp, now time.Time) string {
	switch wait := at.AsTime().Sub(now); {
	case at == nil:
		return ""
	case wait < time.Second:
		return "now"
	default:
		return "in about " + Estimate(wait)
	}
}

// Kept follows a replica's name, and tells of the files that an update did not replace.
func Kept(files []string) string {
	return fmt.Sprintf("had changed %s, so the update did not replace that; the shipped version is beside it, as in %s%s",
		strings.Join(files, ", "), files[0], definition.NewSuffix)
}

// Revision is "" for a directory that was in no repository.
func Revision(r *pb.Revision) string {
	if r.GetDirty() {
		return r.GetCommit() + " (dirty: with changes that were not committed)"
	}
	return r.GetCommit()
}
