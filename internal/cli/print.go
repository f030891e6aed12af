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

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// printer sends results to stdout, and everything else to stderr.
type printer struct {
	stdout, stderr io.Writer
	json, quiet    bool
}

func jsonFlag(cmd *cobra.Command) { cmd.Flags().Bool("json", false, "print JSON") }

func printerOf(cmd *cobra.Command) printer {
	asJSON, _ := cmd.Flags().GetBool("json") // Without the flag, it prints text.
	return printer{stdout: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr(), json: asJSON}
}

// plain keeps text that users or guests wrote from driving the terminal or breaking a table.
func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

// page gathers a result, so that it is written, and can fail, in one place.
type page struct{ strings.Builder }

func (p *page) line(format string, args ...any) {
	p.WriteString(strings.TrimRight(plain(fmt.Sprintf(format, args...)), " ") + "\n")
}

// table aligns rows. An empty cell shows as a dash.
func (p *page) table(indent string, rows ...[]string) {
	var aligned strings.Builder
	w := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(w, strings.Join(mapped(row, func(cell string) string { return cmp.Or(plain(cell), "-") }), "\t")) // A Builder cannot fail.
	}
	_ = w.Flush()
	for line := range strings.Lines(aligned.String()) {
		p.line("%s%s", indent, line)
	}
}

func heading(titles string) [][]string { return [][]string{strings.Split(titles, "|")} }

// result prints value as JSON if that was asked for, and otherwise whatever text draws.
func (p printer) result(value any, text func(*page)) error {
	if p.json {
		return writeJSON(p.stdout, value, "  ")
	}
	var out page
	text(&out)
	_, err := io.WriteString(p.stdout, out.String())
	return err
}

// remark tells the user something that is no part of the result.
func (p printer) remark(format string, args ...any) {
	_, _ = fmt.Fprintln(p.stderr, plain(fmt.Sprintf(format, args...))) // There is nowhere else to say it.
}

// tell is a remark beside a command's own stderr, and so is marked as ours.
func (p printer) tell(format string, args ...any) {
	if !p.quiet {
		p.remark("sublet: "+format, args...)
	}
}

func (p printer) effects(reply *pb.WriteReply, err error) error {
	if err != nil {
		return err
	}
	return p.result(reply, func(out *page) {
		for _, effect := range reply.GetEffects() {
			if effect.GetResult() == "unchanged" && effect.GetNote() != "" {
				out.line("%s unchanged: %s", effect.GetName(), effect.GetNote())
			} else {
				out.line("%s %s %s", effect.GetName(), effect.GetResult(), effect.GetNote())
			}
		}
	})
}

// clock gives the date only when it is not today.
func clock(at *timestamppb.Timestamp) string {
	t := at.AsTime().Local()
	if t.Format(time.DateOnly) == time.Now().Format(time.DateOnly) {
		return t.Format(time.TimeOnly)
	}
	return t.Format(time.DateTime)
}

func percent(fraction float64) string { return fmt.Sprintf("%.0f%%", fraction*100) }

func millis(ms float64) string {
	if ms >= 10_000 {
		return fmt.Sprintf("%.1f s", ms/1000)
	}
	return fmt.Sprintf("%.1f ms", ms)
}

func number[N uint32 | uint64](n N) string { return strconv.FormatUint(uint64(n), 10) }
