package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/spec"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const rulesHelp = `Load a file of CEL rules, or replace those of its name.

The file is YAML or JSON, or - for standard input. It has a name, and at least one of these:

  refuse       a list of {when, why}: a submission for which one holds is refused
  depend       a list of {name, when, why}: a task starts nothing while one holds
  unavailable  a list of {when, why}: a task that has no precedence yet waits while one holds
  precedence   hours of head start, which may be negative

Expressions may use:

  text     user, account, keyspace, name, kind
  numbers  cpu, gpus, memory_gib, ranks, priority, hours (its --time, or 0), predicted_hours, width
  times    submitted, now (rules that use it are evaluated again each minute)
  others   labels (a map), command (a list), started, data (what "sublet plugin push" has given it)

A list has up to 8 rules. A rule that fails for a task, as on a missing key, does not apply to that task.
Rules that take over 10,000 steps for one task are all set aside, until they or their data are replaced.`

const rulesExample = `  sublet plugin load - <<'END'
  name: house-rules
  refuse:
    - when: gpus > 0 && hours == 0
      why: GPU work needs a --time
  depend:
    - name: weekend
      when: hours > 24 && now.getDayOfWeek() in [1, 2, 3, 4]
      why: work of over a day starts from Friday
  precedence: data[?user].orValue(0.0)
  END`

func pluginCommand() *cobra.Command {
	load := withFile(0, "load FILE", "Load a file of CEL rules, or replace those of its name",
		func(ctx context.Context, s *cli.Session, file string, text []byte) (*pb.WriteReply, error) {
			return s.Plugins().Load(ctx, file, text)
		})
	load.Long, load.Example = rulesHelp, rulesExample
	push := withFile(1, "push NAME FILE", "Replace a plugin's data with the keys and values in a file",
		func(ctx context.Context, s *cli.Session, file string, text []byte) (*pb.WriteReply, error) {
			return s.Plugins().PushFile(ctx, s.Args[0], file, text)
		})
	push.Long = push.Short + ".\n\nThe file is YAML or JSON of up to 256 KiB, or - for standard input. " +
		"A date without quotes reaches the plugin as a time in RFC 3339, in UTC if it names no zone."
	remove := cli.Command("remove NAME", "Remove a plugin and its data, and let go of the tasks that it holds",
		func(ctx context.Context, s *cli.Session) error { return s.Effects(s.Plugins().Remove(ctx, s.Args[0])) })
	list := cli.Command("list", "List the plugins, and say which are failing or set aside", listPlugins)
	list.Aliases, remove.Aliases = []string{"ls"}, []string{"rm", "delete"}
	query := cli.Command("query NAME", "Show a plugin's rules, its data, and what it says of itself", queryPlugin)

	cmd := cli.Parent("plugin", "Order and hold back tasks by the site's own rules")
	cmd.Long = cmd.Short + ".\n\nA plugin is a file of rules, or a program that is written with the Go package " +
		"plugin. Any user may list them, and the rest is for admins."
	cmd.AddCommand(load, list, query, push, remove)
	return cmd
}

// withFile makes a command that writes what is in the file that one of its arguments names.
func withFile(arg int, use, short string,
	write func(ctx context.Context, s *cli.Session, file string, text []byte) (*pb.WriteReply, error),
) *cobra.Command {
	var file string
	var text []byte
	cmd := cli.Command(use, short,
		func(ctx context.Context, s *cli.Session) error { return s.Effects(write(ctx, s, file, text)) })
	cmd.ValidArgsFunction = nil
	cmd.PreRunE = func(cmd *cobra.Command, args []string) (err error) {
		in := cmd.InOrStdin()
		if file = "stdin"; args[arg] != "-" {
			f, err := os.Open(args[arg])
			if err != nil {
				return err
			}
			defer f.Close()
			file, in = args[arg], f
		}
		text, err = io.ReadAll(io.LimitReader(in, spec.MaxFileBytes+1))
		return err
	}
	return cmd
}

func listPlugins(ctx context.Context, s *cli.Session) error {
	plugins, err := s.Plugins().List(ctx)
	if err != nil {
		return err
	}
	return s.Result(cli.JSONList(plugins), func(out *cli.Page) {
		out.List("NAME|KIND|STATE|HOLDS|DATA|NOTE", cli.Map(plugins, func(p *pb.PluginView) []string {
			return []string{p.GetName(), p.GetKind(), p.GetState(), cli.Number(p.GetHolds()), pushed(p), trouble(p)}
		}))
	})
}

func pushed(p *pb.PluginView) string {
	if p.GetPushedAt() == nil {
		return ""
	}
	size := units.Size(uint64(p.GetDataBytes()))
	return fmt.Sprintf("%s from %s at %s", size, p.GetPushedBy(), cli.Clock(p.GetPushedAt()))
}

func trouble(p *pb.PluginView) string {
	if p.GetFailed() == 0 {
		return p.GetTrouble()
	}
	return strings.TrimSuffix(
		fmt.Sprintf("what fails is set aside for %s: %s", units.Count(p.GetFailed(), "task"), p.GetTrouble()), ": ")
}

func queryPlugin(ctx context.Context, s *cli.Session) error {
	detail, err := s.Plugins().Query(ctx, s.Args[0])
	if err != nil {
		return err
	}
	p, rules := detail.GetPlugin(), any(nil)
	if detail.GetRules() != nil {
		rules = cli.JSONList([]*pb.PluginRules{detail.GetRules()})[0]
	}
	values := [][2]any{{"data", rawJSON(detail.GetData())}, {"report", rawJSON(detail.GetReport())}}
	whole := append(cli.Object{{"plugin", cli.JSONList([]*pb.PluginView{p})[0]}, {"rules", rules}}, values...)
	return s.Result(whole, func(out *cli.Page) {
		out.Line("%s (%s) is %s, and holds %s", p.GetName(), p.GetKind(), p.GetState(), units.Count(p.GetHolds(), "task"))
		if trouble(p) != "" {
			out.Line("%s", trouble(p))
		}
		if p.GetLoadedAt() != nil {
			out.Line("loaded by %s at %s", p.GetLoadedBy(), cli.Clock(p.GetLoadedAt()))
		}
		drawRules(out, detail.GetRules())
		drawJSON(out, "data, "+pushed(p), detail.GetData())
		drawJSON(out, "report", detail.GetReport())
	})
}

// rawJSON gives null for anything else, since a program may have sent what it likes.
func rawJSON(text []byte) json.RawMessage {
	if !json.Valid(text) {
		return json.RawMessage("null")
	}
	return text
}

func drawRules(out *cli.Page, rules *pb.PluginRules) {
	oneLine := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	draw := func(list string, listed []*pb.PluginRule) {
		for _, r := range listed {
			out.Line("%s when %s: %s", strings.TrimSpace(list+" "+r.GetName()), oneLine(r.GetWhen()), r.GetWhy())
		}
	}
	draw("refuse", rules.GetRefuse())
	draw("depend", rules.GetDepend())
	draw("unavailable", rules.GetUnavailable())
	if rules.GetPrecedence() != "" {
		out.Line("precedence %s", oneLine(rules.GetPrecedence()))
	}
}

func drawJSON(out *cli.Page, title string, text []byte) {
	var indented bytes.Buffer
	if json.Indent(&indented, text, "", "  ") != nil || indented.String() == "null" {
		return
	}
	out.Line("%s:", title)
	for line := range strings.Lines(indented.String()) {
		out.Line("  %s", line)
	}
}
