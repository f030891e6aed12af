//go:build linux

package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	"github.com/sublet/sublet/services/metrics-collector/metrics"
)

var update = flag.Bool("update", false, "write the generated files under docs")

func TestGeneratedDocsAreCurrent(t *testing.T) {
	schema, err := spec.Schema()
	check(t, err)
	var parsed struct{ Definitions map[string]property }
	check(t, json.Unmarshal(schema, &parsed))

	for name, want := range map[string]string{
		"docs/sublet.schema.json": string(schema), "docs/reference.md": reference(parsed.Definitions),
	} {
		if *update {
			check(t, os.WriteFile("../../"+name, []byte(want), 0o644))
		}
		if got, err := os.ReadFile("../../" + name); err != nil || string(got) != want {
			t.Errorf("%s is not what the code says; run `make generate-docs`, and commit the result", name)
		}
	}
}

const introduction = "# Reference\n\n" +
	"`make generate` writes this page from the program's help, the schema of its files, its settings and its metrics.\n"

const aboutCommands = "Every command finds its fleet in [its home](#home). " +
	"`NAME/INDEX` names one replica or subtask.\n" +
	"Commands that report take [`--json`](#json), and those that name work take `--keyspace`.\n" +
	"With `--http`, a service answers `/healthz` once it has started, and `/readyz` while it is of use."

const aboutFiles = "`sublet apply -f FILE` reads YAML or JSON, and applies all of a file's definitions or none.\n" +
	"Each has a `kind`, which is `program`, `task`, `pool` or `account`.\n\n" +
	"Sizes are written as `512MiB`, `8GB` or `8G`, and durations as `90s`, `2h30m`, `3d`, or as in Slurm `2:00:00`\n" +
	"and `1-12`. A bare number is refused for both.\n\n" +
	"Editors complete and check these files with [sublet.schema.json](sublet.schema.json), which `sublet schema`\n" +
	"prints too. For most of them, start a file with `# yaml-language-server: $schema=PATH/sublet.schema.json`."

type page struct{ strings.Builder }

func (p *page) paragraph(format string, args ...any) {
	fmt.Fprintf(&p.Builder, "\n"+format+"\n", args...)
}

func (p *page) table(titles string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	p.paragraph("| %s |\n|%s", titles, strings.Repeat("---|", len(rows[0])))
	for _, row := range rows {
		fmt.Fprintf(&p.Builder, "| %s |\n", strings.Join(cli.Map(row, strings.NewReplacer("|", `\|`).Replace), " | "))
	}
}

func code(text string) string {
	if text == "" {
		return ""
	}
	return "`" + text + "`"
}

func reference(kinds map[string]property) string {
	var p page
	p.paragraph("## Commands\n\n%s", aboutCommands)
	root := newRoot()
	for _, group := range root.Groups() {
		for _, cmd := range root.Commands() {
			if cmd.GroupID == group.ID {
				p.command(cmd)
			}
		}
	}
	p.files(kinds)

	var settings, series [][]string
	for _, s := range fleet.DefaultSettings().View().GetSettings() {
		settings = append(settings, []string{code(s.GetName()), code(s.GetDefaultValue()), s.GetMeaning()})
	}
	p.paragraph("## Settings\n\nAn admin changes these for the whole fleet, with `sublet settings set KEY=VALUE`.\n" +
		"Each second a member's load is hot or cool, and a run of hot seconds makes it [busy](how-it-works.md#placement).")
	p.table("Setting | Default | Meaning", settings)
	for _, m := range metrics.Catalogue() {
		series = append(series, []string{code(m.Name), strings.Join(cli.Map(m.Labels, code), ", "), m.Help})
	}
	slices.SortFunc(series, slices.Compare)
	p.paragraph("## Metrics\n\nThe first 1,000 members and 4,000 GPUs have series of their own in `/metrics`.")
	p.table("Metric | Labels | Meaning", series)
	for _, topic := range cli.Topics() {
		p.paragraph("#%s", strings.TrimSpace(cli.Topic(topic)))
	}

	contents := "\n"
	for line := range strings.Lines(p.String()) {
		if title, ok := strings.CutPrefix(strings.TrimSpace(line), "## "); ok {
			contents += fmt.Sprintf("- [%s](#%s)\n", title, strings.ReplaceAll(strings.ToLower(title), " ", "-"))
		}
	}
	return introduction + contents + p.String()
}

func (p *page) command(cmd *cobra.Command) {
	if !cmd.IsAvailableCommand() {
		return
	}
	p.paragraph("### %s\n\n%s\n\n%s", cmd.CommandPath(), code(cli.Synopsis(cmd)), cli.About(cmd))
	var rows [][]string
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		value, usage := pflag.UnquoteUsage(flag)
		// The section's introduction has these two, which nearly every command takes.
		if flag.Hidden || flag.Name == "json" || flag.Name == "keyspace" && value == "string" {
			return
		}
		name := strings.TrimSpace("--" + flag.Name + " " + value)
		if flag.Shorthand != "" {
			name = "-" + flag.Shorthand + ", " + name
		}
		if !slices.Contains([]string{"", "0", "0s", "false", "[]"}, flag.DefValue) {
			usage += " (default " + flag.DefValue + ")"
		}
		rows = append(rows, []string{code(name), usage})
	})
	p.table("Flag | Meaning", rows)
	// What Cobra says of each shell is long, and is in the help.
	if cmd.Name() != "completion" {
		for _, sub := range cmd.Commands() {
			p.command(sub)
		}
	}
}

// property is the part of a JSON Schema that describes keys.
type property struct {
	Description string
	Properties  map[string]property
	Items       *property
}

// keys returns the description of each key beneath it, by its path.
func (p property) keys(prefix string) map[string]string {
	if p.Items != nil {
		return p.Items.keys(prefix)
	}
	found := map[string]string{}
	for name, inner := range p.Properties {
		found[prefix+name] = inner.Description
		maps.Copy(found, inner.keys(prefix+name+"."))
	}
	return found
}

func (p *page) files(kinds map[string]property) {
	p.paragraph("## Files\n\n%s", aboutFiles)
	program, task, pool := kinds["program"].keys(""), kinds["task"].keys(""), kinds["pool"].keys("")
	shared := maps.Clone(program)
	maps.DeleteFunc(shared, func(name, about string) bool { return task[name] != about })
	section := func(title string, keys, described map[string]string) {
		var rows [][]string
		for _, name := range slices.Sorted(maps.Keys(keys)) {
			// A step's keys that mean the same as the task's are described there.
			plain, inStep := strings.CutPrefix(name, "steps.")
			if name != "kind" && described[name] != keys[name] && (!inStep || keys[plain] != keys[name]) {
				rows = append(rows, []string{code(name), keys[name]})
			}
		}
		p.paragraph("### %s", title)
		p.table("Key | Meaning", rows)
	}
	section("Programs and tasks", shared, nil)
	section("Programs", program, shared)
	section("Tasks", task, shared)
	section("Pools", pool, shared)
	refused := slices.DeleteFunc(slices.Sorted(maps.Keys(shared)), func(name string) bool { return pool[name] != "" })
	p.paragraph("A pool also takes the keys of programs and tasks, but for %s.",
		strings.Join(cli.Map(refused, code), ", "))
	section("Accounts", kinds["account"].keys(""), nil)
}

func TestTheMainHelpFitsOneScreenAndNamesEveryCommand(t *testing.T) {
	help, err := newMachine(t).sublet("--help").Output()
	check(t, err)
	lines := slices.Collect(strings.Lines(string(help)))
	if len(lines) > 23 || slices.ContainsFunc(lines, func(line string) bool { return len(line) > 81 }) {
		t.Errorf("with a prompt it does not fit 80 by 24:\n%s", help)
	}
	for _, cmd := range newRoot().Commands() {
		if cmd.IsAvailableCommand() && !slices.Contains(strings.Fields(string(help)), cmd.Name()) {
			t.Errorf("it lacks %s", cmd.Name())
		}
	}
}
