// Package manpage writes a command's help as man pages.
//
// Cobra's own generator reads help as Markdown, which it is not, and shows each flag's default in place of the name of
// its value.
package manpage

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// Pages returns a page for a command and for each one beneath it that is not hidden, by file name.
func Pages(root *cobra.Command, date time.Time) map[string]string {
	pages := map[string]string{}
	var add func(*cobra.Command)
	add = func(cmd *cobra.Command) {
		pages[name(cmd)+".1"] = render(cmd, date)
		for _, sub := range visible(cmd) {
			add(sub)
		}
	}
	add(root)
	return pages
}

func name(cmd *cobra.Command) string { return strings.ReplaceAll(cmd.CommandPath(), " ", "-") }

func visible(cmd *cobra.Command) []*cobra.Command {
	return slices.DeleteFunc(slices.Clone(cmd.Commands()),
		func(sub *cobra.Command) bool { return !sub.IsAvailableCommand() })
}

// escaper keeps dashes and quotes as they are typed, so that they can be copied, and keeps a line from being read as
// a request.
var escaper = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "`", `\(ga`, `"`, `\(dq`, "…", `\&...`, "\n.",
	"\n\\&.", "\t", "  ")

func escape(text string) string { return escaper.Replace("\n" + text)[1:] }

type page struct{ strings.Builder }

func (p *page) add(format string, texts ...string) {
	args := make([]any, len(texts))
	for i, text := range texts {
		args[i] = escape(text)
	}
	_, _ = fmt.Fprintf(p, format+"\n", args...) // It is in memory.
}

func render(cmd *cobra.Command, date time.Time) string {
	p, root := &page{}, cmd.Root()
	p.add(`.TH %s 1 `+date.UTC().Format(time.DateOnly)+` "%s %s"`, strings.ToUpper(name(cmd)), root.Name(), root.Version)
	p.add(".nh\n.ad l\n.SH NAME\n%s \\- %s", name(cmd), cmd.Short)
	if cmd.HasAvailableSubCommands() {
		p.add(".SH SYNOPSIS\n\\fB%s\\fR COMMAND", cmd.CommandPath())
	} else {
		p.add(".SH SYNOPSIS\n\\fB%s\\fR%s", cmd.CommandPath(), strings.TrimPrefix(cmd.UseLine(), cmd.CommandPath()))
	}
	if cmd.Long != "" {
		p.add(".SH DESCRIPTION\n%s", strings.TrimSpace(cmd.Long))
	}
	p.commands(cmd)
	p.options(cmd.LocalFlags())
	if cmd.Example != "" {
		p.add(".SH EXAMPLES\n.nf\n%s\n.fi", cmd.Example)
	}
	if cmd.HasParent() {
		p.add(".SH SEE ALSO\n.BR %s (1)", name(cmd.Parent()))
	}
	return p.String()
}

func (p *page) commands(cmd *cobra.Command) {
	subs := visible(cmd)
	if len(subs) > 0 {
		p.add(".SH COMMANDS")
	}
	for _, group := range append([]*cobra.Group{{}}, cmd.Groups()...) {
		if group.Title != "" {
			p.add(".SS %s", strings.TrimSuffix(group.Title, ":"))
		}
		for _, sub := range subs {
			if sub.GroupID == group.ID {
				p.add(".TP\n.BR %s (1)\n%s", name(sub), sub.Short)
			}
		}
	}
}

func (p *page) options(flags *pflag.FlagSet) {
	if flags.HasAvailableFlags() {
		p.add(".SH OPTIONS")
	}
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden {
			return
		}
		names := "--" + flag.Name
		if flag.Shorthand != "" {
			names = "-" + flag.Shorthand + ", " + names
		}
		value, usage := pflag.UnquoteUsage(flag)
		if !slices.Contains([]string{"", "0", "0s", "false", "[]"}, flag.DefValue) {
			usage += " (default " + flag.DefValue + ")"
		}
		p.add(".TP\n\\fB%s\\fR \\fI%s\\fR\n%s", names, value, usage)
	})
}
