package cli

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/client"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Printer sends results to stdout, and everything else to stderr.
type Printer struct {
	Stdout, Stderr io.Writer
	JSON, Quiet    bool
}

// JSONFlag adds --json.
func JSONFlag(cmd *cobra.Command) { cmd.Flags().Bool("json", false, "print JSON") }

// PrinterOf follows --json, if the command has that.
func PrinterOf(cmd *cobra.Command) Printer {
	asJSON, _ := cmd.Flags().GetBool("json") // Without the flag, it prints text.
	return Printer{Stdout: cmd.OutOrStdout(), Stderr: cmd.ErrOrStderr(), JSON: asJSON}
}

// Plain keeps text that users or guests wrote from driving the terminal or breaking a table.
func Plain(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

// Page gathers a result, so that it is written, and can fail, in one place.
type Page struct{ strings.Builder }

// Line adds one, without any control characters.
func (p *Page) Line(format string, args ...any) {
	p.WriteString(strings.TrimRight(Plain(fmt.Sprintf(format, args...)), " ") + "\n")
}

// Table aligns rows. An empty cell shows as a dash.
func (p *Page) Table(indent string, rows ...[]string) {
	var aligned strings.Builder
	w := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		// A Builder cannot fail.
		_, _ = fmt.Fprintln(w, strings.Join(Map(row, func(cell string) string { return cmp.Or(Plain(cell), "-") }), "\t"))
	}
	_ = w.Flush()
	for line := range strings.Lines(aligned.String()) {
		p.Line("%s%s", indent, line)
	}
}

// List prints rows under titles, which are parted by |.
func (p *Page) List(titles string, rows [][]string) { p.Table("", append(Heading(titles), rows...)...) }

// Heading starts a table with titles, which are parted by |.
func Heading(titles string) [][]string { return [][]string{strings.Split(titles, "|")} }

// Result prints value as JSON if that was asked for, and otherwise whatever text draws.
func (p Printer) Result(value any, text func(*Page)) error {
	if p.JSON {
		return WriteJSON(p.Stdout, value, "  ")
	}
	var out Page
	text(&out)
	_, err := io.WriteString(p.Stdout, out.String())
	return err
}

// Remark tells the user something that is no part of the result.
func (p Printer) Remark(format string, args ...any) {
	_, _ = fmt.Fprintln(p.Stderr, Plain(fmt.Sprintf(format, args...))) // There is nowhere else to say it.
}

// Tell is a remark beside a command's own stderr, and so is marked as ours.
func (p Printer) Tell(format string, args ...any) {
	if !p.Quiet {
		p.Remark("sublet: "+format, args...)
	}
}

// Effects prints what a write did, unless it failed.
func (p Printer) Effects(reply *pb.WriteReply, err error) error {
	if err != nil {
		return err
	}
	return p.Result(reply, func(out *Page) {
		for _, effect := range reply.GetEffects() {
			if effect.GetResult() == "unchanged" && effect.GetNote() != "" {
				out.Line("%s unchanged: %s", effect.GetName(), effect.GetNote())
			} else {
				out.Line("%s %s %s", effect.GetName(), effect.GetResult(), effect.GetNote())
			}
		}
	})
}

// Clock gives the date only when it is not today.
func Clock(at *timestamppb.Timestamp) string {
	t := at.AsTime().Local()
	if t.Format(time.DateOnly) == time.Now().Format(time.DateOnly) {
		return t.Format(time.TimeOnly)
	}
	return t.Format(time.DateTime)
}

// Percent rounds to a whole one.
func Percent(fraction float64) string { return fmt.Sprintf("%.0f%%", fraction*100) }

// Millis changes to seconds for a long time.
func Millis(ms float64) string {
	if ms >= 10_000 {
		return fmt.Sprintf("%.1f s", ms/1000)
	}
	return fmt.Sprintf("%.1f ms", ms)
}

// Number is a count as a cell.
func Number[N uint32 | uint64](n N) string { return strconv.FormatUint(uint64(n), 10) }

// Map applies f to each value. It never gives nil, which JSON would print as null.
func Map[T, U any](values []T, f func(T) U) []U {
	results := make([]U, len(values))
	for i, v := range values {
		results[i] = f(v)
	}
	return results
}

// Some lists the first few.
func Some(names []string) string {
	const most = 4
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

// SetAside says which of a user's files a task's have not replaced.
func SetAside(f client.Fetched) string {
	return fmt.Sprintf("kept your own %s, which you have made or changed; the task's version is in %s",
		Some(f.SetAside), f.AsideDir)
}
